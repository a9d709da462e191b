"""Makes branch operators of an exported program always take one side."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from torch import fx
from torch.export import ExportedProgram

from autofix.diagnose.obstacle import node_frames
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.targets.base import operator_of


def with_outcomes(
    program: ExportedProgram, patches: PatchSet, function: FunctionId, outcomes: Mapping[ast.Call, bool]
) -> fx.GraphModule | None:
    """A copy in which the operators that these calls made have these outcomes. None if some cannot be found."""
    calls = [node for node in ast.walk(patches.function(function)) if isinstance(node, ast.Call)]
    for call in outcomes:
        # A node records only a line, which must not belong to another operator too.
        alike = (each for each in calls if each is not call and ast.dump(each.func) == ast.dump(call.func))
        if any(set(_lines(each)) & set(_lines(call)) for each in alike):
            return None
    forced, found = program.module(), set()
    # Nodes inside an operator's own graphs record the line of the outer call, so they are out of reach.
    for node in (each for each in forced.graph.nodes if each.op == "call_function" and operator_of(each) == "cond"):
        for frame in node_frames(node, patches)[-1:]:
            for call in outcomes:
                if (frame.function.path, frame.line) == (function.path, call.lineno):
                    node.update_arg(0, outcomes[call])
                    found.add(call)
    forced.recompile()
    return forced if found == outcomes.keys() else None


def _lines(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
