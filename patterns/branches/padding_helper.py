"""Reads a helper such as `pad_to_multiple`, to show that it returns its tensor as it is where a remainder is 0."""

from __future__ import annotations

import ast
import builtins
import copy

import torch

from autofix.analysis.names import bound, parameters, read, same
from autofix.analysis.purity import first_effect, resolver
from autofix.patterns.ragged.inline_call import definition_of
from autofix.rewrite.site import Site


def pads_by_nothing(site: Site, call: ast.Call, tensor: str, remainder: ast.expr | None) -> bool:
    """Tell whether, under export, the call only pads the variable `tensor`, and by 0 where the remainder is 0."""
    callee = definition_of(site, call)
    if not (isinstance(remainder, ast.BinOp) and isinstance(remainder.op, ast.Mod)) or callee is None:
        return False
    is_plain = not callee.decorator_list and all(not isinstance(x, ast.Starred) for x in call.args)
    if not is_plain or callee not in site.source.functions.values():
        return False
    owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    given = dict(zip(parameters(callee), [*owner, *call.args])) | {each.arg or "": each.value for each in call.keywords}
    return _Reading(site, callee, given, tensor, remainder).returns_it(callee.body)


class _Reading:
    def __init__(
        self, site: Site, callee: ast.FunctionDef, given: dict[str, ast.expr], tensor: str, remainder: ast.BinOp
    ) -> None:
        self._site, self._tensor, self._own = site, tensor, {*parameters(callee), *bound(callee.body)}
        self._resolve = resolver({**vars(builtins), **site.globals} | dict.fromkeys(self._own))
        self._values = given
        """What each variable holds, in the caller's terms."""
        self._zeros: set[str] = set()
        """The variables that hold 0, or lists and tuples of nothing else."""
        self._checks: set[str] = set()
        """The functions from empty-shortcut, which hand on their argument."""
        n, k = (f"({ast.unparse(each)})" for each in (remainder.left, remainder.right))
        forms = (f"-{n} % {k}", f"({k} - {n}) % {k}", f"({k} - {n} % {k}) % {k}", f"_padding_to({k}, {n})")
        self._amounts = [ast.parse(form, mode="eval").body for form in forms]

    def returns_it(self, body: list[ast.stmt]) -> bool:
        for statement in body:
            match statement:
                case ast.Return(ast.expr() as value):
                    return self._is_it(value)
                case ast.Expr(ast.Constant()) | ast.FunctionDef():
                    pass
                case ast.If(ast.BoolOp(ast.And(), [ast.UnaryOp(ast.Not(), first), *_]), _, []) if (
                    ast.unparse(first) == self._site.suite.target.tracing_test
                ):
                    pass
                case ast.If(test, [ast.Return(ast.expr() as value)], []) if self._is_it(value) and self._is_pure(test):
                    pass
                case ast.Assign([ast.Name(name)], value) if self._site.calls_helper(value, "_covering"):
                    self._checks.add(name)
                case ast.Assign([ast.Name(name)], value) if self._is_zero(value) or self._is_pure(value):
                    self._bind(name, value)
                case ast.Assign([ast.Subscript(ast.Name(name), index)], value) if name in self._zeros:
                    if not (self._is_zero(value) and self._is_pure(index)):
                        return False
                case _:
                    return False
        return False

    def _is_pure(self, node: ast.expr) -> bool:
        return first_effect(node, self._resolve, lambda _: False) is None

    def _bind(self, name: str, value: ast.expr) -> None:
        known = ast.Name(self._tensor) if self._is_it(value) else self._in_callers_terms(value)
        self._zeros = self._zeros | {name} if self._is_zero(value) else self._zeros - {name}
        self._values = {k: v for k, v in (self._values | {name: known}).items() if v is not None}

    def _in_callers_terms(self, node: ast.expr) -> ast.expr | None:
        if not self._own.intersection(read(node)) <= self._values.keys():
            return None
        values = self._values

        class Replace(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return values.get(node.id, node)

        return Replace().visit(copy.deepcopy(node))

    def _is_it(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Name(name), [operand]) if name in self._checks:
                return self._is_it(operand)
            case ast.Call(function, [operand, *rest], keywords) if self._resolve(function) is torch.nn.functional.pad:
                amounts = [*rest[:1], *(each.value for each in keywords if each.arg == "pad")]
                others = [each for each in (*rest, *(each.value for each in keywords)) if each not in amounts]
                return self._is_it(operand) and any(map(self._is_zero, amounts)) and all(map(self._is_pure, others))
        return same(self._in_callers_terms(node), ast.Name(self._tensor))

    def _is_zero(self, node: ast.expr) -> bool:
        match node:
            case ast.Constant(value):
                return value == 0
            case ast.Name(name) if name in self._zeros:
                return True
            case ast.List(parts) | ast.Tuple(parts):
                return all(map(self._is_zero, parts))
            case ast.BinOp(ast.List() | ast.Tuple() as parts, ast.Mult(), other) | ast.Subscript(parts, other):
                return self._is_zero(parts) and self._is_pure(other)
            case ast.BinOp(left, ast.Add(), right):
                return self._is_zero(left) and self._is_zero(right)
            case ast.Call(function, parts, []) if self._resolve(function) in (sum, tuple, list, reversed):
                return all(map(self._is_zero, parts))
        return any(same(self._in_callers_terms(node), amount) for amount in self._amounts)
