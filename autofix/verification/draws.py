"""Finds a draw from Python's or numpy's random generators that can change a result. Export keeps the one it saw."""

from __future__ import annotations

import ast
import contextlib
import itertools
import numbers
import operator
import pickle
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.probes import calls_named, probed, probed_module
from autofix.rebuild.state import reachable
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.verification.sequences import RARE_INPUTS, Played, Sequences

LOWEST, HIGHEST = 0, 0x12DD9BB3
"""The Mersenne Twister tempers these words into 32 bits of 0, and 32 bits of 1."""
PINNED_WORDS = 600
"""Of its 624. The others stay as they are, so that sampling by rejection ends."""
MOST_AIMS = 48
_DRAWING = ("random", "rand", "random_sample", "uniform", "randint", "randrange")
"""These can give any number of their type between their extremes."""
_MAKING = ("Random", "SystemRandom", "RandomState", "default_rng")


def frozen_draw(job: Job, suite: Suite, sequences: Sequences, patches: PatchSet) -> Obstacle | None:
    """Return an obstacle if the lowest draw, the highest, or one on a constant of the code leads to another result."""
    draws = _Draws(job, suite, patches)
    samples = suite.reference.example, *sequences.rare[: suite.reference.budget.scaled(RARE_INPUTS, 0)]
    if not any(draws.matter_on(sample) or _makes_unseeded(suite, patches, sample) for sample in samples):
        return None
    message = "the model draws a random number with Python or numpy, and export keeps the one that it saw"
    return Obstacle(Kind.MISMATCH, f"{message}; draw with torch, or pass the number in")


class _Draws:
    def __init__(self, job: Job, suite: Suite, patches: PatchSet) -> None:
        self._job, self._suite = job, suite
        module = probed_module(suite, patches, calls_named(suite, _DRAWING, patches), self._moved)
        self._runner = suite.reference.runner(module)
        known = [*reachable(module), *(value for names in suite.globals.values() for value in names.values())]
        own = (each for each in known if type(each) in (random.Random, numpy.random.RandomState))
        self._twisters = [random, numpy.random, *own]
        self._others = [each for each in known if type(each) is numpy.random.Generator]
        """Their extremes cannot be set, so any draw counts."""
        self._drawn: dict[ast.Call, list[float]] = defaultdict(list)
        self._aim: float | None = None

    def matter_on(self, sample: Sample) -> bool:
        """Put the draws at both ends, then on and beside each constant between them, as in `randint(0, 9999) == 7`."""
        with _pinned(self._twisters, LOWEST):
            before = self._states()
            self._runner(sample)
            has_drawn, has_others = map(operator.ne, before, self._states())
        if has_others or not has_drawn:
            return has_others
        lowest = self._played(sample, LOWEST)
        if self._played(sample, HIGHEST).differs_from(lowest, self._job):
            return True
        return any(self._played(sample, LOWEST, aim).differs_from(lowest, self._job) for aim in self._aims())

    def _states(self) -> tuple[bytes, bytes]:
        return pickle.dumps([*map(_state, self._twisters)]), pickle.dumps(self._others)

    def _aims(self) -> list[float]:
        marks = sorted(self._suite.constants.thresholds)
        aims = [*marks, *((low + high) / 2 for low, high in itertools.pairwise(marks))]
        aims = [each for each in aims if any(min(values) < each < max(values) for values in self._drawn.values())]
        return aims[: self._suite.reference.budget.scaled(MOST_AIMS, 1)]

    def _played(self, sample: Sample, word: int, aim: float | None = None) -> Played:
        self._aim = aim
        with _pinned(self._twisters, word):
            played = Played(self._runner, sample)
        self._aim = None
        return played

    def _moved(self, call: ast.Call, value: Any) -> Any:
        if not isinstance(value, numbers.Real):
            return value
        if (aim := self._aim) is None:
            self._drawn[call].append(float(value))
        seen = self._drawn.get(call)
        return type(value)(aim) if aim is not None and seen and min(seen) < aim < max(seen) else value  # type: ignore[call-arg]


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
