"""Finds the operator behind a result that torch's program gets right and the back end does not."""

from __future__ import annotations

from collections.abc import Iterator

from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle, node_frames
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operator_of


def inexact_operators(program: Program, patches: PatchSet, raises: bool) -> Iterator[Obstacle]:
    """Yield the first line of each operator that is known to differ in this way on some values."""
    seen = set()
    for node in all_nodes(program.exported):
        reason = program.target.difference(node, raises) or (not raises and program.target.rare_difference(node))
        if reason and (name := operator_of(node)) not in seen:
            seen.add(name)
            frames = node_frames(node, patches)
            yield Obstacle(Kind.TARGET, reason, frames, operator=name)
