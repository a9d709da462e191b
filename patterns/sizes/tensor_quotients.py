"""Finds `torch.div` of two Python integers, whose result is a tensor that export cannot relate to its operands."""

from __future__ import annotations

import ast

import torch

from autofix.patterns.sizes import runtime_arithmetic
from autofix.rewrite.site import Site, atom

_TAKING_SIZES = ("view", "reshape", "expand", "repeat", "new_zeros", "new_ones", "new_empty")


def integer_quotient(site: Site, call: ast.Call, inner: dict[ast.expr, str]) -> str | None:
    """Return the quotient as a Python integer, if nothing that reads it can tell that from a tensor."""
    match call:
        case ast.Call(_, [left, right], [ast.keyword("rounding_mode", ast.Constant("floor" | "trunc" as mode))]) if (
            site.calls(call, torch.div) and site.facts.is_a(left, int) and site.facts.is_a(right, int)
        ):
            if _is_only_a_size(site, call, set()):
                first, second = site.code(left, inner), site.code(right, inner)
                if mode == "floor":
                    return f"({atom(first)} // {atom(second)})"
                return f"{site.helper(runtime_arithmetic._truncated)}({first}, {second})"
    return None


def _is_only_a_size(site: Site, node: ast.AST, seen: set[str], is_listed: bool = False) -> bool:
    match parent := site.parents[node]:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right) if not is_listed:
            return site.facts.is_a(right if node is left else left, int) and _is_only_a_size(site, parent, seen)
        case ast.Tuple() | ast.List():
            return _is_only_a_size(site, parent, seen, is_listed=True)
        case ast.Call(ast.Attribute(owner, method), arguments):
            return node in arguments and method in _TAKING_SIZES and site.facts.is_tensor(owner)
        case ast.keyword("size"):
            function = getattr(site.parents[parent], "func", None)
            return isinstance(function, ast.Attribute) and site.facts.is_tensor(function.value)
        case ast.Assign([ast.Name(name)]) if name not in seen:
            uses = [each for each in site.parents if isinstance(each, ast.Name) and each.id == name]
            return not any(isinstance(each, ast.Global | ast.Nonlocal) for each in site.parents) and all(
                _is_only_a_size(site, each, seen | {name}, is_listed)
                if isinstance(each.ctx, ast.Load)
                else not isinstance(site.parents[each], ast.AugAssign)
                for each in uses
            )
    return False
