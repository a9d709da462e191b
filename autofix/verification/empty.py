"""Tries a size of 0 on each axis whose range allows it."""

from __future__ import annotations

from autofix.diagnose.divergence import Branches
from autofix.diagnose.export import Program
from autofix.inputs.generate import plainest_at
from autofix.inputs.sample import Sample
from autofix.observe.probes import executed_functions
from autofix.running.suite import Case, Suite
from autofix.source.patchset import PatchSet
from autofix.verification.verifier import Verifier


def add_empty_inputs(suite: Suite, program: Program, verifier: Verifier) -> None:
    """Add each empty input that the program miscomputes, and each that it refuses although it is provided for.

    A named `Dim` starts at 0 by default, so that alone does not ask for a program that takes empty inputs.
    """
    example, tried = suite.shapes.sizes_of(suite.reference.example), suite.ranges()
    for symbol in (each for each in suite.space.free_symbols() if each.may_be_empty and tried[each.name][0]):
        sample = plainest_at(suite.space, suite.space.following(example | {symbol.name: 0}))
        failure = sample and verifier.check("empty", suite.reference.runner(program.decomposed), sample, effects=False)
        if not sample or not failure:
            continue
        is_silent = failure.error is None and not verifier.is_undefined(Case(sample, None))
        if (is_silent or not symbol.declared or _takes_own_branch(suite, sample)) and (case := suite.add(sample)):
            suite.witnesses.append(case)
            suite.trace([sample])


def _takes_own_branch(suite: Suite, sample: Sample) -> bool:
    branches = Branches(suite, PatchSet(), executed_functions(suite, PatchSet()))
    usual = branches.outcomes(case.sample for case in [*suite.observed, *suite.smallest(2)])
    return any(seen - usual.get(test, seen) for test, seen in branches.outcomes([sample]).items())
