"""Merges two branches that differ only in having `k` or `n % k` into one formula."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from autofix.analysis.names import bound, loads, nodes_of, read, same
from autofix.patterns.integers.signs import definition
from autofix.patterns.order import is_repeatable
from autofix.rewrite.site import Site


def one_formula(site: Site, branch: ast.If | ast.IfExp) -> str | None:
    """Return the code of the branch for a remainder, if the other is the same with the divisor in its place."""
    match branch.test:
        case ast.Compare(rest, [ast.Eq()], [ast.Constant(0)]) | ast.UnaryOp(ast.Not(), rest):
            even, uneven = branch.body, branch.orelse
        case ast.Compare(rest, [ast.NotEq()], [ast.Constant(0)]) | rest:
            uneven, even = branch.body, branch.orelse
    remainder, first, kept = definition(site, rest), _formula(even), _formula(uneven)
    if not (isinstance(remainder, ast.BinOp) and isinstance(remainder.op, ast.Mod) and first and kept):
        return None
    uses = [each for each in ast.walk(kept) if same(each, rest) or same(each, remainder)]
    is_whole = all(site.facts.is_a(each, int) for each in (remainder.left, remainder.right))
    if not (
        is_whole and is_repeatable(site, remainder) and is_repeatable(site, kept) and {*loads(uses)} <= {*loads(kept)}
    ):
        return None
    inner = (each.arg for each in ast.walk(kept) if isinstance(each, ast.arg))
    if {*read(remainder)} & {*bound(x for x in ast.walk(kept) if isinstance(x, ast.Name)), *inner}:
        return None  # a comprehension or lambda hides a variable that the remainder came from
    size, step = site.atom(remainder.left), site.atom(remainder.right)

    def with_remainder(code: Callable[[Any], str]) -> str:
        new = {each: code(each) for each in uses}
        return site.code(uneven, new) if isinstance(uneven, ast.expr) else site.block(uneven, new)

    is_alike = same(nodes_of(even)[0], ast.parse(with_remainder(lambda _: step)))
    return with_remainder(lambda use: _grouped(site, use, f"{step} - -{size} % {step}")) if is_alike else None


def _formula(branch: ast.expr | list[ast.stmt]) -> ast.expr | None:
    match branch:
        case [ast.Assign(_, value) | ast.Return(value)] | (ast.expr() as value):
            return value
    return None


def _grouped(site: Site, node: ast.expr, code: str) -> str:
    start, end = site.source.span(node)
    return code if site.source.text[start - 1] + site.source.text[end : end + 1] == "()" else f"({code})"
