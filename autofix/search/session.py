"""One job from start to report."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from autofix import progress
from autofix.call_stack import with_room
from autofix.deadline import OutOfTime, time_limit
from autofix.diagnose.export import quiet
from autofix.diagnose.outer_variables import keeping_outer_variables
from autofix.errors import InputError, Unfinished, naming_shortages, raise_shortage
from autofix.inputs.shapes import spec_with
from autofix.job import Job
from autofix.limits import check_sources, check_unrolling, require_source
from autofix.observe.equalities import equal_samples
from autofix.outputs import with_selection
from autofix.rewrite.catalog import chosen_patterns
from autofix.running.placement import cpu_by_default
from autofix.running.reference import Reference, eager_failure, is_first_run
from autofix.running.suggest import fitted_to, variable_axes, with_batch_of_two
from autofix.running.suite import Suite
from autofix.search.attempt import Attempt, Examiner, Finding
from autofix.search.engine import Ending, Engine
from autofix.search.forcing import force_unreached
from autofix.search.hosting import brought_home, on_cpu
from autofix.search.negating import negate_one_sided
from autofix.search.objects import first_run, with_registrations
from autofix.search.padded import PaddingStage
from autofix.search.result import Result
from autofix.search.stateful import with_state
from autofix.search.verdict import describe_state, late_report, repair_report
from autofix.source.patchset import PatchSet
from autofix.targets import target_of
from autofix.torch_private.contexts import (
    forget_control_flow,
    keeping_torch_function,
    keeping_validation,
    listing_operators_once,
)
from autofix.verification.devices import without_tf32
from autofix.verification.example import require_same_with_clones
from autofix.verification.feedback import check_feedback
from autofix.verification.state import State, check_state

SMALL_OPERATION_SECONDS = 1e-4
OBJECTS_PER_COLLECTION = 50_000


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Keep the caller's random state, precision settings, thread count, collector and terminal as they are."""
    threads, thresholds = torch.get_num_threads(), gc.get_threshold()
    if 0 < thresholds[0] < OBJECTS_PER_COLLECTION:
        # Tracing makes so many objects that Python's default spends a tenth of the time looking for cycles.
        gc.set_threshold(OBJECTS_PER_COLLECTION, *thresholds[1:])
    forget_control_flow()
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a weight that was cast without gradients would be used with them
    try:
        with (
            torch.random.fork_rng(devices=[]),
            without_tf32(),
            cpu_by_default(),
            keeping_validation(),
            keeping_torch_function(),
            listing_operators_once(),
            quiet(),
            torch.inference_mode(False),
            torch.enable_grad(),
            time_limit(None),
            naming_shortages(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_autocast_cache_enabled(caches_casts)
        gc.set_threshold(*thresholds)
        forget_control_flow()


@contextlib.contextmanager
def running(job: Job, furthest: Callable[[], Ending | None] = lambda: None) -> Iterator[None]:
    """Contain a run, and end it at the job's deadline with a report of the `furthest` that it got."""
    try:
        with contained(), contextlib.closing(target_of(job)), time_limit(job.timeout):
            yield
    except OutOfTime as late:
        if late.frames and is_first_run(late):
            raise InputError(eager_failure(late)) from None
        report = late_report(late, furthest())
        raise Unfinished(str(report), report) from None


def prepare(job: Job, other: nn.Module | None = None) -> Suite:
    """Run the original on its example. Return a suite that holds only that input, and `dynamic_shapes` as a spec."""
    target = target_of(job)
    chosen_patterns(job.select, job.ignore)
    original, job = job.module, replace(job, module=with_selection(job.module, job.outputs))
    progress.stage("running the original")
    reference, spec, objects, is_respelled = first_run(job)
    reference.require_faithful_copies(original)
    check_unrolling(reference.cost.operations)
    if reference.cost.seconds < SMALL_OPERATION_SECONDS * reference.cost.operations:
        torch.set_num_threads(1)  # waking threads costs more than such operations do
    if isinstance(spec, str) and spec != "infer":
        raise InputError(f'dynamic_shapes must be a spec as torch.export takes it, or "infer"; got {spec!r}')
    if isinstance(spec, str):
        example = with_batch_of_two(reference)
    else:
        example = fitted_to(reference, spec, target.keeps_size_one)
    if example is not reference.example:
        reference = Reference(job.module, example, job.home)
    if isinstance(spec, str):
        progress.stage("finding the axes that can vary")
        axes = variable_axes(reference, example)
        spec = spec_with(job.module, example, axes) if axes else None
    suite = Suite(job, reference, spec, equal_samples, other)
    suite.objects, suite.is_respelled = objects, is_respelled
    check_sources(suite.calls.executed)
    require_same_with_clones(job, reference, suite.shapes.names)
    return suite


@with_room
def run_repair(
    job: Job,
    always_generates: bool = False,
    earlier: Attempt | None = None,
    suite: Suite | None = None,
    held: Ending | None = None,
) -> Result:
    """Repair the job's model. Raises Unfinished at its deadline.

    With `always_generates`, a padded result has its generated module even if it is a source patch. `earlier` are the
    fixes made for other models of the same files. `suite` and `held` come from a run of this model for another target.
    """
    engines: list[Engine] = []

    def search(job: Job, suite: Suite, held: Ending | None = None) -> Result:
        start = earlier.inherited_by(suite) if earlier else Attempt(PatchSet(), suite.spec)
        examiner, starts = Examiner(job, suite), [with_registrations(start, suite.objects, type(job.module))]
        if held and held.finding.program:
            examiner = Examiner(job, suite, (held.attempt, held.finding.program))
            # The fixes for the other target may not suit this one, and the search then starts again without them.
            starts = [held.attempt, *starts] if len(held.attempt.steps) > len(starts[0].steps) else [held.attempt]
        for attempt in starts:
            engines.append(Engine(job, suite, examiner))
            if (ending := engines[-1].search(attempt)).finding.holds:
                break
        return _finished(job, suite, engines[-1], ending, always_generates)

    def repair(job: Job, suite: Suite | None, held: Ending | None) -> Result:
        if suite is None or suite.reference.device != job.home:
            suite, held = prepare(job), None
        suite.target, held = target_of(job), None if job.origin else held
        with keeping_outer_variables(suite):
            result = with_state(job, suite, functools.partial(search, job, suite, held), prepare, search)
            return brought_home(result, job)

    with running(job, lambda: engines[-1].furthest if engines else None):
        result = repair(hosted := on_cpu(job), suite, held)
        if result.module is None and hosted.origin and any(each.examiner.has_failed_elsewhere for each in engines):
            return repair(job, suite, held)  # patterns must watch the code at fault, and the CPU may not run it
        return result


def _finished(job: Job, suite: Suite, engine: Engine, ending: Ending, always_generates: bool) -> Result:
    if not ending.finding.holds and not ending.attempt.steps and not suite.calls.executed:
        require_source(job.module)
    if ending.finding.failure and ending.finding.failure.error:
        raise_shortage(ending.finding.failure.error)
    if ending.finding.holds:
        force_unreached(job, suite, ending.attempt, ending.finding)
        negate_one_sided(job, suite, ending.attempt, ending.finding)
    build, padding = engine.examiner.builder(ending.attempt).build, None
    if job.sizes != "exact" and ending.finding.holds:
        stage = PaddingStage(job, suite, engine.examiner, ending.attempt, ending.finding)
        padding = stage.run(always_generates)
        ending = Ending(padding.patched or ending.attempt, padding.finding)
        build = functools.partial(stage.build, padding.code, padding.patched)
    state, notes = State(), list[str]()
    if program := ending.finding.program if ending.finding.holds else None:
        state = check_state(job, suite, ending.attempt.patches, lambda: program.adapt(build()), program)
        notes, problem = check_feedback(job, suite, program.run, program.exported)
        if problem := state.problem or problem:
            ending = Ending(ending.attempt, Finding([problem]))
    report = repair_report(job, suite, engine, ending, padding)
    describe_state(report, job, state)
    report.notes += notes if ending.finding.holds else []
    allowed = bool(report) or (report.verdict == "inconclusive" and job.allow_inconclusive)
    generated = (padding.files, padding.patched is None, padding.buckets) if padding else ()
    return Result(report, build() if allowed else None, ending, suite, state, *generated)
