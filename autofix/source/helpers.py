"""Cuts the helpers that a patch copies into a file down to what that file needs.

A helper's template marks optional code with tests of `NEEDS.feature`. A parameter that no call passes is replaced by
its default. If the need "NAME is set" says that a parameter is never passed as None, and every call passes it, then
it is not None. Tests that are then constant go, with the code that they skip.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import libcst as cst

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
    for name, template in reversed([*templates.items()]):
        nodes = [node for user in users for node in ast.walk(user)]
        if any(isinstance(node, ast.Name) and node.id == name for node in nodes):
            template = specialised(template, frozenset(), needs)
            nodes += ast.walk(ast.parse(template))  # it may call itself
            mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
            calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in mentions]
            unused = _unpassed(template, calls) if len(calls) == len(mentions) else frozenset()
            is_direct = len(calls) == len(mentions) and not any(name in code for code in found.values())
            found[name] = specialised(
                template, unused, needs | _always_passed(template, calls if is_direct else [], needs)
            )
            users.append(ast.parse(found[name]))
    return dict(reversed(found.items()))


def features_of(function: ast.FunctionDef, template: str) -> frozenset[str] | None:
    """Return the features with which the template gives this function, or None if it never does."""
    kept = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    features = sorted({*re.findall(r"NEEDS\.(\w+)", template)})
    features += [f"{name} is given" for name in kept if re.search(rf"\b{name} is (not )?None", template)]
    for count in range(len(features) + 1):
        for needs in map(frozenset, itertools.combinations(features, count)):
            code = specialised(template, frozenset(), needs)
            if ast.dump(
                ast.parse(specialised(code, frozenset(_optional(code).keys() - kept), needs)).body[0]
            ) == ast.dump(function):
                return frozenset(filter(str.isidentifier, needs))
    return None


def _signature(template: str) -> ast.arguments:
    function = ast.parse(template).body[0]
    assert isinstance(function, ast.FunctionDef)
    return function.args


@functools.cache
def _optional(template: str) -> dict[str, str]:
    """Return the default of each parameter that would keep it, and would leave no `x[:0]` or `x + 0`."""
    given, nodes = _signature(template), list(ast.walk(ast.parse(template)))
    pairs = [*zip(given.args[::-1], given.defaults[::-1]), *zip(given.kwonlyargs, given.kw_defaults)]
    defaults = {each.arg: ast.unparse(default).replace("'", '"') for each, default in pairs if default}
    defaults |= {given.vararg.arg: "()"} if given.vararg else {}
    tests = {inner: ast.unparse(node.test) for node in nodes if isinstance(node, ast.If) for inner in ast.walk(node)}
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    bindings = [node.id for node in stores if tests.get(node) != f"{node.id} is not None"]
    bindings += [node.arg for node in nodes if isinstance(node, ast.arg)]
    sums = (node for node in nodes if isinstance(node, ast.Slice | ast.BinOp) and node not in tests)
    bindings += [each.id for node in sums for each in ast.iter_child_nodes(node) if isinstance(each, ast.Name)]
    return {name: code for name, code in defaults.items() if bindings.count(name) == 1}


def _always_passed(template: str, calls: list[ast.Call], needs: frozenset[str]) -> set[str]:
    keywords = [{each.arg for each in call.keywords if ast.unparse(each.value) != "None"} for call in calls]
    own = (name for name in _optional(template) if f"{name} is set" in needs)
    return {f"{name} is given" for name in own if calls and all(name in each for each in keywords)}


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
    if not unused and not needs and "NEEDS" not in template:
        return template
    defaults = {name: code for name, code in _optional(template).items() if name in unused}
    return cst.parse_module(template).visit(_Folder(defaults, needs)).code


def _value(node: cst.CSTNode) -> Any:
    tree = ast.parse(f"({cst.Module([]).code_for_node(node)})", mode="eval")
    is_constant = all(isinstance(each, _CONSTANT_NODES) for each in ast.walk(tree))
    return eval(ast.unparse(tree).replace(" is not ", " != ").replace(" is ", " == ")) if is_constant else _UNKNOWN


def _is_empty_spread(item: Any) -> bool:
    match item:
        case cst.Arg(value=cst.Tuple(elements=[]), star="*") | cst.StarredElement(value=cst.Tuple(elements=[])):
            return True
    return False


def _is_name(node: cst.CSTNode, name: str) -> bool:
    return isinstance(node, cst.Name) and node.value == name


def _closed_up(items: list[Any], before: Any) -> list[Any]:
    """Give the last item the comma that the last one had before some were dropped."""
    return [*items[:-1], items[-1].with_changes(comma=before[-1].comma)] if items else []


class _Folder(cst.CSTTransformer):
    def __init__(self, defaults: Mapping[str, str], needs: frozenset[str]) -> None:
        self._defaults, self._needs = defaults, needs

    def leave_Name(self, old: cst.Name, new: cst.Name) -> Any:
        return cst.parse_expression(self._defaults[new.value]) if new.value in self._defaults else new

    def leave_Attribute(self, old: cst.Attribute, new: cst.Attribute) -> Any:
        is_feature = _is_name(old.value, "NEEDS")
        return cst.Name(str(old.attr.value in self._needs)) if is_feature else new.with_changes(attr=old.attr)

    def leave_Comparison(self, old: cst.Comparison, new: cst.Comparison) -> Any:
        name, _, rest = cst.Module([]).code_for_node(old).strip("()").partition(" is ")
        is_given = f"{name} is given" in self._needs and rest in ("None", "not None")
        return cst.Name(str(rest != "None")) if is_given else new

    def leave_FunctionDef(self, old: cst.FunctionDef, new: cst.FunctionDef) -> Any:
        is_same = new.params.deep_equals(old.params)
        return new if is_same else new.with_changes(whitespace_before_params=cst.SimpleWhitespace(""))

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

        given = (each for each in (*old.params, old.star_arg, *old.kwonly_params) if isinstance(each, cst.Param))
        if not any(each.name.value in self._defaults for each in given):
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
            return is_helper and name in self._defaults and _is_name(argument.value, name)

        kept = [b for a, b in zip(old.args, new.args) if not is_handed_on(a) and not _is_empty_spread(b)]
        return new.with_changes(args=_closed_up(kept, new.args))

    def leave_IfExp(self, old: cst.IfExp, new: cst.IfExp) -> Any:
        if (test := _value(new.test)) is _UNKNOWN:
            return new
        return _in_place_of(new, new.body if test else new.orelse)

    def leave_BooleanOperation(self, old: cst.BooleanOperation, new: cst.BooleanOperation) -> Any:
        is_and, left, right = isinstance(new.operator, cst.And), _value(new.left), _value(new.right)
        if left is not _UNKNOWN:
            chosen = new.right if bool(left) == is_and else new.left
        elif right is is_and:  # templates use such a test only for its truth
            chosen = new.left
        else:
            return new
        return _in_place_of(new, chosen)

    def leave_If(self, old: cst.If, new: cst.If) -> Any:
        """Leave `if True:` for the enclosing block to flatten, since an `elif` cannot become several statements."""
        if _is_settled(new.orelse):
            new = new.with_changes(orelse=cst.Else(new.orelse.body))  # type: ignore[union-attr]
        if (test := _value(new.test)) is _UNKNOWN:
            return new
        if not test and isinstance(new.orelse, cst.If):
            return new.orelse.with_changes(leading_lines=new.leading_lines)
        chosen: Any = new.body if test else new.orelse and new.orelse.body
        return cst.If(cst.Name("True"), chosen, leading_lines=new.leading_lines) if chosen else cst.RemoveFromParent()

    def leave_IndentedBlock(self, old: cst.IndentedBlock, new: cst.IndentedBlock) -> Any:
        body: list[Any] = []
        statement: Any
        for statement in new.body:
            first, *rest = statement.body.body if _is_settled(statement) else [statement]
            body += [first.with_changes(leading_lines=statement.leading_lines or first.leading_lines), *rest]
            match body[-1]:
                case cst.SimpleStatementLine(body=[cst.Return()]):
                    break
        return new.with_changes(body=body)


def _is_settled(statement: Any) -> bool:
    return isinstance(statement, cst.If) and _is_name(statement.test, "True")


def _in_place_of(old: cst.BaseExpression, new: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(new, cst.Call | cst.Name | cst.Attribute | cst.Subscript | cst.ListComp):
        return new.with_changes(lpar=[], rpar=[])
    return new.with_changes(lpar=old.lpar, rpar=old.rpar) if old.lpar and not isinstance(new, cst.Tuple) else new
