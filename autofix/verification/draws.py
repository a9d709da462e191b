"""Finds a draw from Python's or numpy's random generators that can change a result. Export keeps the one it saw."""

from __future__ import annotations

import ast
import contextlib
import itertools
import numbers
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
from autofix.running.runner import Runner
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


def frozen_draw(job: Job, suite: Suite, sequences: Sequences) -> Obstacle | None:
    """Return an obstacle if the lowest draw, the highest, or one on a constant of the code changes the result."""
    run = suite.reference.run
    known = [*reachable(run.function), *(value for names in suite.globals.values() for value in names.values())]
    own = (each for each in known if type(each) in (random.Random, numpy.random.RandomState))
    twisters = [random, numpy.random, *own]
    # Their extremes cannot be set, so any draw counts.
    others = [each for each in known if type(each) is numpy.random.Generator]
    start = pickle.dumps(others)
    for sample in (suite.reference.example, *sequences.rare[: suite.reference.budget.scaled(RARE_INPUTS, 0)]):
        with _pinned(twisters, LOWEST):
            before = pickle.dumps([*map(_state, twisters)])
            run(sample)
            has_drawn = before != pickle.dumps([*map(_state, twisters)])
        differs = has_drawn and _matters(job, suite, sample, twisters)
        if differs or pickle.dumps(others) != start or _makes_unseeded(suite, sample):
            message = "the model draws a random number with Python or numpy, and export keeps the one that it saw"
            return Obstacle(Kind.MISMATCH, f"{message}; draw with torch, or pass the number in")
    return None


def _matters(job: Job, suite: Suite, sample: Sample, twisters: list[Any]) -> bool:
    """Put the draws at both ends, then on and beside each constant between them, as in `randint(0, 9999) == 7`."""
    drawn: dict[ast.Call, list[float]] = defaultdict(list)
    aim = None

    def moved(call: ast.Call, value: Any) -> Any:
        if not isinstance(value, numbers.Real):
            return value
        drawn[call] += [float(value)] * (aim is None)
        is_possible = aim is not None and min(drawn[call], default=aim) < aim < max(drawn[call], default=aim)
        return type(value)(aim) if is_possible else value  # type: ignore[call-arg]

    def played(runner: Runner, word: int) -> Played:
        with _pinned(twisters, word):
            return Played(runner, sample)

    if played(suite.reference.run, HIGHEST).differs_from(played(suite.reference.run, LOWEST), job):
        return True
    runner = suite.reference.runner(probed_module(suite, PatchSet(), calls_named(suite, _DRAWING), moved))
    played(runner, HIGHEST)
    lowest = played(runner, LOWEST)
    marks = sorted(suite.constants.thresholds)
    aims = [*marks, *((low + high) / 2 for low, high in itertools.pairwise(marks))]
    aims = [each for each in aims if any(min(values) < each < max(values) for values in drawn.values())]
    for aim in aims[: suite.reference.budget.scaled(MOST_AIMS, 1)]:  # noqa: B007, SIM110
        if played(runner, LOWEST).differs_from(lowest, job):
            return True
    return False


def _makes_unseeded(suite: Suite, sample: Sample) -> bool:
    """Tell whether the call makes a generator that the system seeds."""
    made: list[Any] = []
    if calls := calls_named(suite, _MAKING):
        probed(suite, PatchSet(), calls, lambda call, value: made.append((call, value)))(sample)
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
