"""Finds the line behind a program that exports and is wrong: a Python test that export settled silently."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.facts import record
from autofix.observe.probes import forced, observable, probed
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.verification.compare import Comparison, no_noise
from autofix.verification.coverage import truth
from autofix.verification.suite import Suite


def tests_in(function: ast.AST) -> list[ast.expr]:
    return [node.test for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp | ast.While)]


def executed_functions(suite: Suite, patches: PatchSet) -> dict[FunctionId, ast.FunctionDef]:
    return {key: patches.function(key) for key in suite.calls.executed if key in patches.source(key.path).functions}


def suspects(suite: Suite, patches: PatchSet, failing: Sample) -> Iterator[Obstacle]:
    functions = executed_functions(suite, patches)
    yield from _type_tests(suite, patches, functions)
    yield from _diverging_tests(suite, patches, functions, failing)
    yield from _extremes(suite, patches, functions)


def _diverging_tests(
    suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef], failing: Sample
) -> Iterator[Obstacle]:
    """Export follows the example, so a test that the failing input settles the other way is suspect."""
    tests = {key: found for key, function in functions.items() if (found := tests_in(function))}
    outcomes: dict[Any, set[bool | None]] = defaultdict(set)

    def see(node: ast.AST, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            outcomes[node].add(truth(value))

    runner = probed(suite, patches, tests, see)
    runner(suite.reference.example)
    on_example = dict(outcomes)
    outcomes.clear()
    runner(failing)
    on_failing = dict(outcomes)
    outcomes.clear()
    # Export also traces the branches and loop bodies that the example skips.
    for case in suite.observed if on_failing.keys() - on_example.keys() else ():
        runner(case.sample)
    on_example = outcomes | on_example
    for node, seen in on_failing.items():
        if node in on_example and seen != on_example[node]:
            key = patches.source(next(key for key in tests if node in tests[key]).path).function_at(node.lineno)
            assert key is not None
            if len(on_example[node]) == 1 and _is_harmless(suite, patches, key, node, on_example[node], failing):
                continue
            yield Obstacle(Kind.MISMATCH, "export silently keeps only one side of this test", (frame_of(key, node),))


def _is_harmless(
    suite: Suite, patches: PatchSet, key: FunctionId, test: ast.expr, kept: set[bool | None], failing: Sample
) -> bool:
    """Whether the side that export keeps gives the same result, as it does where the other is only a shortcut."""
    got, want = forced(suite, patches, key, test, True in kept)(failing), suite.reference.outcome(failing)
    return got.error is None and not Comparison().difference(got.result, want.result, no_noise)


def _type_tests(suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef]) -> Iterator[Obstacle]:
    """A traced size is no `int`."""
    calls = {
        key: [
            node for node in ast.walk(function)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "type") and node.args
            and "SymInt" not in ast.unparse(node)
        ]
        for key, function in functions.items()
    }  # fmt: skip
    seen = record(suite, patches, {key: [call.args[0] for call in found] for key, found in calls.items() if found})
    for key, found in calls.items():
        for call in found:
            runs = [{value.plain for value in run if value.is_number} for run in seen.get(call.args[0], [])]
            if len({frozenset(run) for run in runs if run}) > 1:
                yield Obstacle(Kind.MISMATCH, "under export this size is no Python number", (frame_of(key, call),))


def _extremes(suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef]) -> Iterator[Obstacle]:
    """Export puts torch's own in place of `min` and `max`, which treat NaN otherwise."""
    calls = {
        key: [
            node
            for node in ast.walk(function)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max")
        ]
        for key, function in functions.items()
    }
    seen = record(
        suite, patches, {key: [x for call in found for x in observable(call)] for key, found in calls.items() if found}
    )
    for key, found in calls.items():
        for call in found:
            values = (value for operand in call.args for run in seen.get(operand, []) for value in run)
            if any(value.type is float or (value.is_tensor and value.dtype.is_floating_point) for value in values):
                yield Obstacle(Kind.MISMATCH, "export gives this call another meaning for NaN", (frame_of(key, call),))
