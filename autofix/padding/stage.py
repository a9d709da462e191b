"""The last stage of a padded repair: pad the exact program, and verify the result afresh."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn
from torch.fx import Node

from autofix.analysis.names import bound
from autofix.attempt import Attempt, Examiner, Finding
from autofix.diagnose.export import Program, export, summary
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.errors import InputError, is_debugging
from autofix.job import Job
from autofix.padding.generate import Generator, lowered_for_padding
from autofix.padding.graphs import CannotPad, is_dynamic, shape_of
from autofix.padding.modules import Trimmed, with_padded_forward
from autofix.padding.sizes import UNBOUNDED
from autofix.source.locate import Frame
from autofix.targets import find_target
from autofix.targets.base import all_nodes
from autofix.torch_private import parse_stack
from autofix.verification.devices import compare_elsewhere
from autofix.verification.suite import Case, Suite

PADDED_FILE = "padded_model.py"


@dataclass
class Padding:
    finding: Finding
    code: str = ""
    maxima: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()


class PaddingStage:
    def __init__(self, job: Job, suite: Suite, examiner: Examiner, attempt: Attempt, exact: Finding) -> None:
        self._job, self._suite, self._examiner, self._attempt, self._exact = job, suite, examiner, attempt, exact
        self._used: set[str] = set()

    def run(self, progress: Callable[[str], None]) -> Padding:
        assert self._exact.program is not None
        progress("padding every data-dependent size to its maximum")
        try:
            lowered = lowered_for_padding(self._exact.program.exported)
            generator = Generator(lowered, self._suite.space, self._given_maximum)
            if unused := (self._job.max_sizes or {}).keys() - self._used:
                names = sorted({name for node in generator.bounds.origins.values() for name in self._names(node)})
                raise InputError(
                    f"max_sizes names {min(unused)!r}, which holds no data-dependent size; "
                    f"these do: {', '.join(names) or 'none'}"
                )
            # Declared maxima waste more, but leave export nothing to prove.
            for maxima in ({}, generator.maxima()):
                code = generator.module_code(self._suite.reference.pristine, maxima)
                finding, excluded = self._verified(code)
                if finding.holds or finding.failure:
                    break
        except CannotPad as refusal:
            return Padding(Finding([self._obstacle(refusal)]))
        except InputError:
            raise
        except Exception as error:
            if is_debugging():
                raise
            return Padding(Finding([Obstacle(Kind.PADDING, f"the padded form cannot be traced: {summary(error)}")]))
        sizes = {
            symbol
            for node in all_nodes(lowered)
            for size in shape_of(node)
            if is_dynamic(size)
            for symbol in size.free_symbols
        }
        limits = [
            f"{' / '.join(self._names(node)) or 'a size'}: "
            f"at most {generator.named(generator.bounds.most(symbol).xreplace(maxima))}"
            for symbol, node in generator.bounds.origins.items()
            if symbol in sizes
        ]
        given = ", ".join(f"`{name}` is at most {size}" for name, size in (self._job.max_sizes or {}).items())
        assumption = f"{given}; `shapes` is -1 otherwise (excluded {excluded} of {len(self._suite.cases)} inputs)"
        return Padding(finding, code, tuple(dict.fromkeys(limits)), (assumption,) * bool(given))

    def build(self, code: str) -> nn.Module:
        return with_padded_forward(self._suite.reference.copy(), code)

    def _verified(self, code: str) -> tuple[Finding, int]:
        job, suite, attempt = self._job, self._suite, self._attempt
        adapt = functools.partial(Trimmed, like=suite.expected(suite.cases[0]).result)
        example, target = suite.reference.example.to(job.home), find_target(job.target)
        program = export(self.build(code), example, attempt.spec, job.strict, target, attempt.patches, suite, adapt)
        if not isinstance(program, Program):
            return Finding([replace(program, message=f"in the padded form, {program.message}")]), 0
        verifier, module = self._examiner.verifier(), adapt(self.build(code))
        runner, excused = suite.reference.runner(module), self._exact.excused
        known = {*excused.tiny, *(failure.sample for failure in excused.empty)}

        def overflows(case: Case) -> bool:
            return (
                bool(job.max_sizes)
                and case is not suite.cases[0]
                and isinstance(runner(case.sample).error, OverflowError)
            )

        valid = [case for case in suite.cases if case.sample not in known]
        cases = [case for case in valid if not overflows(case)]
        failure = verifier.program(program, cases, excused)
        known |= {*excused.tiny, *(failure.sample for failure in excused.empty)}
        cases = [case for case in cases if case.sample not in known]
        enforced = set().union(*(step.enforced_lines for step in attempt.steps))
        checked = [case for case in suite.rejected if case.cached and case.cached.rejection() in enforced]
        failure = (
            failure
            or verifier.eager(module, cases[: len(suite.observed)])
            or verifier.rejections("padded module", module, checked)
        )
        if failure:
            return Finding([], failure), 0
        elsewhere = compare_elsewhere(
            job, suite, lambda: self.build(code), attempt.spec, attempt.patches, adapt=adapt, cases=cases
        )
        if elsewhere.problem:
            problem = elsewhere.problem
            return Finding([problem]) if isinstance(problem, Obstacle) else Finding([], problem), 0
        error = verifier.comparison.largest_error
        return replace(self._exact, program=program, largest_error=error, elsewhere=elsewhere), sum(
            map(overflows, valid)
        )

    def _frames(self, node: Node | None) -> tuple[Frame, ...]:
        return model_frames(parse_stack(node.meta.get("stack_trace") or ""), self._attempt.patches) if node else ()

    def _names(self, node: Node) -> list[str]:
        """The variables that the nearest assignment on the node's stack binds."""
        for frame in reversed(self._frames(node)):
            function = self._attempt.patches.function(frame.function)
            holders = [
                each
                for each in ast.walk(function)
                if isinstance(each, ast.Assign | ast.AnnAssign) and frame.within(each)
            ]
            if holders and (names := bound(holders[-1])):
                return names
        return [frame.function.qualname.rpartition(".")[2] for frame in self._frames(node)[-1:]]

    def _given_maximum(self, node: Node) -> int | None:
        given = self._job.max_sizes or {}
        names = [name for name in self._names(node) if name in given] if given else []
        self._used.update(names)
        return given[names[0]] if names else None

    def _obstacle(self, refusal: CannotPad) -> Obstacle:
        message = str(refusal)
        if message == UNBOUNDED and refusal.node and (names := self._names(refusal.node)):
            message += f"; bound `{names[0]}` with max_sizes={{{names[0]!r}: N}} or --max-size {names[0]}=N"
        return Obstacle(Kind.PADDING, message, self._frames(refusal.node))
