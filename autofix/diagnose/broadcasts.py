"""Finds arithmetic on a selection. Export takes both lengths for equal, although one of 1 would broadcast."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable, Iterator
from typing import TypeGuard

import sympy
import torch
from torch.export import ExportedProgram

from autofix.analysis.names import read
from autofix.analysis.purity import is_pointwise
from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import Value, facts_of, record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.locate import Frame
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, graph_of, operands_of, operator_of, value_of
from autofix.torch_private import is_unbacked, symbolic, unreplaced
from autofix.torch_private.causes import Cause

_SELECTING = ("index", "masked_select", "nonzero", "nonzero_numpy", "argwhere", "where")


def untried_broadcasts(suite: Suite, patches: PatchSet, program: Program) -> Iterator[Obstacle]:
    """Yield each one whose two lengths have different causes, or that no input gave two rows."""
    if not (equated := program.guards.equated()):
        return
    masks, written = _masks_by_size(program.exported), _written_sizes(program.exported)
    hidden, windows = _hidden_sizes(program.exported), _window_sizes(program.exported)
    # Where sizes alone decide whether a window is clipped, the sweep over sizes tries that.
    is_swept = bool(windows) and not _slices_by_values(suite)
    # In a loop operator, only Dynamo's trace has the line, and only the later one may have the program's symbols.
    known = [(each, call) for each, call in equated if {*map(str, each.free_symbols)} & {*masks, *windows}]
    equated += [(each, x) for each, call in known for _, x in equated if x[: len(call)] == call and x != call]
    for (equality, frames), (key, function) in itertools.product(equated, executed_functions(suite, patches).items()):
        frame, nodes = frames[-1], ast.walk(function) if key.path == frames[-1].function.path else ()
        sizes = {str(each) for each in equality.free_symbols if is_unbacked(each)}
        selections = {masks[size] for size in sizes if size in masks}
        if len(sizes) == 1 and ((is_swept and sizes <= windows) or not _is_pinned(equality, bool(selections))):
            continue
        differ = len(sizes) == 1 or len(selections) > 1 or bool(selections and sizes & hidden)
        for node in (each for each in filter(_broadcasts, nodes) if _is_at(frame, each)):
            if len(sizes) == 1 and isinstance(node, ast.stmt) and not sizes <= written:
                continue  # it is the target's size, which never broadcasts
            computed = node.value if isinstance(node, ast.stmt) else node
            runs = record(suite, patches, {key: [computed]}).get(computed, [])
            if any(value.is_number for run in runs for value in run):
                continue  # the model itself compares two sizes
            if differ or _is_at_most_one(program, sizes, runs):
                message = "export takes two lengths for equal here, although a length of 1 would broadcast"
                yield Obstacle(Kind.MISMATCH, message, frames, cause=Cause.OPERATOR_GUARD, is_torchs_own=True)


def _is_pinned(equality: sympy.Eq, is_selection: bool) -> bool:
    """Tell whether it ties its unbacked size to a constant, or a selection's to the size of an input."""
    own, other = equality.args if any(map(is_unbacked, equality.lhs.free_symbols)) else equality.args[::-1]
    return own.as_coeff_Add()[1].is_Symbol and (other.is_Integer or is_selection)


def _is_at(frame: Frame, node: ast.expr | ast.AugAssign | ast.Assign) -> bool:
    place = node.targets[0] if isinstance(node, ast.Assign) else node
    return frame.covers(place) and frame.within(place)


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
        # A size that export has replaced by its equal is no longer among the bindings.
        made = _sizes_as_made(node).difference(*map(_sizes_as_made, node.all_input_nodes))
        for size in {*map(str, node.meta.get("unbacked_bindings") or ()), *made}:
            if operator_of(node) in _SELECTING and (given := [*filter(_is_mask, node.all_input_nodes)]):
                masks[size] = first_alike[given[-1]]
            elif operator_of(node) in _SELECTING or _is_either_size(node):
                masks[size] = first_alike[node]
        masks |= dict.fromkeys(_one_in_a_branch(node), node)
    return masks


