"""A set of fixes, and the examination that decides whether it holds."""

from __future__ import annotations

import ast
import functools
import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from autofix.diagnose import divergence
from autofix.diagnose.departures import departures
from autofix.diagnose.eager_only import skipped_tests
from autofix.diagnose.early_stop import is_merely_tiny
from autofix.diagnose.export import Program, as_it_is, export
from autofix.diagnose.extremes import extremes_of_floats
from autofix.diagnose.frozen import tests_of_gradients
from autofix.diagnose.hoisted import untaken_checks
from autofix.diagnose.inexact import inexact_operators
from autofix.diagnose.obstacle import Kind, Obstacle, StaleCode
from autofix.diagnose.replay import failing_node
from autofix.diagnose.squeezes import untried_squeezes
from autofix.diagnose.strides import views_by_strides
from autofix.diagnose.type_tests import typed_tensors
from autofix.diagnose.unseen import found_in_runs, found_in_trace
from autofix.errors import RepairError, is_debugging, raise_shortage
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import read_shapes
from autofix.job import Job
from autofix.observe.coverage import Watched, exercise
from autofix.padding.rows import row_by_row
from autofix.rebuild.builder import Builder
from autofix.rebuild.written import Written
from autofix.reporting.model import Blocker, Fix
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Pattern
from autofix.rewrite.site import Site
from autofix.running.runner import Runner
from autofix.running.suite import Case, Suite
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.targets.base import LOOP_OPERATORS, Target, all_nodes, operator_of
from autofix.torch_private.causes import summary
from autofix.verification.boundaries import on_boundaries
from autofix.verification.devices import Elsewhere, compare_elsewhere
from autofix.verification.empty import add_empty_inputs
from autofix.verification.example import differences_with_one_tensor
from autofix.verification.functions import Alone, FunctionFuzzer
from autofix.verification.gates import differences_with_open_gates
from autofix.verification.intermediates import differences_on_the_way
from autofix.verification.sweep import other_sizes
from autofix.verification.verifier import Excused, Failure, Verifier
from autofix.verification.weights import differences_with_other_weights

MAX_SUSPECTS = 6


@dataclass(frozen=True, eq=False)
class Step:
    fix: Fix
    blocker: Blocker
    function: FunctionId
    edit: Edit
    signature: Any
    watched: list[Watched]
    enforced_lines: set[tuple[str, int]]
    cause: Cause = Cause.UNKNOWN
    untaken_lines: set[tuple[str, int]] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Attempt:
    patches: PatchSet
    spec: Any
    steps: tuple[Step, ...] = ()
    previous: Attempt | None = None

    @property
    def watched(self) -> list[Watched]:
        return [each for step in self.steps for each in step.watched]

    def doubts(self, target: Target) -> list[str]:
        """Return what keeps these fixes from being shown right on the target."""
        doubts = [text for step in self.steps for text in step.edit.doubts]
        assumed = [] if target.keeps_checks else [text for step in self.steps for text in step.edit.assumptions]
        return doubts + [f"{target.title} drops the check of an assumption: {text}" for text in assumed]

    def inherited_by(self, suite: Suite) -> Attempt:
        """Return the start of another model's search: the same patches, and the fixes of the code that it runs."""
        steps = tuple(
            replace(step, watched=[replace(each, is_inherited=True) for each in step.watched])
            for step in self.steps
            if step.function in suite.calls.executed and not step.edit.refinement
        )
        return Attempt(self.patches, suite.spec, steps)

    def extended(self, pattern: Pattern, site: Site, edit: Edit, signature: Any = None) -> Attempt:
        before, spec, frames = self.patches, self.spec, site.obstacle.frames
        here = replace(site.obstacle, frames=frames[: frames.index(site.frame) + 1]).public(before)
        if edit.refinement:
            reference = site.suite.reference
            spec = edit.refinement.apply(reference.pristine, reference.example, spec)
            read_shapes(reference.pristine, reference.example, spec)
        patch = before.patch(site.source.path)
        enforced = [line for each in edit.enforced for line in range(each.lineno, (each.end_lineno or 0) + 1)]
        counted: dict[Any, Any] = {n: n if isinstance(n, ast.expr) else n.body[0] for n in edit.watched}  # type: ignore[attr-defined]
        watched = [
            Watched(
                before,
                site.outer_key,
                node,
                shown,
                edit.predicates.get(shown, ""),
                edit.sides.get(shown, ""),
                may_be_one_sided=edit.may_be_one_sided,
            )
            for shown, node in counted.items()
        ]
        step = Step(
            Fix(pattern.name, edit.summary, here.file, here.line),
            site.obstacle.public(before, pattern.name),
            site.outer_key,
            edit,
            signature,
            watched,
            {(site.source.path, patch.original_line(line)) for line in enforced},
            site.obstacle.cause,
            {(site.source.path, patch.original_line(line)) for line in edit.untaken},
        )
        return Attempt(edit.applied_to(before), spec, (*self.steps, step), self)


