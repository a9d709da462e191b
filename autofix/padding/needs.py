"""What the table asks of a node, for code that is padded where it stands and can add nothing but masks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.node import map_arg

from autofix.padding import moves, table
from autofix.padding.graphs import CannotPad, Node, expression, is_dynamic, operator_name, shape_of, sizes_in
from autofix.padding.sizes import Padded
from autofix.torch_private import named_arguments


@dataclass(frozen=True)
class Mask:
    """The padding along `axis` of the node's first operand must hold `fill`."""

    axis: int
    size: sympy.Expr
    fill: Any


class _MaskRecorder:
    """Stands in for `Sizes`."""

    def __init__(self) -> None:
        self.masks: list[Mask] = []

    shape_of = staticmethod(shape_of)

    def filled(self, value: Padded, fill: Any, among: Iterable[int] | None = None) -> None:
        self.masks += [Mask(axis, value.shape[axis], fill) for axis in value.dynamic_axes(among)]


class _DryCall(table.Call):
    def run(self, /, **changed: Any) -> None:
        return None


def meets_padding(node: Node, read: Callable[[Any], Any] = lambda size: size) -> bool:
    return any(is_dynamic(read(size)) for each in (node, *node.all_input_nodes) for size in sizes_in(each))


def masks_for(node: Node) -> list[Mask]:
    """Raises CannotPad if masks are not enough, because valid elements must move or a true size is read."""
    is_operation = hasattr(node.target, "overloadpacket") and expression(node) is None
    if not is_operation or node.meta.get("val") is None or not meets_padding(node):
        return []
    recorder: Any = _MaskRecorder()
    call = _DryCall(node, recorder, named_arguments(node.target, *map_arg((node.args, node.kwargs), _described)))
    rule = table.rule_for(node)
    if rule in (table.neutral, table.convolution) and rule is not None:
        rule(call)
    elif not _keeps_the_leading_block(rule, call):
        raise CannotPad(node, f"`{operator_name(node)}` needs more than a mask")
    return recorder.masks


def _described(node: Node) -> Any:
    value = node.meta.get("val")
    return Padded(value, shape_of(node)) if isinstance(value, torch.Tensor) else expression(node)


def _keeps_the_leading_block(rule: table.Rule | None, call: table.Call) -> bool:
    name = operator_name(call.node)
    numbers = {key for key, value in call.arguments.items() if isinstance(value, sympy.Basic) and is_dynamic(value)}
    if name == "native_layer_norm":
        return not call.first.dynamic_axes(range(-len(call["normalized_shape"]), 0))
    if rule in (table.elementwise, table.constant, table.unaffected, moves.expand):
        return not numbers
    if rule is table.count:
        return numbers <= {"end"}
    if rule is moves.cut:
        starts_at_front = call["start"] in (None, 0) and call["step"] == 1
        return starts_at_front or not (numbers or call.first.dynamic_axes([call["dim"]]))
    if rule is moves.select:
        return not numbers and not call.first.dynamic_axes([call["dim"]])
    if rule is moves.reshape:
        return not any(moves.needs_compaction(*group) for group in moves.axis_groups(call.first.shape, call.shape))
    if rule is moves.concatenate:
        return not any(part.dynamic_axes([call["dim"]]) for part in call["tensors"][:-1])
    if rule is table.contraction:
        return name != "addmm" and not call.first.dynamic_axes([-1])
    if rule is moves.put:
        index, *others = call["indices"]
        is_flags = index is not None and index.data.dtype == torch.bool
        return not others and (not call["values"].shape if is_flags else bool(index) and not index.dynamic_axes())
    return False
