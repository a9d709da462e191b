"""Feeds each result's objects back as the next call's inputs, as a decoding loop does with its cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.feeding import beside, fed, starts
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.objects.registry import paired, paired_parts
from autofix.observe.attributes import is_traced_number
from autofix.running.compare import Comparison, no_noise
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.torch_private.causes import summary
from autofix.verification.sequences import DRIFT

STEPS = 6


def check_feedback(
    job: Job, suite: Suite, run: Callable[..., Any], exported: ExportedProgram | None = None
) -> tuple[list[str], Obstacle | None]:
    """Return notes on the objects that come back, and why the program would not equal the original in a loop."""
    example, first = suite.reference.example, suite.expected(suite.cases[0])
    names = [type(given).__name__ for given, _ in paired((example.args, example.kwargs), first.result)]
    if not names:
        return [], None
    notes = [f"the original changes its input {names[0]} in place; the program only returns it"] * first.consumes
    runner, most = suite.reference.runner(run), 0
    for start in starts(suite.space, first.result):
        steps, problem = _loop(job, suite, runner, start)
        if problem:
            return notes, Obstacle(Kind.MISMATCH, f"with the returned {names[0]} as the next input, {problem}")
        most = max(most, steps)
    if exported and (frozen := _frozen_in_trace(exported)):
        problem = f"`{frozen}` may change, but is a constant of the program"
        advice = "give an example where it is 2 or more, and the call changes it"
        return notes, Obstacle(Kind.MISMATCH, f"with the returned {names[0]} as the next input, {problem}; {advice}")
    return notes + [f"the returned {names[0]} was fed back as the next input, over {most} steps"] * (most > 1), None


def _loop(job: Job, suite: Suite, runner: Runner, start: Sample) -> tuple[int, str]:
    """Run the original and the program, each on its own results. Return the steps that agreed, and any difference."""
    ours = theirs = start
    for step in range(suite.reference.budget.scaled(STEPS, 3)):
        if (want := suite.reference.outcome(theirs)).error is not None:
            return step, ""
        if (got := runner(ours)).error is not None:
            return step, f"step {step + 1} raises {summary(got.error)}" * (step > 0)
        if step and (found := Comparison(job.rtol, job.atol, DRIFT).difference(got.result, want.result, no_noise)):
            return step, f"in step {step + 1} {found.output} {found.text}"
        if frozen := _frozen_number(suite, theirs, fed(theirs, want.result)):
            return step, f"`{frozen}` changes, but is a constant of the program; give an example where it is 2 or more"
        other = beside(suite.space, theirs, want.result, step)
        ours, theirs = fed(other, got.result), fed(other, want.result)
        if not suite.shapes.admits(theirs):
            break
    return step + 1, ""


def _frozen_in_trace(exported: ExportedProgram) -> str:
    """Return an object's number that the program takes as a constant and returns computed, whatever the samples do."""
    signature, trees = exported.graph_signature, exported.call_spec
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}

    def leaves(specs: list[Any], kind: str) -> list[Any]:
        given = (spec.arg for spec in specs if spec.kind.name == kind)
        return [each.value if hasattr(each, "value") else traced[each.name] for each in given]

    before = trees.in_spec.unflatten(leaves(signature.input_specs, "USER_INPUT"))
    after = trees.out_spec.unflatten(leaves(signature.output_specs, "USER_OUTPUT"))
    for owner, name, old, new in paired_parts(before, after):
        if isinstance(old, int | float) and is_traced_number(new):
            return f"{type(owner).__name__}.{name}"
    return ""


def _frozen_number(suite: Suite, sample: Sample, after: Sample) -> str:
    """Return a number that the call changes and the program has no input for. ONNX would silently keep the old one."""
    pairs = zip(suite.shapes.names, sample.leaves, after.leaves)
    for index, (name, old, new) in enumerate(pairs if after.structure == sample.structure else ()):
        if not isinstance(old, torch.Tensor) and (index, 0) not in suite.shapes.axes and old != new:
            return name
    return ""