@dataclass
class Finding:
    obstacles: list[Obstacle] = field(default_factory=list)
    """The one blocker, or several suspects for a wrong result. If the attempt holds, what forces an assumption."""
    failure: Failure | None = None
    holds: bool = False
    program: Program | None = None
    excused: Excused = field(default_factory=Excused)
    counts: list[Counter[str]] = field(default_factory=list)
    largest_error: float = 0.0
    errors: dict[Sample, float] = field(default_factory=dict)
    elsewhere: Elsewhere = field(default_factory=Elsewhere)
    last_step: Step | None = None
    functions: dict[str, int] = field(default_factory=dict)
    """On how many inputs each rewritten function was compared alone."""
    doubts: list[str] = field(default_factory=list)
    """What keeps it from being verified although it holds, and other fixes might not."""
    unjudged: set[Sample] = field(default_factory=set)

    def may_stem_from(self, step: Step) -> bool:
        functions = [frame.function for obstacle in self.obstacles for frame in obstacle.frames]
        return (
            step is self.last_step
            or self.failure is not None
            or not functions
            or any(each.qualname.startswith(step.function.qualname) for each in functions)
        )


class Examiner:
    def __init__(self, job: Job, suite: Suite, held: tuple[Attempt, Program] | None = None) -> None:
        """`held` is an attempt whose program was exported for another target."""
        self._job, self._suite, self._held = job, suite, held
        self._target = suite.target if job.sizes == "exact" else suite.target.before_padding()
        self._agreed: tuple[Attempt | None, list[Case]] = None, []
        self.builder = functools.lru_cache(maxsize=4)(self._builder)
        self._counts: dict[Watched, Counter[str]] = {}
        self.has_failed_elsewhere = False
        """Whether an attempt held here, and not on another device."""

    def _builder(self, attempt: Attempt) -> Builder:
        return Builder(self._suite.reference.copy, self._suite.calls, attempt.patches)

    def verifier(self) -> Verifier:
        return Verifier(self._suite.reference, self._suite.shapes.names, self._job.rtol, self._job.atol)

    def quick_check(self, attempt: Attempt) -> Failure | None:
        failure = self.verifier().eager(self.builder(attempt).build(), self._suite.observed)
        self._agreed = attempt, [] if failure else self._suite.observed
        return failure

    def written(self, attempt: Attempt) -> Written | None:
        """Return the attempt's code as its files will hold it, if the job is to export that."""
        if not self._job.as_written or not self._suite.is_changed_by(attempt.patches):
            return None
        if self._agreed[0] is not attempt:
            self.quick_check(attempt)  # running finds the live functions
        written = Written(self.builder(attempt))
        return written if written.fits else None

    def examine(self, attempt: Attempt) -> Finding:
        try:
            return self._examine(attempt)
        except StaleCode as error:
            return Finding([Obstacle(Kind.TRACE, str(error))])
        except Exception as error:
            raise_shortage(error)
            if isinstance(error, RepairError) or is_debugging():
                raise
            return Finding([Obstacle(Kind.TRACE, f"autofix could not examine this model: {summary(error)}")])

    def _examine(self, attempt: Attempt) -> Finding:
        job, suite = self._job, self._suite
        program = export(
            self.builder(attempt).build,
            suite.reference.example.to(job.home),
            attempt.spec,
            job,
            self._target,
            attempt.patches,
            suite,
            as_it_is if job.sizes == "exact" else row_by_row,
            stops_at_guards=True,
            written=self.written(attempt),
            held=self._held[1] if self._held and self._held[0] is attempt else None,
        )
        return Finding([program]) if isinstance(program, Obstacle) else self.compare(attempt, program)

    def compare(self, attempt: Attempt, program: Program) -> Finding:
        job, suite, builder = self._job, self._suite, self.builder(attempt)
        suite.aim_at(program.guards.numbers())
        has_loop = any(operator_of(node) in (*LOOP_OPERATORS, "_add_batch_dim") for node in all_nodes(program.exported))
        verifier, excused = self.verifier(), Excused(excludes_nan=any(step.edit.excludes_nan for step in attempt.steps))
        known, is_patched, alone = len(suite.cases), suite.is_changed_by(attempt.patches), Alone()
        if not is_patched:
            excused.tiny = self._refused_as_tiny(program)
        checked = [case for case in suite.cases if case.sample not in excused.tiny]
        failure = verifier.program(program, checked, excused)
        if failure is None and has_loop:
            failure = verifier.before_decomposition(program, checked)
        if failure is None:
            new = [each for each in attempt.watched if each not in self._counts]
            self._counts |= zip(new, exercise(suite, new))
            alone = FunctionFuzzer(job, suite, builder).run() if is_patched else alone
            self._sweep(program, is_patched)
            add_empty_inputs(suite, program, self.verifier())
            failure = verifier.program(program, suite.cases[known:], excused)
        if failure:
            return Finding(self._explain(attempt, program, failure), failure)
        if is_patched and (failure := alone.failure or self._drop_in_failure(attempt, program, verifier)):
            return Finding([], failure)

        elsewhere, refused = Elsewhere(), excused.samples
        cases = [case for case in suite.cases if case.sample not in refused]
        if job.sizes == "exact":
            elsewhere = compare_elsewhere(job, suite, builder.build, attempt.spec, attempt.patches, cases=cases)
        self.has_failed_elsewhere |= elsewhere.problem is not None
        if isinstance(elsewhere.problem, Obstacle):
            return Finding([elsewhere.problem])
        if elsewhere.problem:
            return Finding([], elsewhere.problem)
        assumed = [obstacle for each in excused.empty[:1] for obstacle in self._explain(attempt, program, each)]
        unseen = itertools.chain(
            program.guards.swallowed(),
            found_in_runs(suite, attempt.patches, excused.samples, suite.reference.is_random, job.strict),
            tests_of_gradients(suite, attempt.patches) if job.exports_with_grad else (),
            found_in_trace(suite, attempt.patches, program),
            untaken_checks(program, attempt.patches, {line for step in attempt.steps for line in step.untaken_lines}),
            extremes_of_floats(suite, attempt.patches, surely=True),
            untried_squeezes(suite, attempt.patches, program.exported, cases, job.sizes != "exact"),
            views_by_strides(suite, attempt.patches, program, self._miscomputes),
        )
        frozen = list(itertools.islice(unseen, 1))
        doubts = [*attempt.doubts(self._target), *(str(each.public(attempt.patches)) for each in frozen)]
        doubts += [str(each.public(PatchSet())) for each in itertools.islice(skipped_tests(suite), 1)]
        doubts += differences_with_one_tensor(suite, self.verifier())
        if not doubts and job.sizes == "exact":
            doubts += differences_on_the_way(suite, attempt.patches, program, cases)
        doubts += [] if doubts else differences_with_other_weights(job, suite, program, cases)
        doubts += [] if doubts else differences_with_open_gates(job, suite, program, cases)
        return Finding(
            [*frozen, *(guard for guard in program.untried if not guard.is_torchs_own), *assumed],
            holds=True,
            program=program,
            excused=excused,
            counts=[self._counts[each] for each in attempt.watched],
            largest_error=verifier.comparison.largest_error,
            errors=verifier.errors,
            elsewhere=elsewhere,
            functions=dict(alone.inputs),
            doubts=doubts + verifier.unrefused(program, excused),
            unjudged=verifier.unjudged,
        )

    def _miscomputes(self, runner: Runner, sample: Sample) -> bool:
        failure = self.verifier().check("exported program", runner, sample)
        return failure is not None and failure.error is None

    def _sweep(self, program: Program, is_patched: bool) -> None:
        """Add to the suite the first input of another size on which the program differs."""
        suite, verifier = self._suite, self.verifier()
        runner = suite.reference.runner(program.decomposed if program.target.keeps_effects else program.run)
        for sample, outcome in other_sizes(self._job, suite):
            is_excused = not is_patched and is_merely_tiny(program.guards, suite, sample)
            if not is_excused and verifier.check("sweep", runner, sample, outcome, effects=False):
                suite.add(sample)
                break

    def _refused_as_tiny(self, program: Program) -> list[Sample]:
        suite = self._suite
        run = suite.reference.runner(program.decomposed)
        tiny = (case.sample for case in suite.cases if is_merely_tiny(program.guards, suite, case.sample))
        return [sample for sample in tiny if run(sample).error is not None]

    def _drop_in_failure(self, attempt: Attempt, program: Program, verifier: Verifier) -> Failure | None:
        suite, module = self._suite, self.builder(attempt).build()
        enforced = set().union(*(step.enforced_lines for step in attempt.steps))
        taken_over = [case for case in suite.rejected if case.cached and case.cached.rejection() in enforced]
        agreed = self._agreed[1] if self._agreed[0] is attempt else []
        return (
            verifier.eager(module, [case for case in suite.cases if case not in agreed])
            or self._boundary_failure(attempt, verifier)
            or verifier.rejections("eager", module, suite.rejected)
            or verifier.rejections("exported program", program.decomposed, taken_over)
            or verifier.gradients(module, suite.observed)
        )

    def _boundary_failure(self, attempt: Attempt, verifier: Verifier) -> Failure | None:
        """Compare in eager mode, where both versions compute the tested value by the same kernels."""
        suite = self._suite
        runner = suite.reference.runner(self.builder(attempt).build())
        samples = () if suite.reference.budget.is_tight else on_boundaries(suite, attempt.watched)
        return next(filter(None, (verifier.check("eager", runner, sample) for sample in samples)), None)

    def _explain(self, attempt: Attempt, program: Program, failure: Failure) -> list[Obstacle]:
        found, inexact = [], []
        if failure.stage == f"{program.target.name} model":
            inexact = list(inexact_operators(program, attempt.patches, failure.error is not None))
        if failure.error is not None and not isinstance(failure.error, TimeoutError):
            sample = failure.sample.to(self._job.home)
            found.append(failing_node(program.module, program.guards, sample, attempt.patches, failure.error))
        if not found or found[0].cause not in (Cause.OPERATOR_GUARD, Cause.SIZE_GUARD):
            suite, patches = self._suite, attempt.patches
            suspects = itertools.chain(
                departures(program.guards.watch, patches),
                divergence.suspects(suite, patches, failure.sample),
                typed_tensors(suite, patches),
            )
            found = [*itertools.islice(suspects, MAX_SUSPECTS), *found]
            # A caught error leaves the wrong side in the program, which then miscomputes far more often than it raises.
            swallowed = program.guards.swallowed()[:1]
            found = [*swallowed, *found] if failure.error is None else [*found, *swallowed]
        return [*inexact, *found]

    def blame(self, attempt: Attempt, failure: Failure) -> Fix | None:
        """The first fix after which the input fails; failing that, the last whose code it reaches."""
        if failure.function:
            return next((step.fix for step in attempt.steps[::-1] if step.function == failure.function), None)
        chain: list[Attempt] = []
        current: Attempt | None = attempt
        while current and current.steps:
            chain, current = [current, *chain], current.previous
        for each in chain:
            if self.verifier().eager_failure(self.builder(each).build(), failure.sample):
                return each.steps[-1].fix
        watching = [step for step in attempt.steps if step.watched]
        return (watching or attempt.steps)[-1].fix if attempt.steps else None
