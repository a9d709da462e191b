"""Finds where the model rounds a quotient of sizes. Export stumbles on such a size only later, in another function."""

from __future__ import annotations

import ast
from dataclasses import replace

from autofix.analysis.names import own_nodes
from autofix.diagnose.obstacle import Obstacle
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


def with_roundings(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Obstacle:
    """Return the blocker with each function's first rounding among its sources, if a float is in its condition."""
    if "TrueDiv" not in str(obstacle.condition):
        return obstacle
    found = []
    for key, function in executed_functions(suite, patches).items():
        calls = (node for node in own_nodes(function.body) if isinstance(node, ast.Call) and node.args)
        rounding = (call for call in calls if ast.unparse(call.func).endswith(("ceil", "floor")))
        if call := next(rounding, None):
            found.append(frame_of(key, call))
    return replace(obstacle, sources=(*found, *obstacle.sources))
