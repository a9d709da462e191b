"""Repairs the model of each export call in turn, on top of the fixes made for the earlier ones."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from autofix import progress
from autofix.diagnose.export import quiet
from autofix.diagnose.obstacle import Kind
from autofix.errors import InputError, Unfinished
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.rebuild.state import reachable
from autofix.reporting.model import Blocker, Fix, Report
from autofix.running.suite import Suite
from autofix.scripts import tracers
from autofix.scripts.calls import ExportCall, Lend
from autofix.scripts.changes import CallChange, change_for
from autofix.scripts.onnx_calls import LegacyOnnxCall, OnnxCall
from autofix.scripts.tracers import JitTraceCall, TracerCall
from autofix.search.attempt import Attempt
from autofix.search.repeats import keep_apart
from autofix.search.result import Result
from autofix.search.session import prepare, run_repair, running
from autofix.search.verdict import decide, is_grown
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path
from autofix.targets.base import Deployed

EXPORTER = "exporter"
"""Stands for the pattern in a fix that changes which exporter the script calls."""
MOST_PASSES = 3
Change = Callable[[ExportedProgram], ExportedProgram]


@dataclass(eq=False)
class Export:
    """One run of an export call, and how its model fared."""

    call: ExportCall
    job: Job
    report: Report
    is_accepted: bool = False
    change: CallChange = field(default_factory=CallChange)
    code: dict[FunctionId, str] = field(default_factory=dict)
    """The text of each function that it ran, as it was verified."""
    origin: Export | None = None
    """The export whose program this call was given."""
    padded_files: dict[str, str] = field(default_factory=dict)
    is_generated: bool = False
    saved: Path | None = None
    """The folder that holds its artifact."""


class Repairs:
    def __init__(
        self,
        make_job: Callable[[dict[str, Any]], Job],
        timeout: float | None,
        always_generates: bool = False,
        save: Callable[[Export, dict[str, Deployed]], None] = lambda export, programs: None,
    ) -> None:
        """`save` gets an export's programs by the length of their bucket, which is "" where there are none."""
        self._make_job, self._always_generates, self._save = make_job, always_generates, save
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self.exports: list[Export] = []
        self.fixes = Attempt(PatchSet(), None)
        """Those of all models so far."""
        self._programs: weakref.WeakKeyDictionary[ExportedProgram, tuple[Export, Result, Attempt, Change]]
        self._programs = weakref.WeakKeyDictionary()

    def handle(self, call: ExportCall) -> Callable[[Lend], Any] | None:
        if call.place:
            progress.say(f"export at {call.place}")
        export, result = self._hand_over(call) if isinstance(call.model, ExportedProgram) else self._first(call)
        self.exports.append(export)
        return result if export.is_accepted else None

    def derive(self, program: ExportedProgram, change: Change) -> ExportedProgram:
        changed = change(program)
        if known := self._programs.get(program):
            self._programs[changed] = *known[:3], lambda each: change(known[3](each))
        return changed

    def is_handed_on(self, export: Export) -> bool:
        return any(each.origin is export for each in self.exports)

    def finish(self) -> None:
        """Verify again each model whose code a later one's fixes have changed."""
        for _ in range(MOST_PASSES):
            stale = [each for each in self.exports if each.code != self._texts(each.code)]
            if not stale or not all(each.is_accepted for each in self.exports):
                return
            for export in stale:
                progress.say(f"export at {export.call.place} again, since a later fix changed its code")
                with (export.origin or export).call.context():
                    vars(export).update(vars(self._repaired(export.call, export.job, origin=export.origin)[0]))
        raise InputError("the models of this script keep undoing each other's fixes; export them from separate scripts")

    def _texts(self, functions: Any) -> dict[FunctionId, str]:
        patches = self.fixes.patches
        edited = patches.edited_functions()
        return {key: patches.source(key.path).function_text(key) if key in edited else "" for key in functions}

    def _first(self, call: ExportCall) -> tuple[Export, Callable[[Lend], Any]]:
        job = replace(self._make_job(call.arguments()), as_written=True, exports_with_grad=call.has_grad)
        # The script goes on, and may cast the model or change its flags before this job is needed again.
        module = _kept(job.module)
        if isinstance(call, LegacyOnnxCall):
            module.eval()  # as that exporter does
        return self._repaired(call, replace(job, module=module))

    def _hand_over(self, call: ExportCall) -> tuple[Export, Callable[[Lend], Any]]:
        if call.model not in self._programs:
            raise InputError(
                f"{call.place} converts a program that this script did not get from torch.export.export; "
                "give autofix the script that exports the model"
            )
        origin, result, earlier, derive = self._programs[call.model]
        if isinstance(call, OnnxCall):
            call.derive = derive
        job = replace(origin.job, target=self._make_job(origin.call.arguments() | {"target": call.target}).target)
        if result.ending.attempt.patches is not self.fixes.patches or job.sizes != "exact" or result.state_code:
            return self._repaired(call, job, origin=origin)
        self.fixes = earlier
        return self._repaired(call, job, result, origin)

    def _timed(self, job: Job) -> Job:
        return job if self._deadline is None else replace(job, timeout=max(self._deadline - time.monotonic(), 0))

    def _repaired(
        self, call: ExportCall, job: Job, held: Result | None = None, origin: Export | None = None
    ) -> tuple[Export, Callable[[Lend], Any]]:
        is_as_called = job.target == call.target and job.sizes == "exact"
        job = replace(job, backend=call.backend(takes_grown=False) if is_as_called else None)
        suite, frozen, earlier = held.suite if held else None, list[Blocker](), self.fixes
        try:
            if isinstance(call, TracerCall) and is_as_called and job.outputs is None and job.state != "explicit":
                with running(self._timed(job)):
                    suite = prepare(job)
                    frozen, kept = self._with_tracer(call, job, suite)
                if kept:
                    return kept
            result = run_repair(self._timed(job), self._always_generates, earlier, suite, held.ending if held else None)
            takes_grown = is_grown(job, result.suite) and bool(
                result.state_code or not result.suite.target.keeps_size_one
            )
            if is_grown(job, result.suite) and not takes_grown and _fails_on_target(result):
                progress.say("trying again with an example that has no dynamic size of 1")
                job, takes_grown = replace(job, backend=call.backend(takes_grown=True)), True
                result = run_repair(self._timed(job), self._always_generates, earlier, result.suite)
        except Unfinished as late:
            return Export(call, job, late.report, origin=origin), lambda lend: None
        export = Export(call, job, result.report, result.module is not None, origin=origin)
        if isinstance(call, TracerCall) and not result.is_generated:
            _note_switch(export.report, call, frozen, call.remedy)
        if result.module is None or (program := result.ending.finding.program) is None:
            return export, lambda lend: None
        if not result.is_generated:
            attempt = result.ending.attempt
            new = [step for step in attempt.steps if all(step.edit is not each.edit for each in earlier.steps)]
            self.fixes = Attempt(attempt.patches, None, (*earlier.steps, *new))
            is_cloned = origin.change.is_cloned if origin else _keep_apart(export.report, call)
            export.change = change_for((origin or export).call, job, result, takes_grown, is_cloned)
        export.code = self._texts(result.suite.calls.executed)
        export.padded_files, export.is_generated = result.padded_files, result.is_generated
        self._save(export, result.buckets or {"": program.deployed})
        # Copies, so that the program and all that it holds can go once the script has dropped it.
        given, fixed = copy.copy(program.exported), result.module
        self._programs[given] = export, result, earlier, lambda each: each
        export.report = replace(export.report, exported_program=None)
        return export, lambda lend: call.returned(fixed, given, program.deployed if is_as_called else None, lend)

    def _with_tracer(
        self, call: TracerCall, job: Job, suite: Suite
    ) -> tuple[list[Blocker], tuple[Export, Callable[[Lend], Any]] | None]:
        """Return the lines that the tracer freezes, and the export if it needs no fix of the model."""
        if suite.is_changed_by(self.fixes.patches):
            return [], None
        judged, change, result = tracers.judge(job, suite, call.title, call.traced), CallChange(), call.call_itself
        frozen = judged.frozen
        for blocker in frozen:
            progress.say(f"blocker: {blocker}")
        if frozen and isinstance(call, JitTraceCall):
            # It keeps branches and loops, and whatever loads the file can stay as it is.
            judged = tracers.judge(
                job, suite, "torch.jit.script", lambda model, _: tracers.in_torchscript(torch.jit.script(model))
            )
            change, result = CallChange(exporter="torch.jit.script"), lambda lend: torch.jit.script(call.model)
        if judged.report is None or judged.deployed is None:
            return frozen, None
        if frozen:
            _note_switch(judged.report, call, frozen, "the script calls torch.jit.script in its place")
        # The tracer tells two inputs apart, but not an input and a tensor of the model.
        elif not {*map(id, Sample(call.args, call.kwargs).leaves)}.isdisjoint(map(id, _tensors_of(call.model))):
            change.is_cloned = _keep_apart(judged.report, call)
        export = Export(call, job, judged.report, True, change, self._texts(suite.calls.executed))
        with quiet():
            self._save(export, {"": judged.deployed})
        return frozen, (export, result)


