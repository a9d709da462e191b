"""The fuzzer alone, for a model that was rewritten by hand or a file that was made by any means."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from autofix.call_stack import with_room
from autofix.diagnose.divergence import tests_in
from autofix.diagnose.export import Program, export
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.diagnose.untried import validating_tests
from autofix.errors import InputError
from autofix.inputs.sample import Trait
from autofix.job import Job, check_module
from autofix.observe.coverage import Watched, exercise
from autofix.observe.facts import Facts, record
from autofix.observe.probes import executed_functions
from autofix.outputs import with_selection
from autofix.rebuild.modules import copy_module
from autofix.reporting.model import Report
from autofix.running.suite import Suite
from autofix.search.session import prepare, running
from autofix.search.verdict import (
    base_report,
    decide,
    describe_coverage,
    describe_evidence,
    describe_noise,
    describe_state,
    errors_by_size,
)
from autofix.source.patchset import PatchSet
from autofix.targets.artifacts import load_artifact
from autofix.verification.clocks import frozen_clock
from autofix.verification.devices import Elsewhere, compare_elsewhere
from autofix.verification.draws import frozen_draw
from autofix.verification.feedback import check_feedback
from autofix.verification.sequences import Sequences
from autofix.verification.shrink import as_mismatch, shrink
from autofix.verification.state import check_state, find_state, write_of
from autofix.verification.submodules import first_to_differ
from autofix.verification.sweep import other_sizes
from autofix.verification.verifier import Excused, Failure, Verifier


@with_room
def run_verify(job: Job, other: nn.Module) -> Report:
    check_module(other)
    other = with_selection(other, job.outputs)
    with running(job):
        suite = _prepared(job, copy_module(other))
        spec = suite.spec
        watched = _value_branches(suite)
        counts = exercise(suite, watched)
        _drop_invalid(suite)
        verifier, excused = Verifier(suite.reference, suite.shapes.names, job.rtol, job.atol), Excused()
        module = copy_module(other)
        failure = (
            verifier.eager(module, suite.cases)
            or verifier.rejections("eager", module, suite.rejected)
            or verifier.gradients(module, suite.observed)
        )
        report, compared, target = base_report(job, suite, spec), "eager results and gradients", suite.target
        program: Program | Obstacle | None = None
        if failure is None:
            example = suite.reference.example.to(job.home)
            program = export(lambda: copy_module(other), example, spec, job, target, PatchSet(), suite)
        if isinstance(program, Program):
            failure = verifier.program(program, suite.cases, excused)
            compared, report.exported_program = f"{target.describe()}; {compared}", program.exported
        elif program is not None:
            compared += " only, because the rewrite does not export"
            report.blockers.append(program.public(PatchSet()))

        if failure is None:
            exported = isinstance(program, Program)
            elsewhere = compare_elsewhere(job, suite, lambda: copy_module(other), spec, PatchSet(), exported)
            if isinstance(elsewhere.problem, Obstacle):
                return replace(report, reason="a blocker remains", blockers=[elsewhere.problem.public(PatchSet())])
            failure = elsewhere.problem
        if isinstance(failure, Failure):
            smallest = shrink(failure, suite, job)
            submodule = first_to_differ(job, suite.reference, copy_module(other), smallest.sample)
            mismatch = replace(as_mismatch(smallest, suite), submodule=submodule)
            return replace(report, reason="the rewrite differs from the original", mismatch=mismatch)
        exported_as = program if isinstance(program, Program) else None
        state = check_state(job, suite, PatchSet(), lambda: copy_module(other), exported_as)
        if state.problem:
            return replace(report, reason="a blocker remains", blockers=[state.problem.public(PatchSet())])
        describe_evidence(report, job, suite, compared, verifier.comparison.largest_error, elsewhere, excused)
        gaps = describe_coverage(report, suite, watched, counts, exported_as)
        decide(report, True, gaps, describe_noise(report, suite, verifier.unjudged))
        describe_state(report, job, state)
        report.errors_by_size = errors_by_size(suite, verifier.errors)
        return report


@with_room
def run_verify_file(job: Job, source: Path | ExportedProgram, input_names: Sequence[str] = ()) -> Report:
    """Fuzz a program or a file, of which only the results can be seen."""
    with running(job):
        suite = _prepared(job)
        example, like = suite.reference.example, suite.expected(suite.cases[0]).result
        artifact = load_artifact(source, example, suite.shapes.names, input_names, like)
        suite.target, watched = artifact.target, _value_branches(suite)
        counts = exercise(suite, watched)
        _drop_invalid(suite)
        verifier, excused = Verifier(suite.reference, suite.shapes.names, job.rtol, job.atol), Excused()
        report, runner = base_report(job, suite, suite.spec), suite.reference.runner(artifact.run)
        failure, unjudged = verifier.artifact(artifact.title, runner, suite.cases, excused)
        if failure is None:
            sizes = (verifier.check(artifact.title, runner, *pair, effects=False) for pair in other_sizes(job, suite))
            failure = next(filter(None, sizes), None)
        if failure:
            mismatch = as_mismatch(shrink(failure, suite, job), suite)
            return replace(report, reason=f"{artifact.title} differs from the original", mismatch=mismatch)
        state = find_state(job, suite, PatchSet(), sequences := Sequences(job, suite))
        notes, problem = check_feedback(job, suite, artifact.run)
        if state.names and job.state != "reset" and not state.problem:
            found = sequences.difference({f"in {artifact.title}": artifact.run}, True)
            message = f"{found}; the model keeps state in {state.listed}"
            problem = Obstacle(Kind.STATE, message, write_of(state.names[0], suite, PatchSet())) if found else problem
        problem = state.problem or problem or frozen_draw(job, suite, sequences, PatchSet())
        if problem := problem or frozen_clock(job, suite, sequences, PatchSet()):
            return replace(report, reason="a blocker remains", blockers=[problem.public(PatchSet())])
        describe_evidence(report, job, suite, artifact.title, verifier.comparison.largest_error, Elsewhere(), excused)
        report.notes += notes
        report.assumptions += [f"inputs are finite: on {unjudged} with NaN or infinity the results differ"] * bool(
            unjudged
        )
        decide(
            report,
            True,
            describe_coverage(report, suite, watched, counts, None),
            describe_noise(report, suite, verifier.unjudged),
        )
        describe_state(report, job, state)
        report.errors_by_size = errors_by_size(suite, verifier.errors)
        return report


def _prepared(job: Job, other: nn.Module | None = None) -> Suite:
    if job.sizes != "exact":
        raise InputError("verify compares exact results; wrap a padded rewrite in a module that calls autofix.trim")
    if job.state == "explicit":
        raise InputError("verify calls both models alike; wrap a rewrite that takes `state` in a module that keeps it")
    suite = prepare(job, other)
    suite.fill()
    return suite


def _drop_invalid(suite: Suite) -> None:
    """A person's rewrite owes nothing on a negative length; autofix holds only its own to that."""
    suite.cases = [case for case in suite.cases if Trait.INVALID not in case.sample.traits]


def _value_branches(suite: Suite) -> list[Watched]:
    """The original's tests on tensor values, which any exportable rewrite must have changed."""
    patches = PatchSet()
    functions = executed_functions(suite, patches)
    tests = {key: found for key, function in functions.items() if (found := tests_in(function))}
    seen = record(suite, patches, tests)
    watched = []
    for key, found in tests.items():
        guards = validating_tests(functions[key])
        reached = [test for test in found if test in seen and test not in guards]
        reads_values = any(
            word in ast.unparse(functions[key]) for word in (".item()", ".tolist()", "float(", "int(", "bool(")
        )
        facts = Facts(suite, patches, key) if reached and reads_values else None
        for test in reached:
            on_tensor = any(value.is_tensor for run in seen[test] for value in run)
            if on_tensor or (facts and facts.follows_data(test)):
                watched.append(Watched(patches, key, test, test))
    return watched
