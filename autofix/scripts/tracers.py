"""Judges what the TorchScript tracer makes of a model. It never fails on a branch or loop; it freezes them."""

from __future__ import annotations

import ast
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autofix import progress
from autofix.diagnose.divergence import tests_in
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.diagnose.untried import validating_tests
from autofix.errors import raise_shortage
from autofix.inputs.sample import Sample, Trait
from autofix.job import Job
from autofix.observe.coverage import Watched, exercise
from autofix.observe.facts import facts_of
from autofix.reporting.model import Blocker, Report
from autofix.running.suite import Suite
from autofix.scripts.calls import ExportCall, Lend
from autofix.search.verdict import base_report, decide, describe_evidence, errors_by_size
from autofix.source.locate import Frame
from autofix.source.patchset import PatchSet
from autofix.targets.base import Deployed
from autofix.torch_private.causes import summary
from autofix.verification.devices import Elsewhere
from autofix.verification.state import State, find_state, write_of
from autofix.verification.verifier import Excused, Failure, Verifier


class TracerCall(ExportCall):
    title: str
    remedy: str
    """What the patch does if the tracer froze something."""

    def traced(self, model: nn.Module, like: Any) -> Deployed:
        """Return what the call makes of the model. `like` is the original's result on the example."""
        raise NotImplementedError

    def call_itself(self, lend: Lend) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class JitTraceCall(TracerCall):
    real: Callable[..., Any] = print
    options: dict[str, Any] = field(default_factory=dict)
    given_as: type = tuple
    """The type of `example_inputs`, which may be a lone tensor."""

    parameters = ("func", "example_inputs")
    title = "torch.jit.trace"
    remedy = "the script calls torch.export.export in its place; load the file with torch.export.load"

    def _trace(self, model: nn.Module, **changes: Any) -> Any:
        example = Sample(self.args, self.kwargs).fresh()
        inputs = {"example_kwarg_inputs": example.kwargs} if example.kwargs else {"example_inputs": example.args}
        return self.real(model, **inputs, **self.options | changes)

    def traced(self, model: nn.Module, like: Any) -> Deployed:
        return in_torchscript(self._trace(model, check_trace=False))

    def call_itself(self, lend: Lend) -> Any:
        return self._trace(self.model)

    def returned(self, fixed: nn.Module, program: Any, deployed: Deployed | None, lend: Lend) -> Any:
        return self._trace(self.model, check_trace=False)  # the rest of the script is not patched yet


def in_torchscript(module: Any) -> Deployed:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):  # it would compile anew for each shape
            return module(*args, **kwargs)

    def save(path: Path) -> None:
        torch.jit.save(module, buffer := io.BytesIO())
        with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as kept:
            for name in whole.namelist():
                if not name.endswith(".debug_pkl"):  # these hold absolute paths
                    kept.writestr(name, whole.read(name))

    return Deployed(run, save, module)


@dataclass
class Judgement:
    frozen: list[Blocker]
    """Empty if the result holds."""
    report: Report | None = None
    deployed: Deployed | None = None


def judge(job: Job, suite: Suite, title: str, make: Callable[[nn.Module, Any], Deployed]) -> Judgement:
    """Compare what `make` produces with the original, and name the lines that it froze."""
    progress.stage(f"exporting with {title}")
    like = suite.expected(suite.cases[0]).result
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        try:
            deployed = make(suite.reference.copy(), like)
        except Exception as error:
            raise_shortage(error)
            return Judgement([Blocker(Kind.TRACE.value, f"{title} fails: {summary(error)}")])
    suite.fill()
    patches = PatchSet()
    if job.state != "reset" and (names := find_state(job, suite, patches).names):
        message = f"{title} freezes the state that the model keeps in {State(names).listed}"
        return Judgement([Obstacle(Kind.STATE, message, write_of(names[0], suite, patches)).public(patches)])
    places = [
        (each.filename, each.lineno, None, None, None) for each in warned if each.category is torch.jit.TracerWarning
    ]
    lines = {frame: _expressions(frame, patches) for frame in model_frames(places, patches)}
    frozen = [frame for frame, parts in lines.items() if _is_frozen(suite, patches, frame, parts)]
    verifier = Verifier(suite.reference, suite.shapes.names, job.rtol, job.atol)
    failure = _first_failure(suite, verifier, title, deployed)
    if failure:
        varying = (
            f for f, parts in lines.items() if not all(map(facts_of(suite, patches, f.function).is_static, parts))
        )
        frozen = list(varying)
    message = f"{title} freezes this line as it ran on the example"
    blockers = [Obstacle(Kind.MISMATCH, message, (frame,)).public(patches) for frame in frozen]
    if failure and not blockers:
        found = failure.difference
        blockers = [Blocker(Kind.MISMATCH.value, f"with {title}, {found.output} {found.text}")]
    if blockers:
        return Judgement(blockers)
    report = base_report(job, suite, suite.spec)
    report.errors_by_size = errors_by_size(suite, verifier.errors)
    decide(report, False)
    describe_evidence(
        report, job, suite, f"the result of {title}", verifier.comparison.largest_error, Elsewhere(), Excused()
    )
    return Judgement([], report, deployed)


def _first_failure(suite: Suite, verifier: Verifier, title: str, deployed: Deployed) -> Failure | None:
    runner = suite.reference.runner(deployed)
    # Back ends differ from torch on ties and NaN whichever exporter is used, and `_is_frozen` covers tests of those.
    cases = [case for case in suite.cases if case.sample.traits <= {Trait.EMPTY}]
    checks = (
        verifier.check(title, runner, case.sample, case.cached, effects=False)
        for case in progress.counted(f"comparing the result of {title}", cases)
    )
    return next((each for each in checks if each and not (each.error and each.sample.traits)), None)


def _expressions(frame: Frame, patches: PatchSet) -> list[ast.expr]:
    """Return the expressions of the line, without those that only decide whether the model raises."""
    function = patches.function(frame.function)
    skipped = {node for test in validating_tests(function) for node in ast.walk(test)}
    return [
        node for node in ast.walk(function) if isinstance(node, ast.expr) and frame.covers(node) and node not in skipped
    ]


def _is_frozen(suite: Suite, patches: PatchSet, frame: Frame, parts: list[ast.expr]) -> bool:
    """Tell whether the line reads tensor values, or has a test on sizes that no input takes the other way."""
    facts = facts_of(suite, patches, frame.function)
    tests = [test for test in tests_in(patches.function(frame.function)) if test in parts]
    if any(facts.is_tensor(each) for test in tests for each in _operands(test)):
        return True
    if any(isinstance(each, ast.Call) and not facts.is_tensor(each) and facts.follows_data(each) for each in parts):
        return True
    watched = [Watched(patches, frame.function, test, test) for test in tests if not facts.is_static(test)]
    return any(not (counts["true"] and counts["false"]) for counts in exercise(suite, watched))


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    match test:
        case ast.BoolOp(_, values):
            yield from (operand for value in values for operand in _operands(value))
        case ast.UnaryOp(ast.Not(), operand):
            yield from _operands(operand)
        case _:
            yield test
