"""A set of fixes, and the examination that decides whether it holds."""

from __future__ import annotations

import ast
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from autofix.diagnose import divergence
from autofix.diagnose.early_stop import is_merely_tiny
from autofix.diagnose.export import Program, export, summary
from autofix.diagnose.obstacle import Kind, Obstacle, StaleCode
from autofix.diagnose.replay import failing_node
from autofix.errors import InputError, is_debugging
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import read_shapes
from autofix.job import Job
from autofix.rebuild.builder import Builder
from autofix.reporting.model import Blocker, Fix
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Pattern
from autofix.rewrite.site import Site
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.targets import find_target
from autofix.targets.base import LOOP_OPERATORS, all_nodes, operator_of
from autofix.verification.coverage import Watched, exercise
from autofix.verification.devices import Elsewhere, compare_elsewhere
from autofix.verification.suite import Suite
from autofix.verification.verifier import Excused, Failure, Verifier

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


@dataclass(frozen=True, eq=False)
class Attempt:
    patches: PatchSet
    spec: Any
    steps: tuple[Step, ...] = ()
    previous: Attempt | None = None

    @property
    def watched(self) -> list[Watched]:
        return [each for step in self.steps for each in step.watched]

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
            Watched(before, site.outer_key, node, shown, edit.predicates.get(shown, ""), edit.sides.get(shown, ""))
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

    def may_stem_from(self, step: Step) -> bool:
        functions = [frame.function for obstacle in self.obstacles for frame in obstacle.frames]
        return (
            step is self.last_step
            or self.failure is not None
            or not functions
            or any(each.qualname.startswith(step.function.qualname) for each in functions)
        )


class Examiner:
    def __init__(self, job: Job, suite: Suite, progress: Callable[[str], None]) -> None:
        self._job, self._suite, self._progress = job, suite, progress
        target = find_target(job.target)
        self._target = target if job.sizes == "exact" else target.before_padding()
        self.builder = functools.lru_cache(maxsize=4)(self._builder)
        self._counts: dict[Watched, Counter[str]] = {}

    def _builder(self, attempt: Attempt) -> Builder:
        return Builder(self._suite.reference.copy, self._suite.calls, attempt.patches)

    def verifier(self) -> Verifier:
        return Verifier(self._suite.reference, self._suite.shapes.names, self._job.rtol, self._job.atol)

    def quick_check(self, attempt: Attempt) -> Failure | None:
        return self.verifier().eager(self.builder(attempt).build(), self._suite.observed)

    def examine(self, attempt: Attempt) -> Finding:
        try:
            return self._examine(attempt)
        except StaleCode as error:
            return Finding([Obstacle(Kind.TRACE, str(error))])
        except Exception as error:
            if isinstance(error, InputError) or is_debugging():
                raise
            return Finding([Obstacle(Kind.TRACE, f"autofix could not examine this model: {summary(error)}")])

    def _examine(self, attempt: Attempt) -> Finding:
        job, suite, builder = self._job, self._suite, self.builder(attempt)
        self._progress("exporting")
        example = suite.reference.example.to(job.home)
        module, patches = builder.build(), attempt.patches
        program = export(module, example, attempt.spec, job.strict, self._target, patches, suite, stops_at_guards=True)
        return Finding([program]) if isinstance(program, Obstacle) else self.compare(attempt, program)

    def compare(self, attempt: Attempt, program: Program) -> Finding:
        job, suite, builder = self._job, self._suite, self.builder(attempt)
        suite.aim_at(program.guards.numbers())
        if has_loop := any(operator_of(node) in LOOP_OPERATORS for node in all_nodes(program.lowered)):
            suite.drop_too_heavy_for_loops()
        verifier, excused = self.verifier(), Excused()
        self._progress(f"comparing with the original on {len(suite.cases)} inputs")
        known = len(suite.cases)
        if not attempt.patches.files:
            excused.tiny = self._refused_as_tiny(program)
        checked = [case for case in suite.cases if case.sample not in excused.tiny]
        failure = verifier.program(program, checked, excused)
        if failure is None and has_loop:
            failure = verifier.before_decomposition(program, checked)
        if failure is None:
            new = [each for each in attempt.watched if each not in self._counts]
            self._counts |= zip(new, exercise(suite, new))
            failure = verifier.program(program, suite.cases[known:], excused)
        if failure:
            return Finding(self._explain(attempt, program, failure), failure)
        if attempt.patches.files and (failure := self._drop_in_failure(attempt, program, verifier)):
            return Finding([], failure)

        is_final = job.sizes == "exact"
        elsewhere = (
            compare_elsewhere(job, suite, builder.build, attempt.spec, attempt.patches) if is_final else Elsewhere()
        )
        if isinstance(elsewhere.problem, Obstacle):
            return Finding([elsewhere.problem])
        if elsewhere.problem:
            return Finding([], elsewhere.problem)
        return Finding(
            [obstacle for each in excused.empty[:1] for obstacle in self._explain(attempt, program, each)],
            holds=True,
            program=program,
            excused=excused,
            counts=[self._counts[each] for each in attempt.watched],
            largest_error=verifier.comparison.largest_error,
            errors=verifier.errors,
            elsewhere=elsewhere,
        )

    def _refused_as_tiny(self, program: Program) -> list[Sample]:
        suite = self._suite
        run = suite.reference.runner(program.decomposed)
        tiny = (case.sample for case in suite.cases if is_merely_tiny(program.guards, suite, case.sample))
        return [sample for sample in tiny if run(sample).error is not None]

    def _drop_in_failure(self, attempt: Attempt, program: Program, verifier: Verifier) -> Failure | None:
        suite, module = self._suite, self.builder(attempt).build()
        enforced = set().union(*(step.enforced_lines for step in attempt.steps))
        taken_over = [case for case in suite.rejected if case.cached and case.cached.rejection() in enforced]
        return (
            verifier.eager(module, suite.cases)
            or verifier.rejections("eager", module, suite.rejected)
            or verifier.rejections("exported program", program.decomposed, taken_over)
            or verifier.gradients(module, suite.observed)
        )

    def _explain(self, attempt: Attempt, program: Program, failure: Failure) -> list[Obstacle]:
        found = []
        if failure.error is not None and not isinstance(failure.error, TimeoutError):
            found.append(failing_node(program, failure.sample.to(self._job.home), attempt.patches, failure.error))
        if not found or found[0].kind is not Kind.GUARD:
            suspects = divergence.suspects(self._suite, attempt.patches, failure.sample)
            found = [*itertools.islice(suspects, MAX_SUSPECTS), *found]
            # A caught error leaves the wrong side in the program, which then miscomputes far more often than it raises.
            swallowed = program.guards.swallowed()[:1]
            found = [*swallowed, *found] if failure.error is None else [*found, *swallowed]
        return found

    def blame(self, attempt: Attempt, failure: Failure) -> Fix | None:
        """The first fix after which the input fails; failing that, the last whose code it reaches."""
        chain: list[Attempt] = []
        current: Attempt | None = attempt
        while current and current.steps:
            chain, current = [current, *chain], current.previous
        for each in chain:
            if self.verifier().eager_failure(self.builder(each).build(), failure.sample):
                return each.steps[-1].fix
        watching = [step for step in attempt.steps if step.watched]
        return (watching or attempt.steps)[-1].fix if attempt.steps else None
