"""Feeds each result's objects back as the next call's inputs, as a decoding loop does with its cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.generate import plainest_at, samples_at
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.objects.registry import is_object, paired
from autofix.running.compare import Comparison, no_noise
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.torch_private import summary, tree_map
from autofix.verification.sequences import DRIFT

STEPS = 6


def check_feedback(job: Job, suite: Suite, run: Callable[..., Any]) -> tuple[list[str], Obstacle | None]:
    """Return notes on the objects that come back, and why the program would not equal the original in a loop."""
    example, first = suite.reference.example, suite.expected(suite.cases[0])
    names = [type(given).__name__ for given, _ in paired((example.args, example.kwargs), first.result)]
    if not names:
        return [], None
    notes = [f"the original changes its input {names[0]} in place; the program only returns it"] * first.consumes
    space, sizes = suite.space, suite.shapes.sizes_of(example)
    grown = [name for name, size in _sizes_after(suite, example, first.result).items() if size != sizes[name]]
    emptiest = plainest_at(space, space.following(sizes | {name: suite.shapes.symbols[name].least for name in grown}))
    runner, most = suite.reference.runner(run), 0
    for start in filter(None, (example, emptiest)):
        steps, problem = _loop(job, suite, runner, start)
        if problem:
            return notes, Obstacle(Kind.MISMATCH, f"with the returned {names[0]} as the next input, {problem}")
        most = max(most, steps)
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
        if frozen := _frozen_number(suite, theirs, _fed(theirs, want.result)):
            return step, f"`{frozen}` changes, but is a constant of the program; give an example where it is 2 or more"
        # The other inputs, such as a mask, must grow with it.
        sizes = _sizes_after(suite, theirs, want.result)
        drawn = itertools.islice(samples_at(suite.space, sizes, step), 8 if sizes else 0)
        other = next((each for each in drawn if each and not each.traits), theirs)
        ours, theirs = _fed(other, got.result), _fed(other, want.result)
        if not suite.shapes.admits(theirs):
            break
    return step + 1, ""


def _fed(sample: Sample, result: Any) -> Sample:
    inputs = sample.args, sample.kwargs
    returned = {id(given): new for given, new in paired(inputs, result)}
    args, kwargs = tree_map(lambda each: returned.get(id(each), each), inputs, is_leaf=is_object)
    return Sample(args, kwargs, on_host=sample.on_host)


def _sizes_after(suite: Suite, sample: Sample, result: Any) -> dict[str, int]:
    """Return the sizes of the next call: those of the returned objects, and the linked ones in line with them."""
    fed, sizes = _fed(sample, result), suite.shapes.sizes_of(sample)
    if fed.structure != sample.structure:
        return sizes
    changed = {
        form.symbol: (fed.size(*at) - form.offset) // form.scale
        for at, form in suite.shapes.axes.items()
        if fed.size(*at) != sample.size(*at)
    }
    # A mask may be the free size, and the cache the one that is linked to it.
    links = [(link.form, changed[name]) for name, link in suite.space.links.items() if name in changed]
    roots = {form.symbol: (size - form.offset) // form.scale for form, size in links}
    return suite.space.following(sizes | roots | changed, keep=changed)


def _frozen_number(suite: Suite, sample: Sample, fed: Sample) -> str:
    """Return a number that the call changes and the program has no input for. ONNX would silently keep the old one."""
    pairs = zip(suite.shapes.names, sample.leaves, fed.leaves)
    for index, (name, old, new) in enumerate(pairs if fed.structure == sample.structure else ()):
        if not isinstance(old, torch.Tensor) and (index, 0) not in suite.shapes.axes and old != new:
            return name
    return ""
