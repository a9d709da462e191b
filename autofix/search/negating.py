"""Checks what a comparison of tensors hides if no input changes its outcome, by negating it in model and repair."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections import defaultdict
from typing import Any

import torch

from autofix import progress
from autofix.analysis.names import same
from autofix.diagnose.export import Program, export
from autofix.inputs.sample import describe
from autofix.job import Job
from autofix.observe.attributes import FromValues
from autofix.observe.probes import executed_functions, probed, probed_module
from autofix.rebuild.builder import Builder
from autofix.rewrite.edit import Edit
from autofix.running.emulation import as_if_exporting
from autofix.running.suite import Suite
from autofix.search.attempt import Attempt, Finding
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.targets.base import Target
from autofix.verification.verifier import Verifier

INPUTS = 16
_ORDERS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
Places = dict[ast.Compare, FunctionId]


def negate_one_sided(job: Job, suite: Suite, attempt: Attempt, finding: Finding) -> None:
    """Add a doubt to `finding` if the results then differ."""
    if finding.doubts or job.sizes != "exact" or suite.reference.budget.is_tight:
        return
    places = _comparisons(suite)
    outcomes = _only_outcomes(suite, places)
    places = {test: places[test] for test in outcomes if _is_kept(suite, attempt.patches, test, places[test])}
    # One that guards a `raise` would turn every input away.
    places = {x: key for x, key in places.items() if suite.reference.runs_like_it(_negated_original(suite, {x: key}))}
    if not places or (reference := suite.reference.variant(_negated_original(suite, places))) is None:
        return
    progress.stage("negating a comparison that no input changes")
    patches = _negated(attempt.patches, places)
    build, example = Builder(suite.reference.copy, suite.calls, patches).build, reference.example.to(job.home)
    if not isinstance(program := export(build, example, attempt.spec, job, Target(), patches, suite), Program):
        return
    # A comparison that always holds may be a law, and its negation then leaves a selection that cannot be empty.
    is_assumed = any(step.edit.assumptions for step in attempt.steps) or bool(finding.excused.samples)
    may_refuse = is_assumed or any(outcomes[test] for test in places)
    verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
    runner = reference.runner(program.undecomposed)
    for sample in itertools.islice((case.sample for case in suite.cheap if not case.sample.traits), INPUTS):
        failure = verifier.check("exported program", runner, sample, want := reference.outcome(sample))
        if failure is None or (failure.error and may_refuse):
            continue
        # The model's own path for export may count on what the comparison means.
        with as_if_exporting():
            is_its_own = verifier.check("eager", reference.run, sample, want)
        if not is_its_own:
            tests, found = ", ".join(f"`{ast.unparse(test)}`" for test in places), failure.difference
            shown = f"{found.output} {found.text} on {describe(sample, suite.shapes.names)}"
            finding.doubts.append(f"no input changes the outcome of {tests}; with the opposite one, {shown}")
            return


def _comparisons(suite: Suite) -> Places:
    """Return the model's comparisons, apart from those that the example shows not to look at its values."""
    functions = executed_functions(suite, PatchSet()).items()
    tests = ((x, key) for key, function in functions for x in ast.walk(function) if isinstance(x, ast.Compare))
    places = {test: key for test, key in tests if len(test.ops) == 1 and isinstance(test.ops[0], _ORDERS)}
    flow, of_values = FromValues(), dict[ast.Compare, bool]()

    def see(test: ast.Compare, value: Any) -> Any:
        of_values[test] = of_values.get(test, False) or flow.reach(value)
        return value

    if places:
        module = probed_module(suite, PatchSet(), _by_function(places), see)
        with contextlib.suppress(Exception):  # a tensor under `vmap` has no memory to follow
            flow.run(module, suite.reference.example, suite.reference.device)
    return {test: key for test, key in places.items() if of_values.get(test, True)}


def _only_outcomes(suite: Suite, places: Places) -> dict[ast.Compare, bool]:
    """Return the outcome of each comparison that gave tensors, if it had that one in every entry on every input."""
    outcomes: dict[ast.Compare, set[bool]] = defaultdict(set)

    def see(test: ast.Compare, value: Any) -> None:
        if not torch.is_tensor(value):
            outcomes[test] |= {True, False}
        elif value.numel() and len(outcomes[test]) < 2:
            outcomes[test] |= {bool(value.any()), bool(value.all())}

    if places:
        runner = probed(suite, PatchSet(), _by_function(places), see)
        for index, case in enumerate(suite.cheap):
            if index < INPUTS // 4 or any(len(each) == 1 for each in outcomes.values()):
                runner(case.sample)
    return {test: min(seen) for test, seen in outcomes.items() if len(seen) == 1}


def _is_kept(suite: Suite, patches: PatchSet, test: ast.Compare, key: FunctionId) -> bool:
    """Tell whether export runs this very comparison, and no fix has copied it under other names."""
    twins = _alike(test, patches.function(key))
    if len(twins) != 1 or len(_alike(test, PatchSet().function(key))) != 1:
        return False
    for patch in patches.files.values():
        if _count_like(test, patch.patched.tree) != _count_like(test, patch.original.tree):
            return False
    visits: list[Any] = []
    runner = probed(suite, patches, {key: twins}, lambda node, _: visits.append(node))
    return any(runner(case.sample, as_if_exporting()) and visits for case in suite.observed[:INPUTS])


def _alike(test: ast.Compare, function: ast.FunctionDef) -> list[ast.Compare]:
    return [node for node in ast.walk(function) if isinstance(node, ast.Compare) and same(node, test)]


def _count_like(test: ast.Compare, tree: ast.AST) -> int:
    def form(node: ast.AST) -> str:
        return re.sub(r"id='\w+'", "", ast.dump(node))

    return [form(node) for node in ast.walk(tree) if isinstance(node, ast.Compare)].count(form(test))


def _by_function(places: Places) -> dict[FunctionId, list[ast.Compare]]:
    return {key: [test for test in places if places[test] == key] for key in places.values()}


def _negated_original(suite: Suite, places: Places) -> torch.nn.Module:
    return probed_module(suite, PatchSet(), _by_function(places), lambda _, value: ~value)


def _negated(patches: PatchSet, places: Places) -> PatchSet:
    # From the outside in, since negating changes the text of any comparison around it.
    for test, key in sorted(places.items(), key=lambda place: -len(ast.unparse(place[0]))):
        (twin,) = _alike(test, patches.function(key))
        patches = (
            Edit(patches.source(key.path), "").insert_at(twin, "(~(").insert_behind(twin, "))").applied_to(patches)
        )
    return patches
