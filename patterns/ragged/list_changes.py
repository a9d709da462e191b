"""Tells whether a list may change, although no statement edits it through its own variable."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from autofix.analysis.effects import CHANGING_FUNCTIONS
from autofix.analysis.names import bound, parameters, root_name
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site

LIST_EDITS = ("append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort")


def is_edited_elsewhere(site: Site, name: ast.Name, statements: Sequence[ast.stmt]) -> bool:
    """Tell whether the statements may change the variable's list through another name, a closure or a callee."""
    if not site.facts.is_a(name, list):
        return False
    names = _reaching(site.function, name.id)
    keepers = {each for keeper in _keepers(site, names, name.id) for each in _reaching(site.function, keeper)}
    if any(_may_edit_inside(site, node, keepers) for each in statements for node in ast.walk(each)):
        return True
    names |= keepers
    closures = [each for each in site.everywhere(ast.FunctionDef) if each is not site.function]
    if any(names & _edited(each) - {*parameters(each), *bound(each.body)} for each in closures):
        return True
    if any(names & _edited(each) - {name.id} for each in statements):
        return True
    for call in (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call)):
        if any(_holds(each, names, name.id) for each in (*call.args, *(x.value for x in call.keywords))):
            local = [each for each in closures if each.name == ast.unparse(call.func)]
            callees = [*local, *(each.node for each in Reach(site).of([call.func, *local], site.globals))]
            is_editor = getattr(site.resolve(call.func), "__name__", "") in CHANGING_FUNCTIONS
            if is_editor or any(map(_edits_an_argument, callees)):
                return True
    return False


def _keepers(site: Site, names: set[str], own: str) -> Iterator[str]:
    """Yield the variables that get what one of the model's functions or classes makes of the list, which may be it."""
    for assignment in site.everywhere(ast.Assign):
        call = assignment.value
        if not isinstance(call, ast.Call) or site.facts.is_tensor(call) or site.facts.is_number(call):
            continue
        is_builtin = getattr(site.resolve(call.func), "__module__", "") == "builtins" and not site.calls(call, dict)
        if not is_builtin and any(_holds(x, names, own) for x in (*call.args, *(x.value for x in call.keywords))):
            yield from (place for target in assignment.targets for place in _places(target))


def _may_edit_inside(site: Site, node: ast.AST, keepers: set[str]) -> bool:
    """Tell whether it calls a method of such an object, or stores into a list in it."""
    match node:
        case ast.Call(ast.Attribute(owner, method)) if method not in ("index", "count"):
            pass
        case ast.Subscript(ast.Attribute() as owner, _, ast.Store() | ast.Del()) | ast.AugAssign(
            ast.Attribute() as owner
        ):
            pass
        case _:
            return False
    return getattr(root_name(owner), "id", "") in keepers and not site.facts.is_tensor(owner)


def _reaching(function: ast.FunctionDef, name: str) -> set[str]:
    """Return the variables and attributes that hold the list, or a container of it."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets, value):
                pairs += [(a, b) for a in targets for b in (value, *targets)]
                pairs += [(value, each) for each in targets if isinstance(value, ast.Name)]
            case ast.For(target, items) | ast.comprehension(target, items):
                pairs.append((target, ast.Subscript(items, ast.Constant(0))))
    names = {name}
    while more := {x for target, value in pairs if _holds(value, names, name) for x in _places(target)} - names:
        names |= more
    return names


def _holds(node: ast.expr | None, names: set[str], own: str) -> bool:
    match node:
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts) | ast.BoolOp(_, parts):
            return any(_holds(each, names, own) for each in parts)
        case ast.IfExp(_, first, second):
            return _holds(first, names, own) or _holds(second, names, own)
        case ast.Subscript(owner):  # an item or a slice of the list itself is another object
            return ast.unparse(owner) != own and _holds(owner, names, own)
    return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names


def _places(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Tuple(parts) | ast.List(parts):
            yield from (place for each in parts for place in _places(each))
        case ast.Subscript(owner):
            yield from _places(owner)
        case ast.Name() | ast.Attribute():
            yield ast.unparse(node)


def _edits_an_argument(function: ast.FunctionDef) -> bool:
    given = (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
    edited = _edited(function)
    return bool(edited) and any(edited & _reaching(function, each.arg) for each in given)


def _edited(code: ast.AST) -> set[str]:
    """Return the variables and attributes that the code changes in a way that suits a list."""
    places: list[ast.expr] = []
    for node in ast.walk(code):
        match node:
            case ast.Subscript(_, ast.Tuple() | ast.Constant(str())):
                pass
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                places.append(owner)
            case ast.AugAssign(owner, _, ast.List() | ast.ListComp() | ast.BinOp(ast.List())):
                places.append(owner)
            case ast.Expr(ast.Call(ast.Attribute(owner, "sort"))):  # a tensor's result would be used
                places.append(owner)
            case ast.Call(ast.Attribute(owner, method)) if method in LIST_EDITS and method != "sort":
                places.append(owner)
    return {name for each in places for name in _places(each)}
