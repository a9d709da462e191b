"""Tells where a Python integer that a loop carries may not fit the int64 or float64 that holds it in a program."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import assigned_values, own_nodes, read
from autofix.patterns.integers.digits import rounded_option
from autofix.patterns.integers.magnitudes import INT64_BITS, bits, shows_wrapping
from autofix.rewrite.site import Site

_GROWING = ast.Mult | ast.Pow | ast.LShift


def multiplied(site: Site, loop: ast.For | ast.While, carried: list[str]) -> Iterator[str]:
    """Yield each integer that is multiplied in every iteration, with no remainder, `min` or test to bound it."""
    nodes = list(own_nodes(loop.body))
    tested = read([each.test for each in (loop, *nodes) if isinstance(each, ast.If | ast.While)])
    for name in (each for each in carried if each not in tested):
        grows = any(
            isinstance(each.op, _GROWING) and ast.unparse(each.target) == name
            for each in nodes
            if isinstance(each, ast.AugAssign) and bits(site, each.value) > 1
        ) or any(_multiplies(site, value, name) for value in assigned_values(loop.body, name))
        if grows and any(site.facts.is_a(use, int) and shows_wrapping(site, use) for use in site.reads_of(name)):
            yield name


def _multiplies(site: Site, value: ast.expr, name: str) -> bool:
    match value:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.BitOr() | ast.BitXor(), right):
            return _multiplies(site, left, name) or _multiplies(site, right, name)
    is_product = isinstance(value, ast.BinOp) and isinstance(value.op, _GROWING)
    return is_product and name in read(value) and bits(site, value) > INT64_BITS


def rounded(site: Site, carried: list[str]) -> Iterator[str]:
    """Yield a doubt for each variable that holds both floats and integers whose digits matter."""
    for name in carried:
        values = assigned_values(site.function.body, name)
        doubts = (rounded_option(site, use, values) for use in site.reads_of(name))
        yield from [*filter(None, doubts)][:1]
