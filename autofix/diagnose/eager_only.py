"""Finds thresholds that the author's own code skips under export, and whose other branch no input took.

Tests of masks are left out. Libraries skip a shortcut for a full mask in this way, and a costly model may draw none.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import Any

from autofix.analysis.purity import is_output, resolver
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.coverage import truth
from autofix.observe.facts import Facts, facts_of_each
from autofix.observe.operations import Arithmetic
from autofix.observe.probes import calls_named, executed_functions, forced, probed
from autofix.running.compare import Comparison, no_noise
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private.contexts import saying_exporting


def skipped_tests(suite: Suite) -> Iterator[Obstacle]:
    """Yield each such test in the original's code, unless that branch only raises, logs or changes nothing."""
    if not calls_named(suite, ("is_compiling", "is_exporting")) or not (tests := _tests_on_values(suite)):
        return
    seen: list[tuple[ast.expr, Any]] = []
    runner = probed(suite, PatchSet(), tests, lambda test, value: seen.append((test, truth(value))))

    @functools.cache
    def outcomes(sample: Sample, is_exporting: bool = False) -> set[tuple[ast.expr, Any]]:
        seen.clear()
        runner(sample, saying_exporting() if is_exporting else None)
        return {*seen}

    for key, test in ((key, test) for key, found in tests.items() for test in found):
        taken = ((case.sample, side) for case in suite.observed for at, side in outcomes(case.sample) if at is test)
        sample, side = next(taken, (None, None))
        if sample is None or (test, side) in outcomes(sample, True):
            continue
        is_one_sided = not any((test, not side) in outcomes(case.sample) for case in (*suite.observed, *suite.cases))
        if is_one_sided and _matters(suite, key, test, bool(side), sample):
            message = f"the model skips this test under export, and no input made it {str(not side).lower()}"
            yield Obstacle(Kind.MISMATCH, f"{message}; pass one as inputs=", (frame_of(key, test),))


def _matters(suite: Suite, key: FunctionId, test: ast.expr, side: bool, sample: Sample) -> bool:
    """Tell whether the other branch gives another result, or does arithmetic that might on other values."""
    runners = [forced(suite, PatchSet(), key, test, each) for each in (side, not side)]
    usual, other = counts = [Arithmetic(each.held) for each in runners]
    want, got = (runner(sample, counted) for runner, counted in zip(runners, counts))
    if want.error or got.error:
        return False
    return usual.seen != other.seen or bool(Comparison().difference(got.result, want.result, no_noise))


def _tests_on_values(suite: Suite) -> dict[FunctionId, list[ast.expr]]:
    """Return the tests, or their operands of `and` and `or`, that compare floats from a tensor with a bound."""
    functions = executed_functions(suite, PatchSet())
    found = {key: [x for x in _deciding(suite, key, each) if _ordered(x)] for key, each in functions.items()}
    facts = facts_of_each(suite, PatchSet(), [key for key, tests in found.items() if tests])
    found = {
        key: [x for x in found[key] if any(_is_measured(each, y) for y in _ordered(x))] for key, each in facts.items()
    }
    return {key: tests for key, tests in found.items() if tests}


def _ordered(test: ast.expr) -> list[ast.expr]:
    comparisons = (each for each in ast.walk(test) if isinstance(each, ast.Compare))
    bounds = (each for each in comparisons if isinstance(each.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE))
    return [side for each in bounds for side in (each.left, *each.comparators)]


def _is_measured(facts: Facts, node: ast.expr) -> bool:
    return (
        not facts.is_integral(node) if facts.is_tensor(node) else facts.is_a(node, float) and facts.follows_data(node)
    )


def _deciding(suite: Suite, key: FunctionId, function: ast.FunctionDef) -> Iterator[ast.expr]:
    resolve = resolver({"print": print} | suite.globals.get(key.path, {}))

    def only_reports(statement: ast.stmt) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        return isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and is_output(call, resolve))

    for node in ast.walk(function):
        if isinstance(node, ast.If) and all(map(only_reports, (*node.body, *node.orelse))):
            continue
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield from _operands(node.test)


def _operands(test: ast.expr) -> list[ast.expr]:
    return [part for each in test.values for part in _operands(each)] if isinstance(test, ast.BoolOp) else [test]
