"""Finds a `squeeze` of an axis whose size depends on data. It drops the axis at 1, which the trace never saw."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.analysis.names import bound
from autofix.diagnose.obstacle import Kind, Obstacle, node_frames
from autofix.running.suite import Case, Suite
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operator_of
from autofix.torch_private import TorchDispatchMode, is_unbacked, symbolic, tree_leaves


def untried_squeezes(
    suite: Suite, patches: PatchSet, program: ExportedProgram, cases: Sequence[Case], is_padded: bool
) -> Iterator[Obstacle]:
    """Yield each one that dropped its axis on none of the inputs, so that no comparison shows whether that matters.

    An exact program drops the axis too, but the axes were counted and numbered while it was there.
    """
    pending = {
        (value.dim(), axis): node
        for node in all_nodes(program)
        if operator_of(node).rstrip("_") == "squeeze" and (value := node.args[0].meta.get("val")) is not None  # type: ignore[union-attr]
        if is_padded or node.meta["val"].dim() > 1 or _asks_for_rank(node, patches)
        for axis in _axes(value, node.args[1:])
        if any(map(is_unbacked, getattr(symbolic(value.shape[axis]), "free_symbols", ())))
    }
    watch, keeper = _Dropped(), "padding" if is_padded else "the trace"
    for case in cases:
        if pending.keys() - watch.axes:
            suite.reference.run(case.sample, watch)
    for node in (pending[key] for key in pending if key not in watch.axes):
        message = f"`squeeze` drops this axis where its size is 1, and {keeper} keeps it; name the axis to drop"
        yield Obstacle(Kind.MISMATCH, message, node_frames(node, patches))


def _asks_for_rank(squeeze: torch.fx.Node, patches: PatchSet) -> bool:
    """Tell whether the model reads how many axes are left, as in `if index.dim() == 0`. The trace has one answer."""
    for frame in node_frames(squeeze, patches):
        function = patches.function(frame.function)
        statements = [x for x in ast.walk(function) if isinstance(x, ast.Assign) and frame.within(x)]
        for node in ast.walk(function):
            match node:
                case ast.Attribute(tensor, "dim" | "ndim" | "ndimension") | ast.Call(
                    ast.Name("len"), [ast.Attribute(tensor, "shape") | ast.Call(ast.Attribute(tensor, "size"))]
                ) if "squeeze(" in ast.unparse(tensor) or ast.unparse(tensor) in bound(statements):
                    return True
    return False


def _axes(tensor: torch.Tensor, given: Any) -> list[int]:
    return [axis % tensor.dim() for axis in tree_leaves(given) or range(tensor.dim()) if tensor.dim()]


class _Dropped(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.axes: set[tuple[int, int]] = set()
        """Each with the rank of its tensor."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).startswith("aten.squeeze"):
            self.axes |= {(args[0].dim(), axis) for axis in _axes(args[0], args[1:]) if args[0].shape[axis] == 1}
        return func(*args, **(kwargs or {}))
