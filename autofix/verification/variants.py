"""Compares a model with its program after both have been changed in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from autofix.inputs.sample import Sample, describe
from autofix.job import Job
from autofix.running.suite import Case, Suite
from autofix.verification.verifier import Verifier


def one_per_outcome(cases: Sequence[Case]) -> list[Case]:
    """Return the first case for each outcome of each rewritten test."""
    return [*{(key, outcome): case for case in cases[::-1] for key in case.took for outcome in case.took[key]}.values()]


def plain_samples(suite: Suite, cases: Sequence[Case], most: int) -> list[Sample]:
    cheap = {*suite.cheap}
    plain = (case.sample for case in cases if case in cheap and not case.sample.traits)
    return list(itertools.islice(plain, suite.reference.budget.scaled(most, 0)))


def first_difference(
    job: Job, suite: Suite, model: nn.Module, program: Callable[..., Any], samples: Sequence[Sample]
) -> str:
    """Describe a wrong result, or return nothing. The program may raise, since the change may break what it checks."""
    if (reference := suite.reference.variant(model)) is None:
        return ""
    verifier, runner = Verifier(reference, suite.shapes.names, job.rtol, job.atol), reference.runner(program)
    for sample in samples:
        if (failure := verifier.check("exported program", runner, sample)) and failure.error is None:
            return f"{failure.difference.output} {failure.difference.text} on {describe(sample, suite.shapes.names)}"
    return ""
