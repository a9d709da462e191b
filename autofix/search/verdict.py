"""Turns the end of a search into a report."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autofix.deadline import OutOfTime
from autofix.diagnose.advice import BY_KIND, advice
from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import spec_code, spec_with
from autofix.job import Job
from autofix.observe.coverage import Watched, unproven
from autofix.reporting.model import Blocker, InputResult, Report
from autofix.running.suggest import variable_axes
from autofix.running.suite import Suite
from autofix.search.engine import Ending, Engine
from autofix.search.padded import Padding
from autofix.source.files import read_source
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path, render, unified_diff
from autofix.verification.devices import Elsewhere, home_name
from autofix.verification.example import written_inputs
from autofix.verification.shrink import as_mismatch, shrink
from autofix.verification.state import State
from autofix.verification.verifier import Excused

MOST_UNJUDGED = 1 / 3


def shapes_code(spec: Any) -> str:
    definitions, expression = spec_code(spec)
    return "\n".join([*definitions, f"dynamic_shapes = {expression}"])


def base_report(job: Job, suite: Suite, spec: Any) -> Report:
    report = Report("refused", dynamic_shapes=spec, dynamic_shapes_code=shapes_code(spec) if spec else "")
    report.relations, report.examples = suite.space.relations(), len(suite.cases)
    example = suite.reference.example.to(job.home) if is_grown(job, suite) else Sample(job.args, job.kwargs)
    report.args, report.kwargs = example.args, example.kwargs
    return report


def is_grown(job: Job, suite: Suite) -> bool:
    return suite.reference.example.elements() != Sample(job.args, job.kwargs).elements()


def _diff_of(patches: PatchSet) -> str:
    return unified_diff((patch.original, render(patch)) for patch in patches.files.values())


def late_report(late: OutOfTime, furthest: Ending | None) -> Report:
    report = Report("refused", "the time limit ran out")
    if furthest:
        report.fixes, report.diff = [step.fix for step in furthest.attempt.steps], _diff_of(furthest.attempt.patches)
        report.blockers = [step.blocker for step in furthest.attempt.steps]
        report.blockers += [each.public(furthest.attempt.patches) for each in furthest.finding.obstacles[:1]]
    blocker = Blocker(Kind.TRACE.value, f"the time limit ran out: {late}")
    # A patched line has another number in the user's file.
    for frame in (
        each for each in late.frames if (source := read_source(each.filename)) and source.path == each.filename
    ):
        blocker = replace(blocker, file=display_path(frame.filename), line=frame.lineno, source=frame.line or "")
    report.blockers.append(blocker)
    return report


def repair_report(job: Job, suite: Suite, engine: Engine, ending: Ending, padding: Padding | None) -> Report:
    attempt, finding = ending.attempt, ending.finding
    report = base_report(job, suite, attempt.spec)
    report.fixes = [step.fix for step in attempt.steps]
    report.blockers = [step.blocker for step in attempt.steps]
    report.diff = _diff_of(attempt.patches)
    if not finding.holds:
        _describe_refusal(report, job, suite, engine, ending)
        return report

    assert finding.program is not None
    report.exported_program = finding.program.exported
    report.assumptions = [text for step in attempt.steps for text in step.edit.assumptions]
    report.notes = list(dict.fromkeys(text for step in attempt.steps for text in step.edit.notes))
    if any(step.edit.refinement for step in attempt.steps) or isinstance(job.dynamic_shapes, str):
        report.notes.append(f"export with these shapes:\n{report.dynamic_shapes_code or 'dynamic_shapes = None'}")
    if is_grown(job, suite) and not job.as_written:
        report.notes.append(
            "export with `report.args` and `report.kwargs`, in which each dynamic size of 1 is grown to 2"
        )
    report.notes += [*suite.target.notes(finding.program.lowered), *finding.program.deployed.notes]
    report.functions = finding.functions
    compared = suite.target.describe()
    if padding:
        padding.describe(report)
        compared += "; eager results"
    elif suite.is_changed_by(attempt.patches):
        compared += "; eager results and gradients"
    if finding.program.is_as_written:
        compared += "; exported from the patched files as written"
    describe_evidence(report, job, suite, compared, finding.largest_error, finding.elsewhere, finding.excused)
    gaps = describe_coverage(report, suite, attempt.watched, finding.counts, finding.program)
    gaps[:0] = _describe_untried(report, finding.program, attempt.patches)
    report.errors_by_size = errors_by_size(suite, finding.errors)
    doubts = [*finding.doubts, *describe_noise(report, suite, finding.unjudged)]
    report.declined = ending.declined if doubts else {}
    decide(report, bool(attempt.steps or padding), gaps, doubts)
    return report


def decide(report: Report, is_changed: bool, gaps: Sequence[str] = (), doubts: Sequence[str] = ()) -> None:
    """Give the verdict on a result in which no difference was found. Every other report stays `refused`.

    `gaps` are what no input exercised, and `doubts` what inputs cannot show.
    """
    report.verdict = "inconclusive" if gaps or doubts else "verified" if is_changed else "unchanged"
    report.notes[:0] = [*doubts, *gaps]
    if doubts:
        report.reason = "no difference found, but the result is not shown to be right"


def describe_noise(report: Report, suite: Suite, unjudged: set[Sample]) -> list[str]:
    """Note the inputs that the original's rounding makes useless. Return a doubt instead if they are too many."""
    noisy = f"on {len(unjudged)} of {len(suite.cases)} inputs the results differ by no more than the original's noise"
    if suite.reference.example in unjudged or len(unjudged) > MOST_UNJUDGED * len(suite.cases):
        return [f"the original is too noisy to judge: {noisy}; pass atol to set a tolerance of your own"]
    if unjudged:
        report.notes.append(f"{noisy}, so those count for nothing")
    return []


