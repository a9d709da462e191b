"""Finds tests that export settles without a guard, such as `n > 1` or `x.requires_grad`."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

from autofix.analysis.names import bound, read
from autofix.diagnose.divergence import Branches, tests_in
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.operations import Arithmetic
from autofix.observe.probes import executed_functions, forced, probed, probed_module
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet


def frozen_tests(suite: Suite, patches: PatchSet, refused: Container[Sample]) -> Iterator[Obstacle]:
    """Yield each test that a size of 1 settles the other way, unless both branches do the same arithmetic.

    That the results agreed on the inputs drawn is not enough, since the branches may differ on other values.
    """
    by_ones: dict[frozenset[str], list[Sample]] = defaultdict(list)
    for case in sorted(suite.cases, key=lambda case: (bool(case.sample.traits), case.sample.elements())):
        if case.sample not in refused:
            by_ones[suite.shapes.ones_of(case.sample)].append(case.sample)
    usual = [suite.reference.example, *by_ones.pop(frozenset(), [])[: suite.reference.budget.scaled(16, 0)]]
    branches = Branches(suite, patches, executed_functions(suite, patches) if by_ones else {})
    others = [by_ones[ones][0] for ones in sorted(by_ones, key=len)[: suite.reference.budget.scaled(8, 2)]]
    for test, _ in dropped_branches(suite, patches, branches, usual, others):
        message = "export takes a dynamic size to exceed 1, and silently keeps only one branch of this test"
        message += "; if that size is never 1, declare it with min=2"
        yield Obstacle(Kind.MISMATCH, message, (branches.frame(test),))


def dropped_branches(
    suite: Suite, patches: PatchSet, branches: Branches, usual: list[Sample], others: list[Sample]
) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each test that has one outcome on the usual inputs, and leads to other arithmetic on one of the others.

    With it comes whether the branch that export keeps raises there.
    """
    if not branches:
        return
    kept = {test: True in seen for test, seen in branches.outcomes(usual, as_if_exporting).items() if len(seen) == 1}
    for sample in others:
        for test, seen in branches.outcomes([sample], as_if_exporting).items():
            if test in kept and seen != {kept[test]}:
                frozen = forced(suite, patches, branches.outer(test), test, kept.pop(test))
                (own, _), (forced_seen, raises) = (_arithmetic(each, sample) for each in (branches.runner, frozen))
                if own != forced_seen:
                    yield test, raises


def _arithmetic(runner: Runner, sample: Sample) -> tuple[Any, bool]:
    with as_if_exporting():
        outcome = runner(sample, counted := Arithmetic(runner.held))
    return counted.seen, outcome.error is not None


def deciding(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, list[ast.expr]], exported: Callable[[Any, Any], Any]
) -> Iterator[Frame]:
    """Yield each expression that leads to other arithmetic if it gives `exported(node, value)` instead."""
    if not any(nodes.values()):
        return
    asked, faked = dict[ast.AST, None](), list[ast.AST]()

    def change(node: ast.AST, value: Any) -> Any:
        if (other := exported(node, value)) is not value:
            asked[node] = None
        return other if node in faked else value

    def arithmetic(sample: Sample) -> Any:
        """A fix may run both branches under export, so only eager mode shows which one is kept."""
        eager = Arithmetic(runner.held)
        if patches.files:
            runner(sample, eager)
        asked.clear()  # what only eager mode asks does not count
        return eager.seen, _arithmetic(runner, sample)

    runner = suite.reference.runner(probed_module(suite, patches, nodes, change))
    for sample in [suite.reference.example, *(case.sample for case in suite.witnesses[-2:])]:
        faked.clear()
        own = arithmetic(sample)
        for key, node in [(key, node) for key, found in nodes.items() for node in found if node in asked]:
            faked[:] = [node]
            if arithmetic(sample) != own:
                yield frame_of(key, node)


def tests_of_gradients(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each question about gradients that leads to other arithmetic in a trace with them than in inference."""
    functions = executed_functions(suite, patches)
    nodes = {key: found for key, each in functions.items() if (found := [*_gradient_questions(each)])}
    without, with_gradients = answers = [dict[ast.AST, Any](), dict[ast.AST, Any]()]
    for seen, around in zip(answers, (None, torch.enable_grad())) if nodes else ():
        probed(suite, patches, nodes, seen.setdefault)(suite.reference.example, around)

    def exported(node: ast.AST, value: Any) -> Any:
        return with_gradients.get(node, value) if value is without.get(node) else value

    for frame in deciding(suite, patches, nodes, exported):
        message = "export traces with gradients on, and so takes another branch here than inference does"
        yield Obstacle(Kind.MISMATCH, message, (frame,))


def _gradient_questions(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yield those that a test asks, itself or through a variable."""
    tests = tests_in(function)
    tested = {*read(tests)}
    assigned = [each.value for each in ast.walk(function) if isinstance(each, ast.Assign) and tested & {*bound(each)}]
    for node in dict.fromkeys(node for each in (*tests, *assigned) for node in ast.walk(each)):
        match node:
            case ast.Attribute(_, "requires_grad" | "grad_fn" | "is_leaf") | ast.Call(
                ast.Attribute(_, "is_grad_enabled") | ast.Name("is_grad_enabled")
            ):
                yield node
