"""Makes a failing input as small as it will go."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hypothesis import strategies

from autofix.inputs import generate
from autofix.inputs.choices import Choices
from autofix.inputs.sample import Sample, describe
from autofix.job import Job
from autofix.reporting.model import Fix, Mismatch
from autofix.verification.suite import Suite
from autofix.verification.verifier import Failure

TRIALS = 400


def shrink(failure: Failure, suite: Suite, job: Job) -> Failure:
    def again(sample: Sample | None) -> Failure | None:
        # A new trait could turn it into a refusal that is allowed.
        if sample is None or not sample.traits <= failure.sample.traits or not suite.shapes.admits(sample):
            return None
        found = failure.retry(sample)
        return found if found and (found.error is None) == (failure.error is None) else None

    best = failure
    if not best.sample.choices:
        if isinstance(job.inputs, strategies.SearchStrategy):
            best = _shrunk_by_hypothesis(job, suite, again) or best
        # An input from the user has no choices to lower; start from a drawn one that fails too, if there is one.
        drawn = sorted((case.sample for case in suite.cases if case.sample.choices), key=Sample.elements)
        best = next(filter(None, map(again, drawn[: TRIALS // 2])), best)

    trials, improved = 0, bool(best.sample.choices)
    while improved and trials < TRIALS:
        improved = False
        for name in list(best.sample.choices):
            for value in _lower(best.sample.choices.get(name, 0)):
                sample = suite.space.draw(Choices({**best.sample.choices, name: value}))
                if sample is None or sample.choices == best.sample.choices or trials >= TRIALS:
                    continue
                trials += 1
                if sample.elements() <= best.sample.elements() and (found := again(sample)):
                    best, improved = found, True
                    break
    return best if best.sample.elements() <= failure.sample.elements() else failure


def _lower(value: int) -> Iterator[int]:
    steps = {value - (value >> shift) for shift in range(value.bit_length() + 1)}
    yield from sorted(n for n in {0, 1, 2, 3, *steps} if n < value)


def _shrunk_by_hypothesis(job: Job, suite: Suite, again: Any) -> Failure | None:
    def failure_of(value: Any) -> Failure | None:
        return again(generate.as_sample(value, suite.reference.example))

    value = generate.smallest_from(job.inputs, lambda value: failure_of(value) is not None, job.examples, job.seed)
    return None if value is None else failure_of(value)


def as_mismatch(failure: Failure, suite: Suite, fix: Fix | None = None) -> Mismatch:
    found, sample = failure.difference, failure.sample
    inputs = describe(sample, suite.shapes.names)
    return Mismatch(
        failure.stage, inputs, found.output, found.text, found.error, found.tolerance, fix, sample.args, sample.kwargs
    )
