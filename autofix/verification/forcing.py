"""Checks a side of a branch that no input reaches, by forcing its test in the original and in the repair."""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

import torch

from autofix.attempt import Attempt, Finding
from autofix.diagnose.export import Program, export
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.probes import observable, probed, probed_module
from autofix.rebuild.builder import Builder
from autofix.rewrite.edit import Edit
from autofix.source.patchset import PatchSet
from autofix.verification.coverage import Watched
from autofix.verification.reference import Reference
from autofix.verification.suite import Case, Suite
from autofix.verification.verifier import Excused, Verifier


def force_unreached(job: Job, suite: Suite, attempt: Attempt, finding: Finding) -> None:
    """Count the forced runs in `finding`. Where other values might reach the side, the user is asked for them first."""
    counts: Counter[str]
    for watched, counts in zip(attempt.watched, finding.counts):
        for outcome in (each for each in watched.needed if not counts[each] and watched.predicate):
            is_beyond_inputs = job.inputs is not None or not _follows_values(suite, watched)
            if is_beyond_inputs and (agreed := _forced_runs(job, suite, attempt, watched, outcome == "true")):
                counts[f"forced {outcome}"] = agreed


def _follows_values(suite: Suite, watched: Watched) -> bool:
    """Whether the test's operands differ between inputs of the example's sizes."""
    seen: list[Any] = []
    runner = probed(
        suite,
        watched.patches,
        {watched.function: [watched.node, *observable(watched.node)]},
        lambda node, value: seen.append(value.tolist() if isinstance(value, torch.Tensor) else value),
    )

    def operands(sample: Sample) -> list[Any]:
        seen.clear()
        runner(sample)
        return [value for value in seen if isinstance(value, int | float | list)]

    example = suite.reference.example
    alike = [
        case.sample for case in suite.cases if suite.shapes.sizes_of(case.sample) == suite.shapes.sizes_of(example)
    ]
    return len(alike) < 2 or any(operands(sample) != operands(example) for sample in alike[:8])


def _forced_runs(job: Job, suite: Suite, attempt: Attempt, watched: Watched, outcome: bool) -> int:
    """On how many inputs the two agree; 0 if they differ on any, or cannot be forced."""
    patches = _with_forced_predicate(attempt.patches, watched, outcome)
    original = probed_module(suite, watched.patches, {watched.function: [watched.node]}, lambda node, value: outcome)
    try:
        reference = Reference(original, suite.reference.example, job.home, None)
    except InputError:
        return 0
    if patches is None:
        return 0
    module, example = Builder(suite.reference.copy, suite.calls, patches).build(), reference.example.to(job.home)
    program = export(module, example, attempt.spec, job.strict, suite.target.before_padding(), patches, suite)
    cases = [Case(case.sample, reference.outcome(case.sample)) for case in suite.observed if not case.sample.traits]
    cases = [case for case in cases if case.cached and case.cached.error is None]
    verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
    return len(cases) if isinstance(program, Program) and not verifier.program(program, cases, Excused()) else 0


def _with_forced_predicate(patches: PatchSet, watched: Watched, outcome: bool) -> PatchSet | None:
    wanted = ast.unparse(ast.parse(watched.predicate, mode="eval"))
    calls = (node for node in ast.walk(patches.function(watched.function)) if isinstance(node, ast.Call))
    found = [call.args[0] for call in calls if len(call.args) > 2 and ast.unparse(call.args[0]) == wanted]
    if len(found) != 1:
        return None
    return (
        Edit(patches.source(watched.function.path), "")
        .replace(found[0], f"torch.full((), {outcome})")
        .applied_to(patches)
    )