def _keep_apart(report: Report, call: ExportCall) -> bool:
    place = (display_path(call.place.path), call.place.line) if call.place else ()
    return bool(call.parameters) and keep_apart(report, call.model, Sample(call.args, call.kwargs), *place)


def _tensors_of(model: nn.Module) -> list[torch.Tensor]:
    return [each for each in reachable(model) if isinstance(each, torch.Tensor)]


def _fails_on_target(result: Result) -> bool:
    finding = result.ending.finding
    differs = finding.failure is not None and finding.failure.stage.startswith(result.suite.target.name)
    return not finding.holds and (differs or any(each.kind is Kind.TARGET for each in finding.obstacles))


def _note_switch(report: Report, call: TracerCall, frozen: list[Blocker], remedy: str) -> None:
    place = (display_path(call.place.path), call.place.line) if call.place else (None, None)
    frozen = frozen or [Blocker(Kind.MISMATCH.value, f"{call.title} would freeze the patched code", *place)]
    report.blockers[:0] = [replace(blocker, pattern=EXPORTER) for blocker in frozen]
    report.fixes[:0] = [Fix(EXPORTER, remedy, *place) for _ in frozen]
    if report.verdict == "unchanged":
        decide(report, True)


def _kept(module: nn.Module) -> nn.Module:
    """Return a copy whose parameters share their memory with the module's, but not a later cast or move."""
    aliases = {id(each): copy.copy(each) for each in module.parameters()}
    try:
        return copy_module(module, replaced=aliases)
    except Exception:
        return module  # the repair names the cause
