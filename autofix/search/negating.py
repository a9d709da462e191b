"""Checks what hides behind a value that no input changes, by changing it in both the model and its repair.

A comparison of tensors is negated. A call that gives only zeros, as a `relu` may, is raised above zero.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from autofix import progress
from autofix.analysis.names import same
from autofix.diagnose.export import trace_alone
from autofix.inputs.sample import describe
from autofix.job import Job
from autofix.observe.attributes import FromValues
from autofix.observe.probes import executed_functions, observable, probed, probed_module
from autofix.rebuild.builder import Builder
from autofix.rewrite.edit import Edit
from autofix.running.emulation import as_if_exporting
from autofix.running.suite import Suite
from autofix.search.attempt import Attempt, Finding
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.verification.verifier import Verifier

INPUTS = 16
_ORDERS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
RAISED_BY = 0.25
Places = dict[ast.expr, FunctionId]


def negate_one_sided(job: Job, suite: Suite, attempt: Attempt, finding: Finding) -> None:
    """Add a doubt to `finding` if the results then differ."""
    if finding.doubts or job.sizes != "exact" or suite.reference.budget.is_tight:
        return

    def changeable(nodes: Iterable[ast.expr]) -> Places:
        kept = {each: found[each] for each in nodes if _is_kept(suite, attempt.patches, each, found[each])}
        # One that guards a `raise` would turn every input away.
        return {x: key for x, key in kept.items() if suite.reference.runs_like_it(_negated_original(suite, {x: key}))}

    found = _candidates(suite)
    outcomes = _only_outcomes(suite, found)
    raised = changeable(_first_zeros(suite, {x: found[x] for x in outcomes if isinstance(x, ast.Call)}))
    tests: Places = {each: found[each] for each in outcomes if isinstance(each, ast.Compare)}
    # Raising a value may already change a comparison that reads it.
    after = _only_outcomes(suite, tests, raised) if raised else outcomes
    places = raised | changeable(each for each in tests if after.get(each) == outcomes[each])
    if not places or (reference := suite.reference.variant(_negated_original(suite, places))) is None:
        return
    progress.stage("changing a value that no input changes")
    module = Builder(suite.reference.copy, suite.calls, _negated(attempt.patches, places)).build()
    if (program := trace_alone(module, reference.example.to(job.home), attempt.spec, job, suite)) is None:
        return
    # A comparison that always holds may be a law, and its negation then leaves a selection that cannot be empty.
    is_assumed = any(step.edit.assumptions for step in attempt.steps) or bool(finding.excused.samples)
    may_refuse = is_assumed or any(outcomes[test] for test in places)
    verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
    runner = reference.runner(program.module())
    for sample in itertools.islice((case.sample for case in suite.cheap if not case.sample.traits), INPUTS):
        failure = verifier.check("exported program", runner, sample, want := reference.outcome(sample))
        if failure is None or (failure.error and may_refuse):
            continue
        # The model's own path for export may count on what the comparison means.
        with as_if_exporting():
            is_its_own = verifier.check("eager", reference.run, sample, want)
        if not is_its_own:
            code, seen = ", ".join(f"`{ast.unparse(each)}`" for each in places), failure.difference
            shown = f"{seen.output} {seen.text} on {describe(sample, suite.shapes.names)}"
            finding.doubts.append(f"no input changes the outcome of {code}; with another one, {shown}")
            return


def _candidates(suite: Suite) -> Places:
    """Return the comparisons that may look at the example's values, and the calls that make only zeros of them."""
    functions = executed_functions(suite, PatchSet()).items()
    places = {x: key for key, function in functions for x in observable(function) if _is_candidate(x)}
    flow, is_wanted = FromValues(), dict[ast.expr, bool]()

    def see(node: ast.expr, value: Any) -> Any:
        if isinstance(node, ast.Compare):
            is_wanted[node] = is_wanted.get(node, False) or flow.reach(value)
        else:
            is_wanted[node] = is_wanted.get(node, True) and _outcomes_in(node, value) == {False} and flow.reach(value)
        return value

    if places:
        module = probed_module(suite, PatchSet(), _by_function(places), see)
        with contextlib.suppress(Exception):  # a tensor under `vmap` has no memory to follow
            flow.run(module, suite.reference.example, suite.reference.device)
    return {node: key for node, key in places.items() if is_wanted.get(node, isinstance(node, ast.Compare))}


