"""Finds arithmetic on a selection. Export takes both lengths for equal, although one of 1 would broadcast."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable, Iterator
from typing import TypeGuard

import torch
from torch.export import ExportedProgram

from autofix.analysis.purity import is_pointwise
from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import Value, record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operands_of, operator_of, value_of
from autofix.torch_private import symbolic, unreplaced
from autofix.torch_private.causes import Cause

_SELECTING = ("index", "masked_select", "nonzero", "nonzero_numpy", "argwhere", "where")


def untried_broadcasts(suite: Suite, patches: PatchSet, program: Program) -> Iterator[Obstacle]:
    """Yield each one between selections by different masks, with a fixed length, or that no input gave two rows."""
    equated = program.guards.equated()
    windows = _window_sizes(program.exported) if equated else set()
    equated = [(sizes, frames) for sizes, frames in equated if len(sizes) > 1 or not sizes <= windows]
    masks = _masks_by_size(program.exported) if equated else {}
    for (sizes, frames), (key, function) in itertools.product(equated, executed_functions(suite, patches).items()):
        frame, nodes = frames[-1], ast.walk(function) if key.path == frames[-1].function.path else ()
        differ = len(sizes) == 1 or len({masks[size] for size in sizes if size in masks}) > 1
        for node in (each for each in filter(_broadcasts, nodes) if frame.covers(each) and frame.within(each)):
            if len(sizes) == 1 and isinstance(getattr(node, "target", None), ast.Subscript):
                continue  # the size is taken for the target's, which never broadcasts
            computed = node.value if isinstance(node, ast.stmt) else node
            if differ or _is_at_most_one(program, sizes, record(suite, patches, {key: [computed]}).get(computed, [])):
                message = "export takes two lengths for equal here, although a length of 1 would broadcast"
                yield Obstacle(Kind.MISMATCH, message, frames, cause=Cause.OPERATOR_GUARD, is_torchs_own=True)


def _is_at_most_one(program: Program, sizes: set[str], runs: list[list[Value]]) -> bool:
    """Tell whether no result had more than one entry along an axis that has one of these sizes in the trace."""
    pointwise = (node for node in all_nodes(program.exported) if is_pointwise(operator_of(node).removesuffix("_")))
    shapes = (getattr(value_of(node), "shape", ()) for node in pointwise)
    axes = {(len(each), axis) for each in shapes for axis, size in enumerate(each) if sizes & _symbols(size)}
    seen = [value.shape or () for run in runs for value in run]
    return bool(seen) and all(0 in x or any(len(x) == rank and x[axis] == 1 for rank, axis in axes) for x in seen)


def _symbols(size: int | torch.SymInt) -> set[str]:
    return {*map(str, getattr(symbolic(size), "free_symbols", ()))}


def _masks_by_size(exported: ExportedProgram) -> dict[str, torch.fx.Node]:
    """Return the mask that each unbacked size counts. Masks that are computed alike are one mask."""
    first_alike: dict[torch.fx.Node, torch.fx.Node] = {}
    recipes, masks, writes = dict[Hashable, torch.fx.Node](), {}, 0
    for node in all_nodes(exported):
        writes += operator_of(node).endswith("_")
        operands = torch.fx.map_arg((node.args, node.kwargs), first_alike.__getitem__)
        is_repeatable = node.op == "call_function" and not node.is_impure()
        recipe = (node.graph, node.target, repr(operands), writes) if is_repeatable else node
        first_alike[node] = recipes.setdefault(recipe, node)
        for size in node.meta.get("unbacked_bindings") or ():
            if operator_of(node) in _SELECTING and (given := [*filter(_is_mask, node.all_input_nodes)]):
                masks[str(size)] = first_alike[given[-1]]
            elif operator_of(node) in _SELECTING or _is_either_size(node):
                masks[str(size)] = first_alike[node]
    return masks


def _window_sizes(exported: ExportedProgram) -> set[str]:
    """Return the unbacked sizes of slices such as `x[t : t + 4]`, whose width no value decides."""
    sizes = set[str]()
    for node in (each for each in all_nodes(exported) if operator_of(each) == "slice" and len(each.args) > 3):
        start, end = (value_of(each) if isinstance(each, torch.fx.Node) else each for each in node.args[2:4])
        if isinstance(start, torch.SymInt) and isinstance(end, torch.SymInt) and not _symbols(end - start):
            sizes.update(str(unreplaced(size)) for size in value_of(node).shape)
    return sizes


def _is_mask(node: torch.fx.Node) -> bool:
    return getattr(value_of(node), "dtype", None) == torch.bool


def _is_either_size(node: torch.fx.Node) -> bool:
    """Tell whether it is the length of an explicit broadcast, which may meet a selection in turn."""
    options = operands_of(node.args[0], "where")[1:] if operator_of(node) == "item" else ()
    return bool(options) and all(operands_of(each, "scalar_tensor") for each in options)


def _broadcasts(node: ast.AST) -> TypeGuard[ast.expr | ast.AugAssign]:
    match node:
        case ast.BinOp(_, op) | ast.AugAssign(_, op):
            return not isinstance(op, ast.MatMult)
        case ast.Call(ast.Attribute(_, name)):
            return is_pointwise(name)
    return isinstance(node, ast.Compare)
