"""Finds the operator whose own check cannot be decomposed in a branch or loop. torch's error names no line."""

from __future__ import annotations

from torch.export import ExportedProgram

from autofix.diagnose.obstacle import Kind, Obstacle, node_frames
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operator_of
from autofix.torch_private.causes import Cause

_CHECKING = ("inv", "inverse", "solve", "cholesky", "lu_factor", "matrix_power", "tensorinv", "tensorsolve")


def inner_check(exported: ExportedProgram, patches: PatchSet) -> Obstacle | None:
    for node in all_nodes(exported):
        if node.graph is not exported.graph and (name := operator_of(node).removeprefix("linalg_")) in _CHECKING:
            message = f"torch cannot decompose `{name}` inside a branch or loop, since it checks for a failure"
            return Obstacle(Kind.TRACE, message, node_frames(node, patches), cause=Cause.CHECK_INSIDE)
    return None