def _is_candidate(node: ast.expr) -> bool:
    is_test = isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], _ORDERS)
    return is_test or isinstance(node, ast.Call)


def _outcomes_in(node: ast.expr, value: Any) -> set[bool]:
    """Return whether entries are true, false or both. Both also stands for what cannot be changed."""
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    if not is_plain or not (isinstance(node, ast.Compare) or value.is_floating_point()):
        return {True, False}
    if not value.numel():
        return set()
    if isinstance(node, ast.Compare):
        return {bool(value.any()), bool(value.all())}
    # A NaN gets through most activations, and then hides as much as a zero does.
    return {bool(value.nan_to_num(0, 0, 0).any()), False}


def _only_outcomes(suite: Suite, places: Places, raised: Places | None = None) -> dict[ast.expr, bool]:
    """Return the outcome of each place that had one in every entry on every input."""
    outcomes: dict[ast.expr, set[bool]] = defaultdict(set)

    def see(node: ast.expr, value: Any) -> Any:
        if node in places and len(outcomes[node]) < 2:
            outcomes[node] |= _outcomes_in(node, value)
        return value if node in places else _negation(node, value)

    if places:
        runner = suite.reference.runner(probed_module(suite, PatchSet(), _by_function(places | (raised or {})), see))
        for index, case in enumerate(suite.cheap):
            if index < INPUTS // 4 or any(len(each) == 1 for each in outcomes.values()):
                runner(case.sample)
    return {node: min(seen) for node, seen in outcomes.items() if len(seen) == 1}


def _first_zeros(suite: Suite, calls: Places) -> list[ast.expr]:
    """Return those of the calls that still give zeros once the earlier ones are raised."""
    first = dict[ast.expr, None]()

    def see(call: ast.expr, value: Any) -> Any:
        if _outcomes_in(call, value) == {False}:
            first[call] = None
        return _negation(call, value) if call in first else value

    if calls:
        suite.reference.runs_like_it(probed_module(suite, PatchSet(), _by_function(calls), see))
    return list(first)


def _is_kept(suite: Suite, patches: PatchSet, test: ast.expr, key: FunctionId) -> bool:
    """Tell whether export runs this very code, and no fix has copied it under other names."""
    twins = _alike(test, patches.function(key))
    if len(twins) != 1 or len(_alike(test, PatchSet().function(key))) != 1:
        return False
    for patch in patches.files.values():
        if _count_like(test, patch.patched.tree) != _count_like(test, patch.original.tree):
            return False
    visits: list[Any] = []
    runner = probed(suite, patches, {key: twins}, lambda node, _: visits.append(node))
    return any(runner(case.sample, as_if_exporting()) and visits for case in suite.observed[:INPUTS])


def _alike(test: ast.expr, function: ast.FunctionDef) -> list[ast.expr]:
    return [node for node in ast.walk(function) if isinstance(node, type(test)) and same(node, test)]


def _count_like(test: ast.expr, tree: ast.AST) -> int:
    def form(node: ast.AST) -> str:
        return re.sub(r"id='\w+'", "", ast.dump(node))

    return [form(node) for node in ast.walk(tree) if isinstance(node, type(test))].count(form(test))


def _by_function(places: Places) -> dict[FunctionId, list[ast.expr]]:
    return {key: [test for test in places if places[test] == key] for key in places.values()}


def _negated_original(suite: Suite, places: Places) -> torch.nn.Module:
    return probed_module(suite, PatchSet(), _by_function(places), _negation)


def _negation(node: ast.expr, value: Any) -> Any:
    return ~value if isinstance(node, ast.Compare) else value + RAISED_BY


def _negated(patches: PatchSet, places: Places) -> PatchSet:
    # From the outside in, since negating changes the text of any comparison around it.
    for test, key in sorted(places.items(), key=lambda place: -len(ast.unparse(place[0]))):
        (twin,) = _alike(test, patches.function(key))
        before, after = ("(~(", "))") if isinstance(test, ast.Compare) else ("(", f" + {RAISED_BY})")
        edit = Edit(patches.source(key.path), "").insert_at(twin, before).insert_behind(twin, after)
        patches = edit.applied_to(patches)
    return patches
