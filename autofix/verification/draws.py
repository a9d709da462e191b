"""Finds a draw from Python's or numpy's random generators that can change a result. Export keeps the one it saw."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.job import Job
from autofix.rebuild.state import reachable
from autofix.running.suite import Suite
from autofix.verification.sequences import RARE_INPUTS, Sequences, first_difference, play

LOWEST, HIGHEST = 0, 0x12DD9BB3
"""The Mersenne Twister tempers these words into 32 bits of 0, and 32 bits of 1."""
PINNED_WORDS = 600
"""Of its 624. The others stay as they are, so that sampling by rejection ends."""


def frozen_draw(job: Job, suite: Suite, sequences: Sequences) -> Obstacle | None:
    """Return an obstacle if the lowest and the highest draws give different results, however rare they are."""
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
            lowest = play(run, [sample])
            has_drawn = before != pickle.dumps([*map(_state, twisters)])
        with _pinned(twisters, HIGHEST):
            differs = has_drawn and first_difference(job, play(run, [sample]), lowest)
        if differs or pickle.dumps(others) != start:
            message = "the model draws a random number with Python or numpy, and export keeps the one that it saw"
            return Obstacle(Kind.MISMATCH, f"{message}; draw with torch, or pass the number in")
    return None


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
