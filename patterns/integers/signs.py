"""Reads what an integer was computed from, and whether it can be negative."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable

import numpy
import torch

from autofix.analysis.effects import changed_by, sharing_memory
from autofix.analysis.names import bound, own_nodes, read, root_name
from autofix.patterns.order import changed_under, has_side_effect, rebound_by_calls
from autofix.patterns.private_tensors import uses_of_values
from autofix.rewrite.site import Site, atom

Defined = Callable[[ast.expr], ast.expr | None]
"""Gives the expression that a variable holds, if that is known, and any other expression as it is."""


def is_never_negative(site: Site, number: ast.expr, defined: Defined) -> bool:
    facts, node = site.facts, defined(number) or number
    if _may_wrap_below_zero(site, node):
        return False
    match node:
        case ast.Constant(int(value)):
            return value >= 0
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.FloorDiv(), right):
            return is_never_negative(site, left, defined) and is_never_negative(site, right, defined)
        case ast.BinOp(_, ast.Mod(), divisor) | ast.Call(_, [divisor, _]) if _is_remainder(site, node):
            is_positive = facts.always(divisor, lambda value: value.is_number and value.plain > 0)
            return is_positive and (not facts.follows_data(divisor) or is_never_negative(site, divisor, defined))
        case ast.Call(ast.Attribute(_, "bit_length")):
            return True
        case ast.Call(_, [operand]) if site.calls(node, int, math.ceil, math.floor):
            return is_never_negative(site, operand, defined)
        case ast.Call(_, [operand]) if site.calls(node, math.log2):
            return facts.is_a(operand, int)
        case ast.Call(_, operands) if site.calls(node, max, torch.sym_max):
            return any(is_never_negative(site, each, defined) for each in operands)
        case ast.Subscript(owner):
            return facts.is_a(owner, torch.Size)
    counted = site.operation(node, "sum")
    is_count = counted is not None and facts.dtype(counted.args[0]) == torch.bool
    return is_count or site.calls(node, len, abs) or bool(site.operation(node, "numel", "size"))


def _may_wrap_below_zero(site: Site, node: ast.expr) -> bool:
    """Tell whether it computes in a narrow signed dtype. In int8, `abs(-128)` and `100 + 100` are negative."""
    if site.calls(node, abs):
        narrow = {numpy.int8, numpy.int16, numpy.int32, torch.int8, torch.int16, torch.int32}
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
        narrow = {numpy.int8, numpy.int16, torch.int8, torch.int16}
    else:
        return False
    return any((value.dtype if value.is_tensor else value.type) in narrow for value in site.facts.values(node))


def _is_remainder(site: Site, node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) or site.calls_helper(node, "_padding_to")


def reachable_stop(site: Site, bounds: list[ast.expr], codes: list[str]) -> str:
    """Return a stop for `torch.arange`, which raises where a range is empty because it stops before its start."""
    start, stop, step = ["0", *codes, "1"] if len(codes) == 1 else [*codes, "1"][:3]
    if step.removeprefix("-").isdigit():
        pick = "torch.sym_min" if step.startswith("-") else "torch.sym_max"
    else:
        pick = f"(torch.sym_max if {atom(step)} > 0 else torch.sym_min)"
    rises = start == "0" and pick == "torch.sym_max"
    is_safe = rises and is_never_negative(site, bounds[len(bounds) > 1], lambda each: definition(site, each))
    return stop if is_safe else f"{pick}({stop}, {start})"


def definition(site: Site, node: ast.expr, at: ast.stmt | None = None) -> ast.expr:
    """Return what a variable was last given, if computing that again gives the same; else the node itself.

    `at` is the statement before which to look, by default the node's own.
    """
    if not isinstance(node, ast.Name):
        return node
    start = at or site.statement_of(node)
    # What the use's own statement binds comes too late to matter, unless a loop brings it round.
    since: list[ast.AST] = [each for each in site.header(start) if isinstance(each, ast.NamedExpr)]
    for outer in (each for each in site.ancestors(start) if isinstance(each, ast.stmt) and each is not site.function):
        if isinstance(outer, ast.While) or (outer is not start and isinstance(outer, ast.For | ast.Try)):
            since.append(outer)
        elif outer is not start:
            since += site.header(outer)
        siblings = site.siblings(outer)
        for earlier in reversed(siblings[: siblings.index(outer)]):
            match earlier:
                case ast.Assign([ast.Name(node.id)], value):
                    return node if node.id in read(value) or is_stale(site, value, since, node.id) else value
            since.append(earlier)
    return node


def is_stale(site: Site, value: ast.expr, since: list[ast.AST], name: str = "") -> bool:
    """Tell whether the code `since` may change what the value comes to, or the variable `name` that holds it."""
    is_changed = bool(_changed(site, since) & {name, *read(value)})
    return is_changed or is_overwritten(site, name, value, since) or _may_differ(site, value, since)


def is_overwritten(site: Site, name: str, value: ast.expr, since: list[ast.AST]) -> bool:
    """Tell whether a function or a view has since written to the variable's tensor, or to one that went into it."""
    uses = (use for each in read(value) for use in uses_of_values(site, each, value))
    tensors = {use.id for use in uses if site.facts.is_tensor(use) and not site.calls(site.parents[use], len)}
    if not (tensors := tensors | ({name} if site.facts.is_tensor(value) else set())):
        return False
    shared = sharing_memory(tensors, site.function.body, site.facts)
    roots = (root_name(each) for node in own_nodes(since) for each in changed_by(node, site.facts, shared))
    return any(each and each.id in shared for each in roots)


def _may_differ(site: Site, value: ast.expr, since: list[ast.AST]) -> bool:
    """Tell whether the value has an effect, or reads a container or a field that an alias or a helper has changed."""
    parts, facts = [*ast.walk(value)], site.facts
    is_held = any(
        facts.is_a(x, list | dict | set) or (isinstance(x, ast.Attribute) and facts.is_number(x)) for x in parts
    )
    return has_side_effect(site, value) or bool(is_held and changed_under(site, [value], since))


def _changed(site: Site, code: list[ast.AST]) -> set[str]:
    """Return the variables that the code binds, or whose objects it may change."""
    names = {*bound(code), *rebound_by_calls(site, own_nodes(code))}
    for node in own_nodes(code):
        match node:
            case ast.Subscript(ast.Name(name), ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.Attribute(ast.Name(name), ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.Call(ast.Attribute(ast.Name(name) as owner, method) as callee) if name in site.local_names:
                only_reads = site.facts.is_a(owner, torch.Tensor | int | float | tuple) and not method.endswith("_")
                if not only_reads and not site.facts.is_a(callee, torch.nn.Module):
                    names.add(name)
    return names
