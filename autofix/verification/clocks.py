"""Finds a reading of the clock that can change a result. Export keeps the one it saw, which a short run hides."""

from __future__ import annotations

import ast
import datetime
import time
from typing import Any

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.job import Job
from autofix.observe.probes import calls_named
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.verification.sequences import RARE_INPUTS, Sequences
from autofix.verification.unknowns import Follower

_SECONDS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_CLOCKS = (*_SECONDS, *(f"{name}_ns" for name in _SECONDS), "now", "utcnow", "today", "localtime", "gmtime")


def frozen_clock(job: Job, suite: Suite, sequences: Sequences, patches: PatchSet) -> Obstacle | None:
    """Return an obstacle at a reading of the clock, unless the result is the same at any time."""
    if not calls_named(suite, _CLOCKS, patches):
        return None
    read = list[ast.expr]()

    def replace(node: ast.expr, callee: Any) -> Any:
        owner = getattr(callee, "__self__", None)
        if owner is not time and not (isinstance(owner, type) and issubclass(owner, datetime.date)):
            return callee

        def clock(*args: Any, **kwargs: Any) -> Any:
            read.append(node)
            is_conversion = owner is time and bool(args)
            return callee(*args) if is_conversion else follower.unknown(callee(*args, **kwargs))

        return clock

    follower = Follower(job, suite, patches, _CLOCKS, replace)
    for sample in (suite.reference.example, *sequences.rare[: suite.reference.budget.scaled(RARE_INPUTS, 0)]):
        read.clear()
        if follower.may_matter_on(sample):
            message = "the result may depend on the clock, and export keeps the time that it saw; pass the time in"
            key = next(key for key, nodes in follower.callees.items() if read[0] in nodes)
            return Obstacle(Kind.MISMATCH, message, (frame_of(key, read[0]),))
    return None
