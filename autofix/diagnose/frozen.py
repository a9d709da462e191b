"""Finds control flow that export drops without a guard: tests such as `n > 1`, and lookups by text."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

from autofix.analysis.names import bound
from autofix.diagnose.divergence import Branches, executed_functions
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.facts import record
from autofix.observe.operations import Arithmetic
from autofix.observe.probes import forced
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


def frozen_tests(suite: Suite, patches: PatchSet, refused: Container[Sample]) -> Iterator[Obstacle]:
    """Yield each test that a size of 1 settles the other way, unless both branches do the same arithmetic.

    That the results agreed on the inputs drawn is not enough, since the branches may differ on other values.
    """
    by_ones: dict[frozenset[str], list[Sample]] = defaultdict(list)
    for case in sorted(suite.cases, key=lambda case: (bool(case.sample.traits), case.sample.elements())):
        if case.sample not in refused:
            by_ones[frozenset(k for k, n in suite.shapes.sizes_of(case.sample).items() if n == 1)].append(case.sample)
    usual = [suite.reference.example, *by_ones.pop(frozenset(), [])[: suite.reference.budget.scaled(16, 0)]]
    if not (branches := Branches(suite, patches, executed_functions(suite, patches) if by_ones else {})):
        return
    kept = {test: True in seen for test, seen in branches.outcomes(usual, as_if_exporting).items() if len(seen) == 1}
    for ones in sorted(by_ones, key=len)[: suite.reference.budget.scaled(8, 2)]:
        sample = by_ones[ones][0]
        for test, seen in branches.outcomes([sample], as_if_exporting).items():
            if test in kept and seen != {kept[test]}:
                frozen = forced(suite, patches, branches.outer(test), test, kept.pop(test))
                if _arithmetic(branches.runner, sample) != _arithmetic(frozen, sample):
                    message = "export takes a dynamic size to exceed 1, and silently keeps only one branch of this test"
                    yield Obstacle(Kind.MISMATCH, message, (branches.frame(test),))


def _arithmetic(runner: Runner, sample: Sample) -> Any:
    with as_if_exporting():
        runner(sample, counted := Arithmetic(runner.held))
    return counted.seen


def formatted_sizes(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each text that follows the input and is looked up or compared. Export writes a symbol's name into it."""
    keys = {key: found for key, each in executed_functions(suite, patches).items() if (found := _texts_as_keys(each))}
    seen = record(suite, patches, keys) if keys else {}
    for key, node in ((key, node) for key, found in keys.items() for node in found):
        if len({frozenset(value.plain for value in run) for run in seen.get(node, []) if run}) > 1:
            yield Obstacle(Kind.MISMATCH, "under export this text holds no number to look up", (frame_of(key, node),))


def _texts_as_keys(function: ast.FunctionDef) -> list[ast.expr]:
    keys: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Subscript(_, key, ast.Store()) if not isinstance(key, ast.Slice | ast.Tuple | ast.Constant):
                return []  # a cache, where a miss only costs time
            case ast.Call(ast.Attribute(_, "get"), [key, *_]) | ast.Compare(key):  # `table[key]` would raise
                keys.append(key)
    names = {each.id for each in keys if isinstance(each, ast.Name)}
    keys += [each.value for each in ast.walk(function) if isinstance(each, ast.Assign) and names & {*bound(each)}]
    return [each for each in keys if isinstance(each, ast.JoinedStr) or ast.unparse(each).startswith("str(")]
