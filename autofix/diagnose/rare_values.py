"""Finds arithmetic on values that export or a back end computes otherwise, on inputs too rare to count on drawing."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.diagnose.copies import misses_a_write
from autofix.diagnose.export import Program
from autofix.diagnose.extremes import is_extreme
from autofix.diagnose.obstacle import Kind, Obstacle, node_frames
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, graph_of, is_from_data, operands_of, operator_of, value_of
from autofix.torch_private import is_unbacked, symbolic


def rare_differences(program: Program, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each such operator with the model's line that leads to it."""
    for node in all_nodes(program.exported):
        is_choice = bool(operands := operands_of(node, "minimum") or operands_of(node, "maximum"))
        if len({(each.dim(), each.dtype) for each in map(value_of, operands)}) > 1:
            kind, message = Kind.MISMATCH, "export broadcasts and promotes what `min` or `max` chooses between"
        elif any(misses_a_write(node, each) for each in operands):
            kind, message = Kind.MISMATCH, "export copies what `min` or `max` chooses, and so misses a later write"
        elif _is_idle_dropout(node) and misses_a_write(node, node.args[0]):  # type: ignore[arg-type]
            kind, message = Kind.MISMATCH, "export copies where `dropout` returns its input, and misses a later write"
        elif _floors_rounded_quotient(node):
            kind, message = Kind.MISMATCH, "export floors the rounded quotient, so `11.0 // 2.2` is not 4"
        elif _stacks_ragged_rows(node):
            kind, message = Kind.MISMATCH, "`scan` gives each output one shape, and the data decides an iteration's"
        elif reason := program.target.rare_difference(node):
            kind, message = Kind.TARGET, reason
        else:
            continue
        frames = node_frames(node, patches)
        code = [x for frame in frames[-1:] for x in ast.walk(patches.function(frame.function)) if _is_at(frame, x)]
        # torch divides too, by sizes that it knows to be safe.
        is_written = is_extreme if is_choice else _is_floor_division
        if any(map(is_written, code)) or (not is_choice and isinstance(value_of(node), torch.Tensor | tuple | list)):
            yield Obstacle(kind, message, frames, operator=operator_of(node))
        elif frames and node.graph is not program.exported.graph:
            for inner in filter(is_written, _in_bodies(patches.function(key := frames[-1].function))):
                yield Obstacle(kind, message, (*frames[:-1], frame_of(key, inner)), operator=operator_of(node))
            if _floors_rounded_quotient(node):  # only the model divides floats from the data, if need be in a callee
                yield Obstacle(kind, message, frames, operator=operator_of(node))


def _in_bodies(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """Yield the code of the nested functions. A node in a branch or loop operator names only the line of its call."""
    bodies = (x for x in ast.walk(function) if isinstance(x, ast.FunctionDef | ast.Lambda) and x is not function)
    return (node for body in bodies for node in ast.walk(body) if isinstance(node, ast.expr | ast.AugAssign))


def _is_at(frame: Frame, code: ast.AST) -> bool:
    return isinstance(code, ast.expr | ast.AugAssign) and frame.covers(code)


def _stacks_ragged_rows(node: Any) -> bool:
    """Tell whether it is a `scan` with an output whose size its body reads from data. It would keep the first's."""
    if operator_of(node) != "scan":
        return False
    body = graph_of(node.args[0])
    given = _size_symbols(body.find_nodes(op="placeholder"))
    return any(map(is_unbacked, _size_symbols(body.output_node().all_input_nodes) - given))


def _size_symbols(nodes: list[torch.fx.Node]) -> set[Any]:
    sizes = (size for each in map(value_of, nodes) for size in getattr(each, "shape", [each]))
    return {symbol for size in sizes for symbol in getattr(symbolic(size), "free_symbols", ())}


def _is_idle_dropout(node: torch.fx.Node) -> bool:
    return operator_of(node).endswith("dropout") and len(node.args) == 3 and not all(node.args[1:])


def _is_floor_division(code: ast.AST) -> bool:
    return isinstance(getattr(code, "op", None), ast.FloorDiv) or getattr(code, "id", "") == "divmod"


def _floors_rounded_quotient(node: torch.fx.Node) -> bool:
    """Tell whether it is the trace of `//` on Python floats, by a divisor whose multiples are not all floats."""
    floors = operands_of(node, "sym_float")
    quotients = floors and operands_of(floors[0], "floor")
    if not quotients or not (parts := [*map(value_of, operands_of(quotients[0], "truediv"))]):
        return False
    is_exact = isinstance(parts[1], int | torch.SymInt) or (isinstance(parts[1], float) and parts[1] * 256 % 1 == 0)
    return not is_exact and any(map(is_from_data, parts))
