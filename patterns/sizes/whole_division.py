from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterator

import numpy
import sympy
import torch

from autofix.patterns.integers.digits import needs_digits
from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.integers.signs import definition, is_never_negative
from autofix.patterns.order import has_side_effect
from autofix.patterns.sizes.runtime_arithmetic import _same_padding
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom

_UP, _DOWN = (math.ceil, numpy.ceil), (math.floor, numpy.floor)
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class WholeDivision(Pattern):
    """A quotient of sizes that is rounded, or tested with `is_integer()`, is computed in integers.

    Export can prove little about a size that went through a float, and `torch.cond` takes no float from outside. The
    amount of "same" padding, `max((ceil(n / stride) - 1) * stride + kernel - n, 0)`, also loses its `max` where the
    kernel covers the stride, so that the sizes of stacked layers stay simple.

    Why it is right: below 2**53, the float nearest to a quotient of integers rounds to the same integer as the quotient
    does, and is whole only if that is. An integer from a tensor, such as a timestamp, may be larger, and keeps its
    float division. `ceil(n / stride) * stride - n` is never negative.
    """

    name = "whole-division"
    rank = 52
    works_at_source = True
    examples = (
        Example(
            """
            def forward(self, x):
                blocks = x.shape[0] / 4
                if blocks.is_integer():
                    return x
                return x * math.ceil(blocks)
            """,
            "torch.randn(9, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x if (x.shape[0] / 0.3).is_integer() else -x
            """,
            "torch.randn(9, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            blocks = x.shape[0] / 4
            return _cond(x.shape[0] % 4 == 0, lambda: x, lambda: x * ((x.shape[0] + 4 - 1) // 4))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        is_in_the_way = "TrueDiv" in str(site.obstacle.condition)
        if not is_in_the_way and "is_integer" not in ast.unparse(site.statement):
            return
        new: dict[ast.AST, str] = {call: code for call in site.everywhere(ast.Call) if (code := _whole(site, call))}
        paddings = {call: code for call in site.everywhere(ast.Call) if (code := _padding(site, call))}
        new = {call: code for call, code in new.items() if paddings.keys().isdisjoint(site.ancestors(call))} | paddings
        alone = (call for call in new if isinstance(site.parents[call], ast.stmt) and new[call].startswith("("))
        new |= {call: ast.unparse(ast.parse(new[call])) for call in alone}  # without the outer parentheses
        if new:
            yield site.edit(f"`{ast.unparse(next(iter(new)))}` is computed in integers").replace_all(new)


def _whole(site: Site, call: ast.Call) -> str | None:
    match call:
        case ast.Call(ast.Attribute(owner, "is_integer"), []) if parts := _quotient(site, owner):
            is_test = getattr(site.parents[call], "test", None) is call
            return "{} % {} == 0".format(*parts) if is_test else "({} % {} == 0)".format(*parts)
        case ast.Call(ast.Attribute(owner, "is_integer"), []) if _is_wide(site, owner):
            return f"(torch.sym_int({site.code(owner)}) == {site.atom(owner)})"
        case ast.Call(_, [ast.Call(_, [operand]) as inner]) if site.calls(call, int) and site.calls(
            inner, *_UP, *_DOWN
        ):
            call = inner
        case ast.Call(_, [operand]) if site.calls(call, math.ceil, math.floor):
            pass
        case _:
            return None
    added = ""
    match definition(site, operand):
        case ast.BinOp(ast.BinOp(_, ast.Div()) as operand, ast.Add() | ast.Sub() as sign, whole):
            if not site.facts.is_a(whole, int):
                return None
            added = f" {'+' if isinstance(sign, ast.Add) else '-'} {site.atom(whole)}"
    if not (parts := _quotient(site, operand)):
        return None
    if site.calls(call, *_DOWN):
        return "({} // {}{})".format(*parts, added)
    is_positive = _is_positive(site, definition(site, operand).right)  # type: ignore[attr-defined]
    return ("(({0} + {1} - 1) // {1}{2})" if is_positive else "(-(-{0} // {1}){2})").format(*parts, added)


def _is_positive(site: Site, divisor: ast.expr) -> bool:
    if site.facts.is_static(divisor):
        return site.facts.always(divisor, lambda value: value.plain > 0)
    return is_never_negative(site, divisor, lambda each: definition(site, each))  # the original raises on 0


def _padding(site: Site, call: ast.Call) -> str | None:
    """Return the helper's call for any spelling of `max(ceil(n / stride) * stride - n + overlap, 0)`."""
    amounts = [each for each in call.args if ast.unparse(each) != "0"]
    if not site.calls(call, max, torch.sym_max) or (len(call.args), len(amounts)) != (2, 1):
        return None
    gaps: list[sympy.Expr] = []
    leaves: dict[str, ast.expr] = {}

    def polynomial(node: ast.expr) -> sympy.Expr:
        value = definition(site, node)
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](polynomial(node.left), polynomial(node.right))
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return sympy.Integer(node.value)
        if site.calls(value, math.ceil) and (parts := _quotient(site, value.args[0])):
            quotient = value.args[0]
            if isinstance(quotient, ast.BinOp) and _is_positive(site, quotient.right):
                gaps.append(sympy.Dummy() * polynomial(quotient.right) - polynomial(quotient.left))
                operands.extend(parts)
                return gaps[-1].atoms(sympy.Dummy).pop()
        leaves[site.atom(node)] = node
        return sympy.Symbol(site.atom(node))

    operands: list[str] = []
    overlap = sympy.expand(polynomial(amounts[0]) - sum(gaps))
    used = [leaves.get(str(symbol)) for symbol in overlap.free_symbols]
    if len(gaps) != 1 or not all(each and site.facts.is_a(each, int) and site.facts.is_static(each) for each in used):
        return None
    return f"{site.helper(_same_padding)}({', '.join(operands)}, {ast.unparse(ast.parse(str(overlap)))})"


def _sides(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return both integers, if the value is the quotient of two that are not both constant."""
    value = definition(site, node)
    if not isinstance(value, ast.BinOp) or not isinstance(value.op, ast.Div) or site.facts.is_static(value):
        return []
    if has_side_effect(site, value):  # a side may be written twice
        return []
    sides = [x.args[0] if site.calls(x, float, torch.sym_float) else x for x in (value.left, value.right)]
    return sides if all(site.facts.is_a(side, int) and kinds_of(site, side) == {int} for side in sides) else []


def _is_wide(site: Site, node: ast.expr) -> bool:
    return any(site.facts.follows_data(side) and needs_digits(site, side) for side in _sides(site, node))


def _quotient(site: Site, node: ast.expr) -> list[str]:
    """Return the code of both integers, unless the float that they give may round otherwise."""
    return [] if _is_wide(site, node) else [atom(site.code(side)) for side in _sides(site, node)]
