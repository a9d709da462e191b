"""Finds the parts of a value that a call could change, and tells whether one has changed."""

from __future__ import annotations

import functools
import inspect
import io
import operator
import pickle
import random
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, MethodWrapperType
from typing import Any

import numpy
import torch

from autofix.analysis.effects import CONTAINERS
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import contents_of, reachable

_GENERATORS = random.Random | numpy.random.RandomState | numpy.random.Generator | torch.Generator
_DEFAULT_GENERATORS = [getattr(each.random, "__self__", None) for each in (random, numpy.random)]
"""The verifier finds out whether their draws matter."""
_METHODS = MethodType | BuiltinMethodType | MethodWrapperType


def held_by(site: Site, value: Any, opens_layers: bool) -> list[Any]:
    """Return all that the value leads to, also through slots, closures, methods and partials."""
    found: dict[int, Any] = {}
    pending = [value]
    for root in pending:
        held = [root, *reachable([root])[1:]]
        layers = [] if opens_layers else [each for each in held if isinstance(each, torch.nn.Module)]
        closed = {*map(id, reachable(layers))}
        for each in (each for each in held if id(each) not in found and id(each) not in closed):
            found[id(each)] = each
            pending += _beyond_attributes(site, each)
    return [*found.values()]


def _beyond_attributes(site: Site, value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [each for each in (value.values() if isinstance(value, dict) else value) if inspect.isroutine(each)]
    if isinstance(value, FunctionType):
        # The function's own variables are plain to see in its source.
        own = site.local_names if value.__qualname__.startswith(f"{site.outer_key.qualname}.") else ()
        cells = (cell for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()) if name not in own)
        return [*cells, *(value.__defaults__ or ()), vars(value)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, _METHODS):
        return [] if inspect.ismodule(value.__self__) else [value.__self__]
    return _variables(value)


def _variables(value: Any) -> list[Any]:
    """Return what a closure's cell holds, or an object's slots."""
    if isinstance(value, CellType):
        return contents_of(value)
    return [getattr(value, name, None) for name in _slots(type(value))]


def _slots(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]


def can_change(value: Any) -> bool:
    is_known = isinstance(value, CONTAINERS | numpy.ndarray | CellType | _GENERATORS) or _is_iterator(value)
    is_exempt = isinstance(value, io.IOBase) or any(value is each for each in _DEFAULT_GENERATORS)
    return (is_known or bool(_slots(type(value)))) and not is_exempt


def _is_iterator(value: Any) -> bool:
    return issubclass(value.__class__, Iterator)  # `isinstance` holds for every weak proxy


class Contents:
    """What a value holds now. It keeps the items, since Python gives a dead number's address to the next."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._bytes, self._items = self._read()

    def have_changed(self) -> bool:
        if _is_iterator(self._value):
            return True  # nothing tells whether it has advanced
        data, items = self._read()
        return data != self._bytes or len(items) != len(self._items) or any(map(operator.is_not, items, self._items))

    def _read(self) -> tuple[bytes, list[Any]]:
        match value := self._value:
            case numpy.ndarray():
                return value.tobytes(), []
            case torch.Generator():
                return bytes(value.get_state().tolist()), []
            case random.SystemRandom():
                return b"", [object()]
            case _ if isinstance(value, _GENERATORS):
                return pickle.dumps(value), []
            case dict():
                return b"", [*value, *value.values()]
        return b"", [*value] if isinstance(value, CONTAINERS) else _variables(value)
