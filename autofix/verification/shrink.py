"""Makes a failing input as small as it will go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies

from autofix import progress
from autofix.inputs import generate
from autofix.inputs.choices import Choices
from autofix.inputs.sample import Sample, describe
from autofix.job import Job
from autofix.reporting.model import Fix, Mismatch
from autofix.running.suite import Suite
from autofix.verification.verifier import Failure

TRIALS = 400


def shrink(failure: Failure, suite: Suite, job: Job) -> Failure:
    def again(sample: Sample | None) -> Failure | None:
        # A new trait could turn it into a refusal that is allowed.
        if sample is None or not sample.traits <= failure.sample.traits or not suite.shapes.admits(sample):
            return None
        found = failure.retry(sample)
        return found if found and (found.error is None) == (failure.error is None) else None

    if failure.function:
        return failure
    progress.stage("shrinking the input that differs")
    best, most = failure, suite.reference.budget.scaled(TRIALS, 8)
    if not best.sample.choices:
        if isinstance(job.inputs, strategies.SearchStrategy):
            best = _shrunk_by_hypothesis(job, suite, again) or best
        # An input from the user has no choices to lower; start from a drawn one that fails too, if there is one.
        drawn = sorted((case.sample for case in suite.cases if case.sample.choices), key=Sample.elements)
        best = next(filter(None, map(again, drawn[: most // 2])), best)

    trials, improved = 0, bool(best.sample.choices)
    while improved and trials < most:
        improved = False
        for name in list(best.sample.choices):
            for value in _lower(best.sample.choices.get(name, 0)):
                sample = suite.space.draw(Choices({**best.sample.choices, name: value}))
                if sample is None or sample.choices == best.sample.choices or trials >= most:
                    continue
                trials += 1
                if sample.elements() <= best.sample.elements() and (found := again(sample)):
                    best, improved = found, True
                    break
    best = best if best.sample.elements() <= failure.sample.elements() else failure
    return without_example_data(best, again)


def without_example_data(failure: Failure, again: Callable[[Sample], Failure | None]) -> Failure:
    """Replace the values that came from the user's examples with made-up ones, wherever the input still fails."""
    generator = torch.Generator().manual_seed(0)
    for index in sorted(failure.sample.borrowed):
        sample, given = failure.sample, failure.sample.leaves[index]
        trials = (
            replace(
                sample.with_leaves([*sample.leaves[:index], values, *sample.leaves[index + 1 :]]),
                borrowed=sample.borrowed - {index},
            )
            for values in _made_up(given, generator)
        )
        failure = next(filter(None, map(again, trials)), failure)
    return failure


def _made_up(like: Any, generator: torch.Generator) -> Iterator[Any]:
    if not isinstance(like, torch.Tensor):
        yield like  # a constant of the program
        return
    if like.is_floating_point() or like.is_complex():
        for scale in (1, 10, 0.1, 1000):
            noise = scale * torch.randn(like.shape, generator=generator)
            yield from (each.to(like) for each in (noise, noise.abs(), -noise.abs()))
    yield torch.ones_like(like)
    yield from (torch.randint(high, like.shape, generator=generator).to(like) for high in (2, 8, 64))


def _lower(value: int) -> Iterator[int]:
    steps = {value - (value >> shift) for shift in range(value.bit_length() + 1)}
    yield from sorted(n for n in {0, 1, 2, 3, *steps} if n < value)


def _shrunk_by_hypothesis(job: Job, suite: Suite, again: Any) -> Failure | None:
    def failure_of(value: Any) -> Failure | None:
        return again(generate.as_sample(value, suite.reference.example))

    value = generate.smallest_from(
        job.inputs, lambda value: failure_of(value) is not None, job.examples or suite.reference.budget.inputs, job.seed
    )
    return None if value is None else failure_of(value)


def as_mismatch(failure: Failure, suite: Suite, fix: Fix | None = None) -> Mismatch:
    found, sample = failure.difference, failure.sample
    inputs = describe(sample, [*failure.names] or suite.shapes.names)
    return Mismatch(
        failure.stage,
        inputs,
        found.output,
        found.text,
        found.error,
        found.tolerance,
        fix,
        sample.args,
        sample.kwargs,
        bool(sample.borrowed),
    )
