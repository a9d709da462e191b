"""Reads what an integer was computed from, and whether it can be negative."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable

import torch

from autofix.analysis.names import bound, own_nodes, parameters, read
from autofix.patterns.sizes.runtime import _padding_to
from autofix.rewrite.site import Site

Defined = Callable[[ast.expr], ast.expr | None]
"""Gives the expression that a variable holds, if that is known, and any other expression as it is."""


def is_never_negative(site: Site, number: ast.expr, defined: Defined) -> bool:
    facts, node = site.facts, defined(number) or number
    match node:
        case ast.Constant(int(value)):
            return value >= 0
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.FloorDiv(), right):
            return is_never_negative(site, left, defined) and is_never_negative(site, right, defined)
        case ast.BinOp(_, ast.Mod(), divisor) | ast.Call(ast.Name(_padding_to.__name__), [divisor, _]):
            return facts.always(divisor, lambda value: value.is_number and value.plain > 0)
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


def definition(site: Site, node: ast.expr) -> ast.expr:
    """Return what a variable was given, if nothing that this reads is bound again before the use."""
    name = node.id if isinstance(node, ast.Name) and node.id not in parameters(site.function) else ""
    binding = [each for each in site.function.body if name in bound(each)]
    if len(binding) != 1 or not isinstance(found := binding[0], ast.Assign) or ast.unparse(found.targets[0]) != name:
        return node
    start, use = site.function.body.index(found), site.statement_of(node)
    between = [each for each in site.function.body[start:] if each.lineno <= use.lineno]
    # What the use's own statement binds comes too late to matter, unless a loop brings it round.
    is_in_loop = any(isinstance(each, ast.For | ast.While) for each in site.ancestors(use))
    earlier = (
        between if is_in_loop else [x for x in own_nodes(between) if isinstance(x, ast.Name) and x.lineno < use.lineno]
    )
    return node if {*bound(earlier)} & {*read(found.value)} else found.value
