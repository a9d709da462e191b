"""One job from start to report."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from autofix.attempt import Attempt
from autofix.call_stack import with_room
from autofix.diagnose.export import quiet
from autofix.engine import Ending, Engine
from autofix.errors import InputError
from autofix.inputs.shapes import spec_with
from autofix.inputs.suggest import grown, variable_axes
from autofix.job import Job
from autofix.limits import check_sources, check_unrolling, require_source
from autofix.outputs import with_selection
from autofix.padding.stage import PaddingStage
from autofix.reporting.build import repair_report
from autofix.reporting.model import Report
from autofix.rewrite.catalog import chosen_patterns
from autofix.source.patchset import PatchSet
from autofix.targets import find_target
from autofix.torch_private import forget_control_flow
from autofix.verification.devices import without_tf32
from autofix.verification.forcing import force_unreached
from autofix.verification.reference import Reference
from autofix.verification.suite import Suite

Progress = Callable[[str], None]
SMALL_OPERATION = 50_000
OBJECTS_PER_COLLECTION = 50_000


@dataclass
class Result:
    report: Report
    module: nn.Module | None
    """None unless the report allows it to be handed out."""
    ending: Ending
    suite: Suite
    padded_code: str = ""
    """The generated module."""
    is_generated: bool = False
    """Whether that module is the result, in place of any patch."""


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Keep the caller's random state, precision settings, thread count, collector and terminal as they are."""
    threads, thresholds = torch.get_num_threads(), gc.get_threshold()
    if 0 < thresholds[0] < OBJECTS_PER_COLLECTION:
        # Tracing makes so many objects that Python's default spends a tenth of the time looking for cycles.
        gc.set_threshold(OBJECTS_PER_COLLECTION, *thresholds[1:])
    forget_control_flow()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            without_tf32(),
            quiet(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        gc.set_threshold(*thresholds)
        forget_control_flow()


def prepare(job: Job, progress: Progress, other: nn.Module | None = None) -> tuple[Suite, Any]:
    """The inputs of the run, and `dynamic_shapes` as a plain spec."""
    find_target(job.target)
    chosen_patterns(job.select, job.ignore)
    job = replace(job, module=with_selection(job.module, job.outputs))
    progress("running the original")
    reference, spec = Reference.of(job), job.dynamic_shapes
    check_unrolling(reference.cost.operations)
    if reference.cost.elements < SMALL_OPERATION * reference.cost.operations:
        torch.set_num_threads(1)  # waking threads costs more than such operations do
    if isinstance(spec, str):
        if spec != "infer":
            raise InputError(f'dynamic_shapes must be a spec as torch.export takes it, or "infer"; got {spec!r}')
        reference = Reference(job.module, grown(reference), job.home, job.timeout)
        axes = variable_axes(reference, reference.example)
        spec = spec_with(job.module, reference.example, axes) if axes else None
    elif hasattr(spec, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        spec = spec.dynamic_shapes(job.module, job.args, job.kwargs)
    progress("inferring and drawing inputs")
    suite = Suite(job, reference, spec, other)
    check_sources(suite.calls.executed)
    suite.fill()
    return suite, spec


@with_room
def run_repair(job: Job, progress: Progress = lambda message: None, always_generates: bool = False) -> Result:
    """With `always_generates`, a padded result has its generated module even if it is a source patch."""
    deadline = None if job.timeout is None else time.monotonic() + job.timeout
    with contained(), contextlib.closing(find_target(job.target)):
        suite, spec = prepare(job, progress)
        engine = Engine(replace(job, dynamic_shapes=spec), suite, progress, deadline)
        ending = engine.search(Attempt(PatchSet(), spec))
        if not ending.finding.holds and not ending.attempt.steps and not suite.calls.executed:
            require_source(job.module)
        if ending.finding.holds:
            force_unreached(job, suite, ending.attempt, ending.finding)
        build, padding = engine.examiner.builder(ending.attempt).build, None
        if job.sizes == "padded" and ending.finding.holds:
            stage = PaddingStage(job, suite, engine.examiner, ending.attempt, ending.finding)
            padding = stage.run(progress, always_generates)
            ending = Ending(padding.patched or ending.attempt, padding.finding)
            build = functools.partial(stage.build, padding.code, padding.patched)
        report = repair_report(job, suite, engine, ending, padding)
        allowed = bool(report) or (report.verdict == "inconclusive" and job.allow_inconclusive)
        code, is_generated = (padding.code, padding.patched is None) if padding else ("", False)
        return Result(report, build() if allowed else None, ending, suite, code, is_generated)
