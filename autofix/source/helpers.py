"""Cuts the helpers that a patch copies into a file down to what that file needs.

A helper's template marks optional code with tests of `NEEDS.feature`. A parameter that no call passes is replaced by
its default. Tests that are then constant go, with the code that they skip.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import libcst as cst
import libcst.matchers as m

_UNKNOWN = object()
_CONSTANT_NODES = (ast.Expression, ast.Constant, ast.Compare, ast.UnaryOp, ast.Tuple, ast.cmpop, ast.unaryop, ast.Load)


class _EveryFeature:
    def __getattr__(self, feature: str) -> bool:
        return True


NEEDS = _EveryFeature()


def used_helpers(templates: Mapping[str, str], tree: ast.Module, needs: frozenset[str]) -> dict[str, str]:
    """Return the code of each helper that the file calls, directly or through another."""
    users: list[ast.AST] = [node for node in tree.body if getattr(node, "name", None) not in templates]
    found: dict[str, str] = {}
    # A template stands after those that it calls, so each one's callers are known by its turn.
    for name, template in reversed(templates.items()):
        nodes = [node for user in users for node in ast.walk(user)]
        if mentions := [node for node in nodes if isinstance(node, ast.Name) and node.id == name]:
            calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in mentions]
            unused = _unpassed(template, calls) if len(calls) == len(mentions) else frozenset()
            found[name] = specialised(template, unused, needs)
            users.append(ast.parse(found[name]))
    return dict(reversed(found.items()))


def features_of(function: ast.FunctionDef, template: str) -> frozenset[str] | None:
    """Return the features with which the template gives this function, or None if it never does."""
    kept = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    unused, features = frozenset(_optional(template).keys() - kept), sorted({*re.findall(r"NEEDS\.(\w+)", template)})
    for count in range(len(features) + 1):
        for needs in map(frozenset, itertools.combinations(features, count)):
            if ast.dump(ast.parse(specialised(template, unused, needs)).body[0]) == ast.dump(function):
                return needs
    return None


def _signature(template: str) -> ast.arguments:
    function = ast.parse(template).body[0]
    assert isinstance(function, ast.FunctionDef)
    return function.args


@functools.cache
def _optional(template: str) -> dict[str, str]:
    """Return the default of each parameter that has one and is never rebound."""
    given, nodes = _signature(template), list(ast.walk(ast.parse(template)))
    pairs = [*zip(given.args[::-1], given.defaults[::-1]), *zip(given.kwonlyargs, given.kw_defaults)]
    defaults = {each.arg: ast.unparse(default).replace("'", '"') for each, default in pairs if default}
    defaults |= {given.vararg.arg: "()"} if given.vararg else {}
    bindings = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    bindings += [node.arg for node in nodes if isinstance(node, ast.arg)]
    return {name: code for name, code in defaults.items() if bindings.count(name) == 1}


def _unpassed(template: str, calls: list[ast.Call]) -> frozenset[str]:
    given = _signature(template)
    positional = [each.arg for each in [*given.args, *filter(None, [given.vararg])]]
    unused = set(_optional(template))
    for call in calls:
        if any(each.arg is None for each in call.keywords):
            return frozenset()
        is_spread = any(isinstance(each, ast.Starred) for each in call.args)
        unused -= {*(positional if is_spread else positional[: len(call.args)]), *(each.arg for each in call.keywords)}
    return frozenset(unused)


@functools.lru_cache(maxsize=512)
def specialised(template: str, unused: frozenset[str], needs: frozenset[str]) -> str:
    if not unused and "NEEDS" not in template:
        return template
    defaults = {name: code for name, code in _optional(template).items() if name in unused}
    return cst.parse_module(template).visit(_Folder(defaults, needs)).code


def _value(node: cst.CSTNode) -> Any:
    tree = ast.parse(f"({cst.Module([]).code_for_node(node)})", mode="eval")
    is_constant = all(isinstance(each, _CONSTANT_NODES) for each in ast.walk(tree))
    return eval(ast.unparse(tree).replace(" is not ", " != ").replace(" is ", " == ")) if is_constant else _UNKNOWN


def _is_empty_spread(item: Any) -> bool:
    return m.matches(item, m.Arg(m.Tuple([]), star="*") | m.StarredElement(m.Tuple([])))


def _closed_up(items: list[Any], before: Any) -> list[Any]:
    """Give the last item the comma that the last one had before some were dropped."""
    return [*items[:-1], items[-1].with_changes(comma=before[-1].comma)] if items else []


class _Folder(cst.CSTTransformer):
    def __init__(self, defaults: Mapping[str, str], needs: frozenset[str]) -> None:
        self._defaults, self._needs = defaults, needs

    def leave_Name(self, old: cst.Name, new: cst.Name) -> Any:
        return cst.parse_expression(self._defaults[new.value]) if new.value in self._defaults else new

    def leave_Attribute(self, old: cst.Attribute, new: cst.Attribute) -> Any:
        is_feature = m.matches(old.value, m.Name("NEEDS"))
        return cst.Name(str(old.attr.value in self._needs)) if is_feature else new.with_changes(attr=old.attr)

    def visit_Parameters(self, node: cst.Parameters) -> bool:
        return False

    def leave_Parameters(self, old: cst.Parameters, new: cst.Parameters) -> Any:
        def kept(parameters: Any) -> Iterator[cst.Param]:
            named = (each for each in parameters if isinstance(each, cst.Param))
            return (
                each.with_changes(comma=cst.MaybeSentinel.DEFAULT)
                for each in named
                if each.name.value not in self._defaults
            )

        if not any(name.value in self._defaults for name in m.findall(old, m.Name())):  # type: ignore[attr-defined]
            return old
        star = next(kept([old.star_arg]), cst.MaybeSentinel.DEFAULT)
        return old.with_changes(params=[*kept(old.params)], star_arg=star, kwonly_params=[*kept(old.kwonly_params)])

    def visit_Arg(self, node: cst.Arg) -> bool:
        return False

    def leave_Arg(self, old: cst.Arg, new: cst.Arg) -> Any:
        return old.with_changes(value=old.value.visit(self))

    def leave_Call(self, old: cst.Call, new: cst.Call) -> Any:
        def is_handed_on(argument: cst.Arg) -> bool:
            """`start=start` for another helper, which has the same default."""
            name = argument.keyword.value if argument.keyword else ""
            is_helper = isinstance(old.func, cst.Name) and old.func.value.startswith("_")
            return is_helper and name in self._defaults and m.matches(argument.value, m.Name(name))

        kept = [b for a, b in zip(old.args, new.args) if not is_handed_on(a) and not _is_empty_spread(b)]
        return new.with_changes(args=_closed_up(kept, new.args))

    def leave_IfExp(self, old: cst.IfExp, new: cst.IfExp) -> Any:
        if (test := _value(new.test)) is _UNKNOWN:
            return new
        chosen = new.body if test else new.orelse
        return chosen.with_changes(lpar=[*new.lpar, *chosen.lpar], rpar=[*chosen.rpar, *new.rpar])

    def leave_BooleanOperation(self, old: cst.BooleanOperation, new: cst.BooleanOperation) -> Any:
        """Templates use `and` and `or` with a constant only for their truth."""
        is_and, left, right = isinstance(new.operator, cst.And), _value(new.left), _value(new.right)
        if left is not _UNKNOWN:
            chosen = new.right if bool(left) == is_and else new.left
        elif right is not _UNKNOWN and bool(right) == is_and:
            chosen = new.left
        else:
            return new
        return chosen.with_changes(lpar=new.lpar, rpar=new.rpar) if new.lpar or m.matches(chosen, _BARE) else chosen

    def leave_If(self, old: cst.If, new: cst.If) -> Any:
        if (test := _value(new.test)) is _UNKNOWN:
            return new
        if not test and isinstance(new.orelse, cst.If):
            return new.orelse
        chosen: Any = new.body if test else new.orelse and new.orelse.body
        if not chosen:
            return cst.RemoveFromParent()
        first, *rest = chosen.body
        return cst.FlattenSentinel([first.with_changes(leading_lines=[*new.leading_lines, *first.leading_lines]), *rest])

    def leave_IndentedBlock(self, old: cst.IndentedBlock, new: cst.IndentedBlock) -> Any:
        returns = [m.matches(each, m.SimpleStatementLine([m.Return()])) for each in new.body]
        return new.with_changes(body=new.body[: returns.index(True) + 1]) if any(returns) else new


_BARE = m.Call() | m.Name() | m.Comparison()