def describe_state(report: Report, job: Job, state: State) -> None:
    if state.names and job.state == "reset":
        report.assumptions.append(state.assumption)
    elif state.names and not state.problem:
        report.notes.append(f"the model keeps state in {state.listed}; sequences of calls were compared too")


def describe_evidence(
    report: Report, job: Job, suite: Suite, compared: str, largest_error: float, elsewhere: Elsewhere, excused: Excused
) -> None:
    report.size_ranges = suite.ranges()
    report.declared_ranges = {name: (symbol.least, symbol.high) for name, symbol in suite.shapes.symbols.items()}
    report.notes += [
        f"compared under torch.autocast({device!r}, {torch.get_autocast_dtype(device)}); a .pt2 file does not record "
        "that, so run it under the same"
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device) and job.target == "export"
    ]
    report.largest_errors = {home_name(job): largest_error, **elsewhere.largest_errors}
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    report.verified_on = "; ".join([", ".join(report.largest_errors), compared, *elsewhere.not_run, versions])
    total = len(suite.cases)
    if excused.empty:
        report.assumptions.append(
            "no segment is empty: otherwise the program raises, or differs where the original gives NaN "
            f"(excluded {len(excused.empty)} of {total} inputs)"
        )
    if excused.tiny:
        report.assumptions.append(
            "no size is so small that an inner one falls to 1: torch's own guards refuse that. To have it repaired, "
            f"pass such an input as inputs= (excluded {len(excused.tiny)} of {total} inputs, each under a quarter of "
            "the example's size)"
        )
    if written := written_inputs(suite):
        report.assumptions.append(
            f"no other input shares memory with {', '.join(f'`{name}`' for name in written)}: the model writes there, "
            "and a program reads each input as it was given"
        )
    if suite.reference.is_random:
        report.notes.append("the model is random in eval mode; both versions were run from the same seed")
    if not suite.shapes.symbols:
        axes = variable_axes(suite.reference, suite.reference.example)
        report.assumptions.append("inputs have exactly the example's shapes, since no dynamic_shapes were given")
        if axes:
            code = shapes_code(spec_with(job.module, suite.reference.example, axes))
            report.notes.append(f'for other shapes, pass dynamic_shapes="infer", or:\n{code}')


def errors_by_size(suite: Suite, errors: dict[Sample, float]) -> tuple[InputResult, ...]:
    return tuple(InputResult(suite.shapes.sizes_of(sample), error) for sample, error in errors.items())


def describe_coverage(
    report: Report, suite: Suite, watched: Sequence[Watched], counts: Sequence[Counter[str]], program: Program | None
) -> list[str]:
    """Add the branch counts, and return what no input exercised."""
    report.branches = [each.count(outcomes) for each, outcomes in zip(watched, counts)]
    return unproven(suite, watched, counts, program.guards.static_sizes() if program else ())


def _describe_untried(report: Report, program: Program, patches: PatchSet) -> list[str]:
    """Add an assumption for each guard of an operator that no input broke. Return those of the model's own tests."""
    gaps = []
    for guard in program.untried:
        shown = guard.public(patches)
        text = f"`{shown.expression}`" + f" ({shown.file}:{shown.line})" * bool(shown.file)
        if guard.is_torchs_own:
            report.assumptions.append(f"{text} holds: export requires it, and other sizes cost too much to try")
        else:
            advice = "declare that range, or pass as inputs= an example beyond it"
            gaps.append(f"export keeps only the branch for {text}; {advice}")
    return gaps


def _describe_refusal(report: Report, job: Job, suite: Suite, engine: Engine, ending: Ending) -> None:
    attempt, finding = ending.attempt, ending.finding
    report.declined = ending.declined
    report.reason = "a blocker remains"
    if finding.obstacles:
        report.blockers.append(finding.obstacles[0].public(attempt.patches))
    if finding.failure:
        smallest = shrink(finding.failure, suite, job)
        is_old = bool(finding.obstacles) and finding.obstacles[0].kind is Kind.GUARD
        report.mismatch = as_mismatch(smallest, suite, None if is_old else engine.examiner.blame(attempt, smallest))
        report.reason = "the result would differ from the original"
        if not finding.obstacles:
            fix = report.mismatch.fix
            message = f"{smallest.stage}: {smallest.difference.output} {smallest.difference.text}"
            report.blockers.append(Blocker(Kind.MISMATCH.value, message, *((fix.file, fix.line) if fix else ())))
    if engine.stopped_by:
        report.reason += f"; {engine.stopped_by}"
    if report.blockers and not report.blockers[-1].file and (key := next(iter(suite.calls.executed), None)):
        line = PatchSet().function(key).lineno  # the model as a whole
        report.blockers[-1] = replace(report.blockers[-1], file=display_path(key.path), line=line)
    steps = advice(finding.obstacles[0], suite, attempt.patches) if finding.obstacles else [BY_KIND[Kind.MISMATCH]]
    report.notes = [*steps, "then check your rewrite against the original with `autofix verify`"]
