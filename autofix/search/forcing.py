"""Checks a side of a branch that no input reaches, by forcing its test in the original and in the repair."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from typing import Any

from torch import nn

from autofix import progress
from autofix.analysis.names import read, same
from autofix.diagnose.export import Program, export
from autofix.diagnose.extremes import extremes_of_floats
from autofix.diagnose.unseen import found_in_runs
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.coverage import Watched
from autofix.observe.probes import probed_module, record_calls
from autofix.rebuild.builder import Builder
from autofix.rewrite.edit import Edit
from autofix.running.reference import Reference
from autofix.running.suite import Case, Suite
from autofix.search.attempt import Attempt, Finding
from autofix.source.patchset import PatchSet
from autofix.verification.clocks import frozen_clock
from autofix.verification.draws import frozen_draw
from autofix.verification.forced_graph import with_outcomes
from autofix.verification.sequences import Sequences
from autofix.verification.verifier import Excused, Verifier

Forced = dict[Watched, bool]


def force_unreached(job: Job, suite: Suite, attempt: Attempt, finding: Finding) -> None:
    """Count the forced runs in `finding`."""
    counted = dict(zip(attempt.watched, finding.counts))
    ways_in: list[Forced] = []
    for watched, counts in counted.items():
        is_reached = bool(counts.keys() - {"skipped"})
        for outcome in [each for each in watched.needed if not counts[each]]:
            own = {} if outcome == "repeated" else {watched: outcome == "true"}
            # A test that no input reaches may lie on a side that only forcing reaches.
            tries = ([own] if own else []) if is_reached else [way | own for way in ways_in]
            for forced in tries:
                if agreed := _forced_runs(job, suite, attempt, finding.program, watched, forced):
                    counts[f"forced {outcome}"] = agreed
                    ways_in += [forced] * bool(own)
                    finding.doubts += _unseen_when_forced(job, suite, attempt.patches, finding, forced) if own else []
                    break


def _forced_runs(
    job: Job, suite: Suite, attempt: Attempt, held: Program | None, watched: Watched, forced: Forced
) -> int:
    """On how many inputs that reach `watched` the two agree; 0 if they differ on any, or cannot be forced."""
    progress.stage("forcing a branch that no input reaches")
    visits = Counter[ast.AST]()
    earlier = _forced_calls(watched.patches, {each: forced[each] for each in forced if each is not watched})
    in_repair = _forced_calls(attempt.patches, forced)
    if earlier is None or in_repair is None or any(each.function != watched.function for each in forced):
        return 0
    outcomes: dict[ast.AST, bool] = {call.args[0]: outcome for call, outcome in earlier.items()}
    outcomes |= {watched.node: forced[watched]} if watched in forced else {}

    def change(node: ast.AST, value: Any) -> Any:
        visits[node] += 1
        return outcomes.get(node, value)

    before = probed_module(suite, watched.patches, {watched.function: {watched.node, *outcomes}}, change)
    try:
        counting = suite.reference.runner(before)
        reference = Reference(_forced_original(suite, forced) or before, suite.reference.example, job.home)
    except InputError:
        return 0

    def reaches(sample: Sample) -> bool:
        visits.clear()
        return counting(sample).error is None and visits[watched.node] >= (1 if watched in forced else 2)

    plain = (case.sample for case in suite.observed if not case.sample.traits)
    samples = list(itertools.islice(filter(reaches, plain), suite.reference.budget.scaled(len(suite.observed), 2)))
    if not samples:
        return 0
    cases = [Case(sample, reference.outcome(sample)) for sample in samples]
    verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
    # A back end may read an operator otherwise than torch does, so it must run the forced branch itself.
    target = suite.target if job.sizes == "exact" else suite.target.before_padding()
    graph = held.lowered if held and target.name == "export" else None
    in_graph = graph and with_outcomes(graph, attempt.patches, watched.function, in_repair)
    if in_graph and not verifier.eager(in_graph, cases):
        return len(cases)
    # A nested operator, or a test that export saw as a plain value, is forced in the source and exported anew.
    patches = _forced_patches(attempt.patches, forced)
    build, example = Builder(suite.reference.copy, suite.calls, patches).build, reference.example.to(job.home)
    program = export(build, example, attempt.spec, job, target, patches, suite)
    return len(cases) if isinstance(program, Program) and not verifier.program(program, cases, Excused()) else 0


def _unseen_when_forced(job: Job, suite: Suite, patches: PatchSet, finding: Finding, forced: Forced) -> list[str]:
    """Return a doubt about the lines that only forcing reaches. A factor of 0 may have hidden a difference."""
    patches = _forced_patches(patches, forced)
    record_calls(suite, patches)
    sequences, excused = Sequences(job, suite), finding.excused.samples
    found = next(found_in_runs(suite, patches, excused, is_random=True, is_strict=job.strict), None)
    found = found or next(extremes_of_floats(suite, patches, surely=True), None)
    found = found or frozen_draw(job, suite, sequences, patches) or frozen_clock(job, suite, sequences, patches)
    return [str(found.public(patches))] if found else []


def _forced_patches(patches: PatchSet, forced: Forced) -> PatchSet:
    edit = Edit(patches.source(next(iter(forced)).function.path), "")
    for call, outcome in (_forced_calls(patches, forced) or {}).items():
        edit.replace(call.args[0], f"torch.full((), {outcome})")
    return edit.applied_to(patches)


def _forced_original(suite: Suite, forced: Forced) -> nn.Module | None:
    """An earlier fix may have rewritten the unreached side too. None if a test is not the user's own."""
    outcomes: dict[ast.expr, bool] = {}
    for watched, outcome in forced.items():
        written, rewritten = (
            [node for node in ast.walk(patches.function(watched.function)) if same(node, watched.node)]
            for patches in (PatchSet(), watched.patches)
        )
        if len(written) != len(rewritten):
            return None
        line = watched.patches.patch(watched.function.path).original_line(watched.node.lineno)
        distances = {node: abs(node.lineno - line) for node in written if isinstance(node, ast.expr)}
        outcomes[min(distances, key=distances.__getitem__)] = outcome
    tests = {watched.function: outcomes.keys() for watched in forced}
    return probed_module(suite, PatchSet(), tests, lambda node, value: outcomes[node])


def _forced_calls(patches: PatchSet, forced: Forced) -> dict[ast.Call, bool] | None:
    """The call of each test's branch operator, with its outcome. None if some test has none."""
    outcomes: dict[ast.Call, bool] = {}
    for watched, outcome in forced.items():
        nodes = ast.walk(patches.function(watched.function))
        calls = [node for node in nodes if isinstance(node, ast.Call) and len(node.args) > 2]
        if watched.side:
            # An early return may have copied the branch since.
            found = [call for call in calls if watched.side in read(call.args[1])]
        else:
            wanted = watched.predicate and ast.unparse(ast.parse(watched.predicate, mode="eval"))
            with_lambda = [call for call in calls if any(isinstance(n, ast.Lambda) for n in ast.walk(call.args[1]))]
            found = [call for call in with_lambda if ast.unparse(call.args[0]) == wanted]
        if not found or (len(found) > 1 and not watched.side):
            return None
        outcomes |= dict.fromkeys(found, outcome)
    return outcomes
