"""Finds arithmetic on values that export or ONNX computes otherwise, on inputs too rare to count on drawing."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operator_of
from autofix.torch_private import is_unbacked, surely_at_least, symbolic, tree_leaves
from autofix.torch_private.stacks import parse_stack

_TAKE_VALUES = ("add", "sub", "rsub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge", "scalar_tensor", "clamp")


def rare_differences(program: Program, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each such operator that the model's own code spells out."""
    is_onnx = program.target.name == "onnx"
    for node in all_nodes(program.exported):
        if _floors_rounded_quotient(node):
            kind, name, message = Kind.MISMATCH, "//", "export floors the rounded quotient, so `11.0 // 2.2` is not 4"
        elif is_onnx and _may_divide_negative(node):
            kind, name, message = Kind.TARGET, "//", "ONNX rounds a negative quotient of Python integers towards zero"
        elif is_onnx and _may_average_nothing(node):
            kind, name, message = Kind.TARGET, "mean", "ONNX Runtime gives 0 for the mean of nothing, and torch NaN"
        else:
            continue
        frames = model_frames(parse_stack(node.meta.get("stack_trace") or ""), patches)
        # torch makes such nodes too, for sizes that it knows to be safe.
        for frame in frames[-1:]:
            if any(_spells(each, name) and frame.covers(each) for each in ast.walk(patches.function(frame.function))):
                yield Obstacle(kind, message, frames, operator=operator_of(node))


def _spells(code: ast.AST, name: str) -> bool:
    match code:
        case ast.BinOp(op=ast.FloorDiv()) | ast.AugAssign(op=ast.FloorDiv()) | ast.Name("divmod"):
            return name == "//"
    return isinstance(code, ast.Attribute) and code.attr == name


def _value(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, torch.fx.Node) else operand


def _is_from_data(number: Any) -> bool:
    return any(map(is_unbacked, getattr(symbolic(number), "free_symbols", ())))


def _operands(node: Any, name: str) -> tuple[Any, ...]:
    return node.args if isinstance(node, torch.fx.Node) and operator_of(node) == name else ()


def _floors_rounded_quotient(node: torch.fx.Node) -> bool:
    """Tell whether it is the trace of `//` on Python floats, by a divisor whose multiples are not all floats."""
    floors = _operands(node, "sym_float")
    quotients = floors and _operands(floors[0], "floor")
    if not quotients or not (parts := [*map(_value, _operands(quotients[0], "truediv"))]):
        return False
    is_exact = isinstance(parts[1], int | torch.SymInt) or (isinstance(parts[1], float) and parts[1] * 256 % 1 == 0)
    return not is_exact and any(map(_is_from_data, parts))


def _may_divide_negative(node: torch.fx.Node) -> bool:
    """Tell whether it is `//` of integers from the data that may differ in sign."""
    operands = _operands(node, "floordiv")
    if not operands or not isinstance(_value(node), torch.SymInt):
        return False
    if (difference := _operands(operands[0], "sub")) and _operands(difference[1], "mod") == (
        difference[0],
        operands[1],
    ):
        return False  # nothing is left to round
    unsure = [each for each in map(_value, operands) if not surely_at_least(each, 0)]
    if not unsure or not any(_is_from_data(_value(each)) for each in operands):
        return False
    # A bare value that only becomes a size is a length, with which the original fails below zero.
    terms = (term for each in unsure for term in sympy.Add.make_args(symbolic(each) or sympy.Integer(-1)))
    return any(term.could_extract_minus_sign() for term in terms) or _becomes_a_value(node)


def _becomes_a_value(number: torch.fx.Node) -> bool:
    for user in number.users:
        if isinstance(_value(user), torch.SymInt | torch.SymFloat):
            if _becomes_a_value(user):
                return True
        elif user.op == "output" or (isinstance(_value(user), torch.Tensor) and operator_of(user) in _TAKE_VALUES):
            return True
    return False


def _may_average_nothing(node: torch.fx.Node) -> bool:
    if not (operands := _operands(node, "mean")):
        return False
    shape, axes = _value(operands[0]).shape, [axis for axis in tree_leaves(operands[1:2]) if axis is not None]
    sizes = [shape[axis] for axis in axes] if axes and shape else shape
    return any(_is_from_data(size) and not surely_at_least(size, 1) for size in sizes)
