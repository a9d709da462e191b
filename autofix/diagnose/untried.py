"""Aims inputs at each guard, and keeps the guards that only sizes too costly to run would break."""

from __future__ import annotations

import ast

from autofix.diagnose.guards import Guards
from autofix.diagnose.obstacle import Obstacle
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet


def aim_at_guards(guards: Guards, suite: Suite, patches: PatchSet) -> list[Obstacle]:
    """Add inputs that break the guards. Return each guard for which the nearest such input costs too much."""
    untried = []
    for guard, options in guards.sizes_against(suite.space, [case.sample for case in suite.cases]):
        for sizes in options:
            suite.add_at(sizes)
        if suite.costs_too_much(options[0]) and not is_validation(guard, patches):
            untried.append(guard)
    return untried


def is_validation(obstacle: Obstacle, patches: PatchSet) -> bool:
    """Tell whether the test only decides if the model raises, so that the original rejects what it excludes."""
    return any(
        frame.within(test)
        for frame in obstacle.frames[-1:]
        for test in validating_tests(patches.function(frame.function))
    )


def validating_tests(function: ast.AST) -> list[ast.expr]:
    tests: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Assert(test) | ast.If(test, [*_, ast.Raise()]) | ast.If(test, _, [*_, ast.Raise()]):
                tests.append(test)
            case ast.Call(ast.Attribute(_, name)) if name.startswith(("_check", "_assert")):
                tests.append(node)
    return tests
