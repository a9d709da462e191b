"""Finds a draw from Python's or numpy's random generators that can change a result. Export keeps the one it saw."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import operator
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.probes import calls_named, probed
from autofix.rebuild.builder import Builder
from autofix.rebuild.state import reachable
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.verification.sequences import RARE_INPUTS, Played, Sequences
from autofix.verification.unknowns import Bounds, Follower

LOWEST, HIGHEST = 0, 0x12DD9BB3
"""The Mersenne Twister tempers these words into 32 bits of 0, and 32 bits of 1."""
PINNED_WORDS = 600
"""Of its 624. The others stay as they are, so that sampling by rejection ends."""
_METHODS = {name for kind in (random.Random, numpy.random.RandomState) for name in dir(kind) if name[0] != "_"}
_MAKING = ("Random", "SystemRandom", "RandomState", "default_rng")


def frozen_draw(job: Job, suite: Suite, sequences: Sequences, patches: PatchSet) -> Obstacle | None:
    """Return an obstacle unless the result is the same for any draw."""
    draws = _Draws(job, suite, patches)
    samples = suite.reference.example, *sequences.rare[: suite.reference.budget.scaled(RARE_INPUTS, 0)]
    if not any(draws.matter_on(sample) or _makes_unseeded(suite, patches, sample) for sample in samples):
        return None
    message = "the model draws a random number with Python or numpy, and export keeps the one that it saw"
    return Obstacle(Kind.MISMATCH, f"{message}; draw with torch, or pass the number in")


class _Draws:
    def __init__(self, job: Job, suite: Suite, patches: PatchSet) -> None:
        self._job, self._suite, self._patches = job, suite, patches
        module = Builder(suite.reference.copy, suite.calls, patches).build()
        self._runner = suite.reference.runner(module)
        known = [*reachable(module), *(value for names in suite.globals.values() for value in names.values())]
        own = (each for each in known if type(each) in (random.Random, numpy.random.RandomState))
        self._twisters = [random, numpy.random, *own]
        self._others = [each for each in known if type(each) is numpy.random.Generator]
        """Their extremes cannot be set, so any draw counts."""

    def matter_on(self, sample: Sample) -> bool:
        """Follow the model's own draws. Those that a library makes for it are put at both ends."""
        with _pinned(self._twisters, LOWEST):
            before = self._states()
            self._runner(sample)
            has_drawn, has_others = map(operator.ne, before, self._states())
        if has_others or not has_drawn:
            return has_others
        if self._played(sample, HIGHEST).differs_from(self._played(sample, LOWEST), self._job):
            return True
        return self._follower.may_matter_on(sample, lambda: _pinned(self._twisters, LOWEST))

    def _states(self) -> tuple[bytes, bytes]:
        return pickle.dumps([*map(_state, self._twisters)]), pickle.dumps(self._others)

    def _played(self, sample: Sample, word: int) -> Played:
        with _pinned(self._twisters, word):
            return Played(self._runner, sample)

    @functools.cached_property
    def _follower(self) -> Follower:
        return Follower(self._job, self._suite, self._patches, {*_METHODS, *_MAKING}, self._followed)

    def _followed(self, node: ast.expr, callee: Any) -> Any:
        owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
        follower = self._follower
        if name not in _MAKING and not isinstance(owner, random.Random | numpy.random.RandomState):
            return callee

        def draw(*args: Any, **kwargs: Any) -> Any:
            value = callee(*args, **kwargs)
            if name in (*_MAKING, "seed", "setstate", "set_state"):
                follower.seeded += [value if name in _MAKING else owner] if args or kwargs else []
            elif owner not in follower.seeded and "state" not in name:
                follower.has_escaped |= name == "shuffle"
                bounds = None if kwargs else _bounds(owner, name, args)
                return follower.unknown(value, bounds if bounds and follower.fixed.trusts(*args) else None)
            return value

        return draw


def _bounds(generator: Any, name: str, args: tuple[Any, ...]) -> Bounds | None:
    match name, args:
        case "random" | "rand" | "random_sample" | "uniform", ():
            return 0.0, math.nextafter(1, 0)
        case "uniform", (int() | float() as one, int() | float() as other):
            return min(one, other), max(one, other)
        case "randint", (int(low), int(high)) if isinstance(generator, random.Random):
            return low, high
        case "randint" | "randrange", (int(), int()) | (int(),):
            return range(*args)[0], range(*args)[-1]
    return None


def _makes_unseeded(suite: Suite, patches: PatchSet, sample: Sample) -> bool:
    """Tell whether the call makes a generator that the system seeds."""
    made: list[Any] = []
    if calls := calls_named(suite, _MAKING, patches):
        probed(suite, patches, calls, lambda call, value: made.append((call, value)))(sample)
    kinds = random.Random | numpy.random.RandomState | numpy.random.Generator
    return any(isinstance(value, kinds) and not call.args and not call.keywords for call, value in made)


def _state(twister: Any) -> Any:
    return twister.getstate() if hasattr(twister, "getstate") else twister.get_state()


@contextlib.contextmanager
def _pinned(twisters: list[Any], word: int) -> Iterator[None]:
    """Set the generators' states, which reaches every function that draws from them under any name."""
    words = [word] * PINNED_WORDS + [*random.Random(0).getstate()[1][PINNED_WORDS:-1]]
    with contextlib.ExitStack() as stack:
        for twister in twisters:
            saved = _state(twister)
            if hasattr(twister, "setstate"):
                stack.callback(twister.setstate, saved)
                twister.setstate((saved[0], (*words, 0), None))
            elif saved[0] == "MT19937":
                stack.callback(twister.set_state, saved)
                twister.set_state(("MT19937", words, 0))
        yield
