"""The last stage of a padded repair: pad the exact program, and verify the result afresh."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from autofix import progress
from autofix.analysis import names as variables
from autofix.diagnose.export import Program, export
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.errors import InputError, is_debugging, raise_shortage
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import read_shapes
from autofix.job import Job
from autofix.padding.generate import Form, Generator, lowered_for_padding
from autofix.padding.graphs import CannotPad, is_dynamic, shape_of
from autofix.padding.loops import ENDLESS
from autofix.padding.modules import Trimmed, pad, with_padded_forward
from autofix.padding.sizes import UNBOUNDED
from autofix.padding.static import InputRanges
from autofix.rebuild.written import Written
from autofix.reporting.model import Fix, Report
from autofix.rewrite.catalog import chosen_patterns
from autofix.rewrite.padding_site import PaddingSite
from autofix.rewrite.pattern import Decline
from autofix.running.suite import Case, Suite
from autofix.search.attempt import Attempt, Examiner, Finding
from autofix.source.locate import Frame, frame_of, function_of
from autofix.source.patchset import PatchSet
from autofix.source.render import new_file_diff
from autofix.targets.base import Deployed, all_nodes
from autofix.torch_private.causes import summary
from autofix.torch_private.stacks import parse_stack
from autofix.verification.devices import compare_elsewhere

PADDED_MODULE = "padded_model"


@dataclass
class Padding:
    finding: Finding
    code: str = ""
    """The generated module, if there is one; with buckets, that of the largest."""
    patched: Attempt | None = None
    """The fixes with the padding written into the source, where a pattern could do that."""
    form: Form = Form()
    excluded: int = 0
    """How many valid inputs exceed a maximum that the user gave."""
    example: Sample | None = None
    """The padded inputs of a static module."""
    files: dict[str, str] = field(default_factory=dict)
    buckets: dict[str, Deployed] = field(default_factory=dict)
    maxima: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def describe(self, report: Report) -> None:
        report.maxima = self.maxima
        report.assumptions += self.assumptions
        report.notes += self.notes
        if self.patched is None:
            report.diff = "".join(new_file_diff(name, code) for name, code in self.files.items())
            sizes = "size" if self.example else "data-dependent size"
            report.fixes.append(Fix("padded-sizes", f"every {sizes} is padded to a maximum, with masks"))
        if self.example:
            report.args, report.kwargs = self.example.args, self.example.kwargs
            report.dynamic_shapes, report.dynamic_shapes_code = None, ""
            superseded = ("export with these shapes", "export with `report.args`")
            report.notes = [note for note in report.notes if not note.startswith(superseded)]
            report.notes.append("call and export it with the inputs that `pad` returns, and no dynamic_shapes")


class PaddingStage:
    def __init__(self, job: Job, suite: Suite, examiner: Examiner, attempt: Attempt, exact: Finding) -> None:
        self._job, self._suite, self._examiner, self._attempt, self._exact = job, suite, examiner, attempt, exact
        self._given = dict(job.max_sizes or {})
        self._used: set[str] = set()

    def run(self, always_generates: bool = False) -> Padding:
        assert self._exact.program is not None
        progress.stage("padding every size to its maximum")
        try:
            lowered = lowered_for_padding(self._exact.program.exported, self._job.sizes == "static")
            generator = Generator(lowered, self._suite.space, self._given_maximum)
            if self._job.sizes == "static":
                padding = self._static(lowered, generator)
            else:
                padding = self._padded(generator, always_generates)
        except CannotPad as refusal:
            return Padding(Finding([self._obstacle(refusal)]))
        except InputError:
            raise
        except Exception as error:
            raise_shortage(error)
            if is_debugging():
                raise
            return Padding(Finding([Obstacle(Kind.PADDING, f"the padded form cannot be traced: {summary(error)}")]))
        padding.maxima += self._limits(lowered, generator, padding.form)
        for loop in generator.loops.unbounded:
            name = "".join(self._names(loop)[:1])
            padding.notes.append(
                f"{ENDLESS}, so the loop that gives `{name}` stays a while_loop, which a CUDA graph cannot hold; "
                f"to bound it, pass max_sizes={{{name!r}: N}}"
            )
        if given := ", ".join(f"`{name}` is at most {size}" for name, size in self._given.items()):
            counted = f"excluded {padding.excluded} of {len(self._suite.cases)} inputs"
            padding.assumptions.append(f"{given}; `shapes` is -1 otherwise ({counted})")
        return padding

    def _limits(self, lowered: ExportedProgram, generator: Generator, form: Form) -> list[str]:
        sizes = [size for node in all_nodes(lowered) for size in shape_of(node) if is_dynamic(size)]
        symbols, limits = set().union(*(size.free_symbols for size in sizes)), []
        bounds = generator.bounds.with_slack() if form.has_slack else generator.bounds
        for symbol, node in bounds.origins.items():
            if symbol in symbols and (bound := bounds.most(symbol)).is_finite is not False:
                most = _shown(generator, form, bound)
                limits.append(f"{' / '.join(self._names(node)) or 'a size'}: at most {most}")
        for node, bound in generator.bounds.iterations.items():
            if not bound.is_infinite:
                most = _shown(generator, form, bound)
                limits.append(f"the loop that gives {' / '.join(self._names(node))}: at most {most} iterations")
        return list(dict.fromkeys(limits))

    def _require_known(self, generator: Generator, given: Iterable[str], dimensions: Iterable[str] = ()) -> None:
        if unused := set(given) - self._used - set(dimensions):
            names = sorted({name for node in generator.bounds.origins.values() for name in self._names(node)})
            raise InputError(
                f"max_sizes names {min(unused)!r}, which holds no size that is padded; "
                f"these do: {', '.join([*names, *dimensions]) or 'none'}"
            )

    def _padded(self, generator: Generator, always_generates: bool) -> Padding:
        self._require_known(generator, self._given)
        padding = self._in_source(generator) or self._generated(generator)
        if padding.patched and always_generates:
            with contextlib.suppress(CannotPad):
                generated = self._generated(generator)
                padding.code = generated.code if generated.finding.holds else ""
        padding.files = {f"{PADDED_MODULE}.py": padding.code} if padding.code else {}
        return padding

    def _static(self, lowered: ExportedProgram, generator: Generator) -> Padding:
        job, reference = self._job, self._suite.reference
        ranges = functools.partial(
            InputRanges, lowered, read_shapes(reference.pristine, reference.example, self._attempt.spec)
        )
        whole = ranges(self._given)
        self._require_known(generator, self._given, whole.names)
        if job.bucketed and job.bucketed not in whole.names:
            raise InputError(f"--buckets names {job.bucketed!r}; the dynamic dimensions are {', '.join(whole.names)}")
        name = job.bucketed or (whole.longest() if job.buckets else "")
        files, buckets = dict[str, str](), dict[str, Deployed]()
        for length, static in {n: ranges(self._given | {name: n}) for n in job.buckets}.items() or [(0, whole)]:
            padding = self._at_maxima(generator, static)
            if not padding.finding.holds or padding.finding.program is None:
                return padding
            files[f"{PADDED_MODULE}{f'_{length}' if length else ''}.py"] = padding.code
            buckets |= {str(length): padding.finding.program.deployed} if length else {}
        for dimension, most in static.dimensions.items():
            shown = f"{', '.join(buckets)} in turn" if static.names.get(name) == dimension else most
            padding.maxima.append(f"{dimension}: at most {shown}")
        return replace(padding, files=files, buckets=buckets)

    def _at_maxima(self, generator: Generator, static: InputRanges) -> Padding:
        suite = self._suite
        static.require_maxima()
        for sizes in static.corners(suite.shapes):
            suite.add_at(suite.space.following(sizes))
        excused = self._exact.excused.samples
        form = Form(static=static, guards=static.conditions([c.sample for c in suite.cases if c.sample not in excused]))
        return self._from_code(generator, form)

    def build(self, code: str, patched: Attempt | None = None) -> nn.Module:
        if patched:
            return self._examiner.builder(patched).build()
        return with_padded_forward(self._suite.reference.copy(), code)

    def _from_code(self, generator: Generator, form: Form) -> Padding:
        code = generator.module_code(self._suite.reference.pristine, form, self._suite.target, self._suite.objects)
        return replace(self._verified(functools.partial(self.build, code), self._attempt.patches, form), code=code)

    def _generated(self, generator: Generator) -> Padding:
        # Each form wastes more than the one before, and leaves export less to prove.
        has_small_bound = generator.bounds.with_slack() is not generator.bounds
        forms = [Form(), *[Form(has_slack=True)] * has_small_bound]
        for form in [*forms, *[Form(generator.maxima())] * bool(generator.maxima())]:
            padding = self._from_code(generator, form)
            if padding.finding.holds or (padding.finding.failure and not padding.finding.failure.error):
                break
        return padding

    def _in_source(self, generator: Generator) -> Padding | None:
        attempt, job = self._attempt, self._job
        code = getattr(self._suite.reference.pristine.forward, "__code__", None)
        key = function_of(code) if code and is_model_code(code.co_filename) else None
        origins = [self._frames(node)[-1:] for node in generator.bounds.origins.values()]
        if (
            key is None
            or generator.has_open_loop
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
                for edit, maxima in zip(pattern.rewrite(site), ([], generator.maxima())):
                    patched = attempt.extended(pattern, site, edit)
                    build = self._examiner.builder(patched).build
                    padding = self._verified(build, patched.patches, Form(maxima), self._examiner.written(patched))
                    if padding.finding.holds:
                        return replace(padding, patched=patched)
        return None

    def _verified(
        self, build: Callable[[], nn.Module], patches: PatchSet, form: Form, written: Written | None = None
    ) -> Padding:
        job, suite, attempt, known = self._job, self._suite, self._attempt, self._exact.excused.samples
        valid = [case for case in suite.cases if case.sample not in known]
        fitting = [case for case in valid if not form.static or form.static.fits(case.sample)]
        if not fitting:
            raise CannotPad(None, "the original accepts no input that was tried within these maxima")
        is_generated = patches is attempt.patches
        example, spec, padder = suite.reference.example, attempt.spec, None
        if form.static:
            padder = functools.partial(pad, build())
            example, spec = Sample(*padder(fitting[0].sample.args, fitting[0].sample.kwargs)), None
        adapt = functools.partial(Trimmed, like=suite.expected(suite.cases[0]).result, padder=padder)
        program = export(build, example.to(job.home), spec, job, suite.target, patches, suite, adapt, written=written)
        if not isinstance(program, Program):
            return Padding(Finding([replace(program, message=f"in the padded form, {program.message}")]))
        verifier, module = self._examiner.verifier(), adapt(build())
        verifier.compares_devices = False
        runner, excused = suite.reference.runner(module), self._exact.excused

        def overflows(case: Case) -> bool:
            return bool(self._used) and case is not fitting[0] and isinstance(runner(case.sample).error, OverflowError)

        cases = [case for case in fitting if not overflows(case)]
        excluded = len(valid) - len(cases)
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
            return Padding(Finding([], failure))
        elsewhere = compare_elsewhere(job, suite, build, spec, patches, True, adapt, cases, example, is_generated)
        if elsewhere.problem:
            problem = elsewhere.problem
            return Padding(Finding([problem]) if isinstance(problem, Obstacle) else Finding([], problem))
        error, program.untried = (
            verifier.comparison.largest_error,
            self._exact.program.untried if self._exact.program else [],
        )
        finding = replace(
            self._exact, program=program, largest_error=error, errors=verifier.errors, elsewhere=elsewhere
        )
        finding.unjudged = verifier.unjudged
        return Padding(finding, form=form, excluded=excluded, example=example.to(job.home) if form.static else None)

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
            if holders and (names := variables.bound(holders[-1])):
                return names
        return [frame.function.qualname.rpartition(".")[2] for frame in self._frames(node)[-1:]]

    def _given_maximum(self, node: Node) -> int | None:
        given = self._given
        names = [name for name in self._names(node) if name in given] if given else []
        self._used.update(names)
        return given[names[0]] if names else None

    def _obstacle(self, refusal: CannotPad) -> Obstacle:
        message = str(refusal)
        if message in (UNBOUNDED, ENDLESS) and refusal.node and (names := self._names(refusal.node)):
            message += f"; bound `{names[0]}` with max_sizes={{{names[0]!r}: N}} or --max-size {names[0]}=N"
        return Obstacle(Kind.PADDING, message, self._frames(refusal.node))


def _shown(generator: Generator, form: Form, bound: Any) -> Any:
    return form.static.most(bound) if form.static else generator.named(generator.bounds.at_maxima(bound, form.maxima))