def _one_in_a_branch(node: torch.fx.Node) -> set[str]:
    """Return the sizes that a branch operator gives, and for which one of its branches has 1."""
    if operator_of(node) != "cond":
        return set()
    sizes = set[str]()
    for branch in map(graph_of, node.args[1:3]):
        for merged, own in zip(value_of(node), map(value_of, branch.output_node().args[0])):
            pairs = zip(getattr(merged, "shape", ()), getattr(own, "shape", ()))
            sizes.update(str(unreplaced(size)) for size, each in pairs if isinstance(each, int) and each == 1)
    return sizes


def _window_sizes(exported: ExportedProgram) -> set[str]:
    """Return the unbacked sizes of slices such as `x[t : t + 4]`, whose width no value decides."""
    sizes = set[str]()
    for node in (each for each in all_nodes(exported) if operator_of(each) == "slice" and len(each.args) > 3):
        start, end = (value_of(each) if isinstance(each, torch.fx.Node) else each for each in node.args[2:4])
        if isinstance(start, torch.SymInt) and isinstance(end, torch.SymInt) and not _symbols(end - start):
            sizes.update(str(unreplaced(size)) for size in value_of(node).shape)
    return sizes


def _slices_by_values(suite: Suite) -> bool:
    """Tell whether a tensor's value gives the start of some slice in the original."""
    for key, function in executed_functions(suite, PatchSet()).items():
        starts = [each.lower for each in ast.walk(function) if isinstance(each, ast.Slice) and each.lower]
        for start in filter(read, starts):
            if (facts := facts_of(suite, PatchSet(), key)).follows_data(start) or facts.is_tensor(start):
                return True
    return False


def _hidden_sizes(exported: ExportedProgram) -> set[str]:
    """Return the unbacked sizes that stand for a size of an input."""
    items = (node for node in all_nodes(exported) if operator_of(node) == "item")
    hidden = (node for node in items if operands_of(node.args[0], "scalar_tensor"))
    return {str(size) for node in hidden for size in node.meta.get("unbacked_bindings") or ()}


def _written_sizes(exported: ExportedProgram) -> set[str]:
    """Return the unbacked sizes of the values that are stored or added in place."""
    writes = (node for node in all_nodes(exported) if operator_of(node).endswith("_"))
    values = (each for node in writes for each in node.args[1:3] if isinstance(each, torch.fx.Node))
    values = ((operands_of(each, "expand") or [each])[0] for each in values)
    # `y[mask] += x` stores the selection that it has updated.
    return {size for each in values if not operator_of(each).endswith("_") for size in _sizes_as_made(each)}


def _sizes_as_made(node: torch.fx.Node) -> set[str]:
    sizes = map(unreplaced, getattr(value_of(node), "shape", ()))
    return {str(each) for size in sizes for each in getattr(size, "free_symbols", ()) if is_unbacked(each)}


def _is_mask(node: torch.fx.Node) -> bool:
    return getattr(value_of(node), "dtype", None) == torch.bool


def _is_either_size(node: torch.fx.Node) -> bool:
    """Tell whether it is the length of an explicit broadcast, which may meet a selection in turn."""
    options = operands_of(node.args[0], "where")[1:] if operator_of(node) == "item" else ()
    return bool(options) and all(operands_of(each, "scalar_tensor") for each in options)


def _broadcasts(node: ast.AST) -> TypeGuard[ast.expr | ast.AugAssign | ast.Assign]:
    match node:
        case ast.Assign([ast.Subscript()]):
            return True
        case ast.BinOp(_, op) | ast.AugAssign(_, op):
            return not isinstance(op, ast.MatMult)
        case ast.Call(ast.Attribute(_, name)):
            return is_pointwise(name)
    return isinstance(node, ast.Compare)
