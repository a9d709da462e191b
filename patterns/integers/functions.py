"""Tells whether a function of the model's may be given a tensor of integers in place of each of them."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autofix.analysis.names import parameters
from autofix.analysis.purity import MOST_DEPTH, Resolve, definition
from autofix.patterns.integers.magnitudes import INT64_BITS, combined

_PLAIN_NODES = (
    ast.Module, ast.Expr, ast.Assign, ast.Return, ast.Name, ast.Attribute, ast.expr_context, ast.keyword, ast.BinOp,
    ast.UnaryOp, ast.USub, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod,
)  # fmt: skip


class Number(NamedTuple):
    bits: int
    setting: int | None = None
    """Its value, if no input changes that."""


_ANY = Number(INT64_BITS)


def is_integer_arithmetic(function: Any, depth: int = 0) -> bool:
    """Tell whether it gives, for a tensor of integers that stay within int64, its result for each."""
    if depth >= MOST_DEPTH or (found := definition(function)) is None:
        return False
    for node in ast.walk(ast.Module(found[0].body, [])):
        is_constant = isinstance(node, ast.Constant) and not isinstance(node.value, float)
        is_helper = isinstance(node, ast.Call) and is_integer_arithmetic(found[1](node.func), depth + 1)
        if not (is_constant or is_helper or isinstance(node, _PLAIN_NODES)):
            return False
    return True


class Magnitudes:
    """Follows numbers through such a function."""

    def __init__(self) -> None:
        self.divides_wrapped = False
        """Whether it divides a number that may have passed int64."""
        self.may_divide_by_0 = False

    def of_call(self, function: Any, operands: Sequence[Number], keywords: Mapping[Any, Number]) -> Number:
        node, resolve = definition(function)  # type: ignore[misc]
        names = parameters(node)[inspect.ismethod(function) or not inspect.isroutine(function) :]
        defaults = zip(node.args.args[::-1], node.args.defaults[::-1])
        known = {each.arg: self._of(value, {}, resolve) for each, value in defaults}
        known |= {**dict(zip(names, operands)), **keywords}
        for statement in node.body:
            match statement:
                case ast.Assign(targets, value):
                    known |= dict.fromkeys(map(ast.unparse, targets), self._of(value, known, resolve))
                case ast.Return(ast.expr() as value):
                    return self._of(value, known, resolve)
        return _ANY

    def _of(self, node: ast.expr, known: Mapping[str, Number], resolve: Resolve) -> Number:
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in known:
                return known[ast.unparse(node)]
            case ast.UnaryOp(_, operand):
                return self._of(operand, known, resolve)
            case ast.Call(callee, operands, keywords):
                named = {each.arg: self._of(each.value, known, resolve) for each in keywords}
                return self.of_call(resolve(callee), [self._of(each, known, resolve) for each in operands], named)
            case ast.BinOp(left, op, right):
                first, second = self._of(left, known, resolve), self._of(right, known, resolve)
                if isinstance(op, ast.FloorDiv | ast.Mod):
                    self.divides_wrapped |= max(first.bits, second.bits) > INT64_BITS
                    self.may_divide_by_0 |= not second.setting
                if isinstance(op, ast.FloorDiv) and second.setting:
                    return Number(max(first.bits - second.bits + 1, 1))
                return Number(combined(op, first.bits, second.bits, right) or 0)
        value = node.value if isinstance(node, ast.Constant) else resolve(node)
        return Number(value.bit_length(), value) if isinstance(value, int) else _ANY
