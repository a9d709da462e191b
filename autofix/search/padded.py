"""The last stage of a padded repair: pad the exact program, and verify the result afresh."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.fx import Node

from autofix import progress
from autofix.analysis.names import bound
from autofix.diagnose.export import Program, export
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.errors import InputError, is_debugging, raise_shortage
from autofix.frames import is_model_code
from autofix.job import Job
from autofix.outputs import without_selection
from autofix.padding.generate import Generator, lowered_for_padding
from autofix.padding.graphs import CannotPad, is_dynamic, shape_of
from autofix.padding.modules import Trimmed, with_padded_forward
from autofix.padding.sizes import UNBOUNDED
from autofix.rebuild.written import Written
from autofix.rewrite.catalog import chosen_patterns
from autofix.rewrite.padding_site import PaddingSite
from autofix.rewrite.pattern import Decline
from autofix.running.suite import Case, Suite
from autofix.search.attempt import Attempt, Examiner, Finding
from autofix.source.locate import Frame, frame_of, function_of
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes
from autofix.torch_private import parse_stack, summary
from autofix.verification.devices import compare_elsewhere

PADDED_FILE = "padded_model.py"


@dataclass
class Padding:
    finding: Finding
    code: str = ""
    """The generated module, if there is one."""
    maxima: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    patched: Attempt | None = None
    """The fixes with the padding written into the source, where a pattern could do that."""


class PaddingStage:
    def __init__(self, job: Job, suite: Suite, examiner: Examiner, attempt: Attempt, exact: Finding) -> None:
        self._job, self._suite, self._examiner, self._attempt, self._exact = job, suite, examiner, attempt, exact
        self._used: set[str] = set()

    def run(self, always_generates: bool = False) -> Padding:
        assert self._exact.program is not None
        progress.stage("padding every data-dependent size to its maximum")
        try:
            lowered = lowered_for_padding(self._exact.program.exported)
            generator = Generator(lowered, self._suite.space, self._given_maximum)
            if unused := (self._job.max_sizes or {}).keys() - self._used:
                names = sorted({name for node in generator.bounds.origins.values() for name in self._names(node)})
                raise InputError(
                    f"max_sizes names {min(unused)!r}, which holds no data-dependent size; "
                    f"these do: {', '.join(names) or 'none'}"
                )
            patched, maxima, finding, excluded = self._in_source(generator) or (None, {}, Finding(), 0)
            code = ""
            if patched is None:
                code, maxima, finding, excluded = self._generated(generator)
            elif always_generates:
                with contextlib.suppress(CannotPad):
                    code, _, generated, _ = self._generated(generator)
                    code = code if generated.holds else ""
        except CannotPad as refusal:
            return Padding(Finding([self._obstacle(refusal)]))
        except InputError:
            raise
        except Exception as error:
            raise_shortage(error)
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
        return Padding(finding, code, tuple(dict.fromkeys(limits)), (assumption,) * bool(given), patched)

    def build(self, code: str, patched: Attempt | None = None) -> nn.Module:
        if patched:
            return self._examiner.builder(patched).build()
        return with_padded_forward(without_selection(self._suite.reference.copy()), code)

    def _generated(self, generator: Generator) -> tuple[str, dict[Any, Any], Finding, int]:
        # Declared maxima waste more, but leave export nothing to prove.
        for maxima in ({}, generator.maxima()):
            code = generator.module_code(self._suite.reference.pristine, maxima, self._suite.target)
            finding, excluded = self._verified(functools.partial(self.build, code), self._attempt.patches)
            if finding.holds or finding.failure:
                break
        return code, maxima, finding, excluded

    def _in_source(self, generator: Generator) -> tuple[Attempt, dict[Any, Any], Finding, int] | None:
        attempt, job = self._attempt, self._job
        code = getattr(self._suite.reference.pristine.forward, "__code__", None)
        key = function_of(code) if code and is_model_code(code.co_filename) else None
        origins = [self._frames(node)[-1:] for node in generator.bounds.origins.values()]
        if (
            key is None
            or job.outputs is not None
            or any(frame.function != key for frames in origins for frame in frames)
        ):
            return None
        frame = frame_of(key, attempt.patches.function(key).body[-1])
        obstacle = Obstacle(Kind.PADDING, "the result is to have padded sizes", (frame,))
        site = PaddingSite(self._suite, attempt.patches, obstacle, frame, attempt.spec)
        site.given_maximum = self._given_maximum
        for pattern in (each for each in chosen_patterns(job.select, job.ignore) if Kind.PADDING in each.kinds):
            # The generated module is the fallback for whatever stops a patch.
            with contextlib.suppress(Exception if not is_debugging() else Decline, SyntaxError):
                for edit, maxima in zip(pattern.rewrite(site), ({}, generator.maxima())):
                    patched = attempt.extended(pattern, site, edit)
                    build = self._examiner.builder(patched).build
                    finding, excluded = self._verified(build, patched.patches, self._examiner.written(patched))
                    if finding.holds:
                        return patched, maxima, finding, excluded
        return None

    def _verified(
        self, build: Callable[[], nn.Module], patches: PatchSet, written: Written | None = None
    ) -> tuple[Finding, int]:
        job, suite, attempt = self._job, self._suite, self._attempt
        adapt = functools.partial(Trimmed, like=suite.expected(suite.cases[0]).result)
        example, target = suite.reference.example.to(job.home), suite.target
        program = export(build, example, attempt.spec, job, target, patches, suite, adapt, written=written)
        if not isinstance(program, Program):
            return Finding([replace(program, message=f"in the padded form, {program.message}")]), 0
        verifier, module = self._examiner.verifier(), adapt(build())
        runner, excused = suite.reference.runner(module), self._exact.excused
        known = excused.samples

        def overflows(case: Case) -> bool:
            return (
                bool(job.max_sizes)
                and case is not suite.cases[0]
                and isinstance(runner(case.sample).error, OverflowError)
            )

        valid = [case for case in suite.cases if case.sample not in known]
        cases = [case for case in valid if not overflows(case)]
        failure = verifier.program(program, cases, excused)
        known |= excused.samples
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
        elsewhere = compare_elsewhere(job, suite, build, attempt.spec, patches, adapt=adapt, cases=cases)
        if elsewhere.problem:
            problem = elsewhere.problem
            return Finding([problem]) if isinstance(problem, Obstacle) else Finding([], problem), 0
        error, program.untried = (
            verifier.comparison.largest_error,
            self._exact.program.untried if self._exact.program else [],
        )
        finding = replace(
            self._exact, program=program, largest_error=error, errors=verifier.errors, elsewhere=elsewhere
        )
        finding.unjudged = verifier.unjudged
        return finding, sum(map(overflows, valid))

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
