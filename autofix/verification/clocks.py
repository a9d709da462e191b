"""Finds a reading of the clock that can change a result. Export keeps the one it saw, which a short run hides."""

from __future__ import annotations

import ast
import datetime
import time
from collections.abc import Callable
from typing import Any

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.job import Job
from autofix.observe.probes import calls_named, probed_module
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.verification.sequences import RARE_INPUTS, Played, Sequences

STEP, STEPS = 15 * 86400 + 3600 + 151.3, 24
"""In seconds. The steps pass each hour of the day, each day of the week and each month."""
_SECONDS = ("time", "monotonic", "perf_counter")
_NANOSECONDS = tuple(f"{name}_ns" for name in _SECONDS)
_DATES, _FIELDS = ("now", "utcnow", "today"), ("localtime", "gmtime")


def frozen_clock(job: Job, suite: Suite, sequences: Sequences, patches: PatchSet) -> Obstacle | None:
    """Return an obstacle at a reading of the clock if the result is another at a later time."""
    if not (calls := calls_named(suite, (*_SECONDS, *_NANOSECONDS, *_DATES, *_FIELDS), patches)):
        return None
    nodes = {key: [call.func for call in found] for key, found in calls.items()}
    read, seconds = list[ast.expr](), 0.0

    def ahead(node: ast.expr, callee: Any) -> Any:
        read.extend([node] if (clock := _ahead(callee, seconds)) else [])
        return clock or callee

    runner, budget = suite.reference.runner(probed_module(suite, patches, nodes, ahead)), suite.reference.budget
    for sample in (suite.reference.example, *sequences.rare[: budget.scaled(RARE_INPUTS, 0)]):
        read.clear()
        seconds = 0.0
        runner(sample)
        if not read:
            continue
        now = Played(runner, sample)
        for step in range(budget.scaled(STEPS, 2)):
            seconds = STEP * (step + 1)
            if Played(runner, sample).differs_from(now, job):
                message = "the result depends on the clock, and export keeps the time that it saw; pass the time in"
                key = next(key for key in nodes if read[0] in nodes[key])
                return Obstacle(Kind.MISMATCH, message, (frame_of(key, read[0]),))
    return None


def _ahead(callee: Any, seconds: float) -> Callable[..., Any] | None:
    """Return the clock set forward, or None if the callee is no clock."""
    name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
    if owner is time and name in _FIELDS:
        return lambda at=None: callee(time.time() + seconds if at is None else at)
    if owner is time and name in (*_SECONDS, *_NANOSECONDS):
        return lambda: callee() + (seconds if name in _SECONDS else int(seconds * 1e9))
    if isinstance(owner, type) and issubclass(owner, datetime.date) and name in _DATES:
        return lambda *args, **kwargs: callee(*args, **kwargs) + datetime.timedelta(seconds=seconds)
    return None
