"""Finds state where no snapshot of a module looks: in slots, numpy arrays, iterators, functions and the environment."""

from __future__ import annotations

import array
import contextvars
import functools
import gc
import io
import os
import weakref
import zlib
from collections import deque
from collections.abc import Container, Iterator, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy
import torch

from autofix.inputs.sample import Sample
from autofix.observe.attributes import same_contents
from autofix.running.suite import Suite
from autofix.verification.hidden_state import names_read, outer_tables

_CACHED = type(functools.cache(len))


def opaque_state(suite: Suite, pairs: Sequence[tuple[Sample, Sample]]) -> list[str]:
    """Return the names under which the code reads such a place, if the second call of some pair changes it."""
    names = names_read(suite)
    return _changed_entries(suite, names, [first for first, _ in pairs]) or _changed_places(suite, names, pairs)


def _changed_entries(suite: Suite, names: set[str], samples: Sequence[Sample]) -> list[str]:
    """Return the functions under `lru_cache` that have an entry which a second call on the same input changes."""
    named = ((name, table[name]) for table in outer_tables(suite, names) for name in sorted(names & table.keys()))
    plain = ((name, each.__func__ if type(each) in (staticmethod, classmethod) else each) for name, each in named)
    caches = {name: each for name, each in plain if type(each) is _CACHED}

    def entries(cache: Any) -> list[Any]:
        # The cache has no interface to them.
        held = [each for each in gc.get_referents(cache) if each is not vars(cache) and not callable(each)]
        return [*_hidden(held, names, {}, True)]

    def left_by(sample: Sample) -> dict[tuple[str, int], list[Any]]:
        suite.reference.run(sample)
        # A cache whose key is a tensor's identity gains an entry in every call.
        return {(name, each.cache_info().misses): entries(each) for name, each in caches.items()}

    for before, after in ((left_by(each), left_by(each)) for each in samples if caches):
        if changed := [key[0] for key in before if key in after and not same_contents(before[key], after[key])]:
            return changed
    return []


def _changed_places(suite: Suite, names: set[str], pairs: Sequence[tuple[Sample, Sample]]) -> list[str]:
    run = suite.reference.run
    assert isinstance(run.function, torch.nn.Module)
    tables = [*map(vars, run.function.modules()), *suite.globals.values()]

    def contents() -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"os.environ": [dict(os.environ)]} if names & {"environ", "getenv"} else {}
        seen: dict[int, Any] = {}
        for table in tables:
            for name in sorted(names & table.keys()):
                found.setdefault(name, []).extend(_hidden(table[name], names, seen, False))
        return found

    def left_by(sample: Sample) -> dict[str, list[Any]]:
        run(sample)
        return contents()

    if not any(contents().values()):
        return []
    for before, after in ((left_by(first), left_by(second)) for first, second in pairs):
        if changed := [name for name in before if not same_contents(before[name], after.get(name))]:
            return changed
    return []


def _hidden(value: Any, names: Container[str], seen: dict[int, Any], is_hidden: bool) -> Iterator[Any]:
    """Yield the plain values that lie behind such a place, following only the attributes that the code reads."""
    if type(value) in weakref.ProxyTypes:
        return
    if isinstance(value, int | float | str | None):
        yield from [value] * is_hidden
        return
    if id(value) in seen or isinstance(value, type | ModuleType | torch.nn.Module | io.TextIOWrapper):
        return
    seen[id(value)] = value
    if isinstance(value, numpy.ndarray | numpy.generic | array.array | bytearray):
        yield zlib.crc32(numpy.asarray(value).tobytes())
    elif isinstance(value, Iterator):
        yield object()  # its place cannot be read, so it counts as moved
    elif isinstance(value, torch.Tensor) and is_hidden:
        yield value.detach().clone()
    for part, is_unseen in _parts(value, names):
        yield from _hidden(part, names, seen, is_hidden or is_unseen)


def _parts(value: Any, names: Container[str]) -> Iterator[tuple[Any, bool]]:
    """Yield what the value holds, and whether a snapshot would miss a change of it."""
    if isinstance(value, dict | list | tuple | deque):
        yield from ((each, False) for each in (dict.values(value) if isinstance(value, dict) else value))
    elif isinstance(value, functools.partial):
        yield (value.args, value.keywords), True
    elif isinstance(value, contextvars.ContextVar):
        yield value.get(None), True
    elif callable(value) and hasattr(type(value), "__self__"):
        yield value.__self__, False
    is_unseen = isinstance(value, FunctionType | torch.Tensor)
    yield from ((each, is_unseen) for name, each in getattr(value, "__dict__", {}).items() if name in names)
    for base in (each for each in type(value).__mro__ if "__slots__" in vars(each)):
        slots = (name for name, each in vars(base).items() if isinstance(each, MemberDescriptorType) and name in names)
        yield from ((getattr(value, name, None), True) for name in slots)
