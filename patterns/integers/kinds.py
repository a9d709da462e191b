"""Tells which kinds of number an expression may hold, also on a line or a side of a choice that no input took."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.effects import list_growth
from autofix.analysis.names import assigned_values, bound, own_nodes, parameters, read
from autofix.analysis.purity import first_effect
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import raise_shortage

_WIDEST_FIRST = (torch.Tensor, float, object, int)
"""`object` stands for a kind that is not known."""
_TO_NUMBERS = ("item", "size", "numel", "dim")


def kinds_of(site: Site, node: ast.expr) -> set[type]:
    """Return which of int, float and Tensor it may be. Nothing means that this is not known."""
    types = {value.type for value in site.facts.values(node)} or _types_if_run(site, node)
    if isinstance(node, ast.Name) and not types:
        types = {x.type for use in site.everywhere(ast.Name) if use.id == node.id for x in site.facts.values(use)}
    found: set[type] = {kind for kind in (torch.Tensor, float, int) for each in types if issubclass(each, kind)}
    match node:
        case ast.IfExp(_, first, second):
            options = [first, second]
        case ast.BoolOp(_, options):
            pass
        case ast.Call(_, [_, _, *_] as options) if site.calls(node, min, max, torch.sym_min, torch.sym_max):
            pass
        case ast.Call(_, [_, *options]) if site.calls_helper(node, "_extreme"):  # a fix's `min` or `max`
            pass
        case ast.Call(_, options) if site.calls(node, abs):
            pass
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            options = [operand]
        case ast.BinOp(left, op, right) if types <= {int, float}:
            least = float if isinstance(op, ast.Div) else int
            sides = [kinds_of(site, side) or {object} for side in (left, right)]
            widest = {min(a, b, least, key=_WIDEST_FIRST.index) for a in sides[0] for b in sides[1]}
            return found | widest - {object}
        case ast.Call(ast.Attribute(owner, name)) if not types and name not in _TO_NUMBERS:
            return kinds_of(site, owner) & {torch.Tensor}
        case ast.Name():
            options = _given(site, node)
        case _:
            options = []
    return found.union(*(kinds_of(site, each) for each in options))


def options_of(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return the code whose very value it may be, through choices and variables."""
    match node:
        case ast.IfExp(_, first, second):
            options = [first, second]
        case ast.BoolOp(_, options):
            pass
        case ast.Call(_, [_, _, *_] as options) if site.calls(node, min, max):
            pass
        case ast.Name():
            options = [each for each in _given(site, node) if each in site.parents]
        case _:
            options = []
    return [option for each in options for option in options_of(site, each)] or [node]


def items_of(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return the code that gives a list its items, as far as the function spells it out."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [x for each in items for x in (items_of(site, each) if isinstance(each, ast.Starred) else [each])]
        case ast.ListComp(
            ast.Name(name), [*_, ast.comprehension(ast.Name(taken), ast.List() | ast.Tuple() as row)]
        ) if name == taken:
            parts: list[ast.expr] = [row]
        case ast.ListComp(item) | ast.GeneratorExp(item):
            return [item]
        case ast.BinOp(first, _, second) | ast.IfExp(_, first, second):
            parts = [first, second]
        case ast.Starred(whole) | ast.Subscript(whole, ast.Slice()):
            parts = [whole]
        case ast.Call(_, [whole]) if site.calls(node, list, tuple, sorted, reversed):
            parts = [whole]
        case ast.Name():
            parts = _given(site, node)
        case _:
            parts = []
    return [item for each in parts for item in items_of(site, each)]


def _given(site: Site, use: ast.Name) -> list[ast.expr]:
    """Return what earlier statements may have left in the variable, or added to its list."""
    if use not in site.parents:
        return []
    around, found = {*site.ancestors(use)}, list[ast.expr]()
    generators = (each for outer in site.ancestors(use) for each in getattr(outer, "generators", []))
    if generator := next((each for each in generators if use.id in bound(each.target)), None):
        return [] if generator.iter in around else _taken(site, generator.target, generator.iter, use.id)
    if any(use.id in parameters(outer) for outer in around if isinstance(outer, ast.Lambda)):
        return []
    earlier = (x for x in own_nodes(site.function.body) if isinstance(x, ast.stmt) and x.lineno < use.lineno)
    for statement in sorted(earlier, key=lambda each: -each.lineno):
        if isinstance(statement, ast.For) and statement in around and use.id in bound(statement.target):
            found += [] if statement.iter in around else _taken(site, statement.target, statement.iter, use.id)
            break
        if statement in around:
            continue
        if (growth := list_growth(statement, site.facts)) and growth[0].id == use.id:
            found.append(ast.List([growth[1]]) if growth[2] else growth[1])
        elif isinstance(statement, ast.AugAssign) and use.id in bound(statement.target):
            found.append(ast.BinOp(ast.Constant(1), statement.op, statement.value))
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and use.id in bound(statement):
            found += assigned_values([statement], use.id)
            if around.intersection(site.siblings(statement)):
                break
    return found


def _taken(site: Site, target: ast.expr, items: ast.expr, name: str) -> list[ast.expr]:
    """Return the code that gives a loop's variable its values, as far as the function spells it out."""
    match target, items:
        case ast.Name(), _:
            return items_of(site, items)
        case ast.Tuple([_, part]), ast.Call(_, [inner, *_]) if site.calls(items, enumerate):
            pairs = [(part, inner)]
        case ast.Tuple(parts), ast.Call(_, sources) if site.calls(items, zip):
            pairs = list(zip(parts, sources))
        case _:
            pairs = []
    return [each for part, inner in pairs if name in bound(part) for each in _taken(site, part, inner, name)]


def _types_if_run(site: Site, node: ast.expr) -> set[type]:
    """Return the types of code that no input reached, such as a setting, if it can run ahead of its statement."""
    if node not in site.parents or not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        return set()
    statements = (each for each in site.ancestors(node) if isinstance(each, ast.stmt))
    statement = next((each for each in statements if site.facts.reached(each)), site.function)
    stored = {each.id for each in ast.walk(statement) if isinstance(each, ast.Name) and bound(each)}
    if statement is site.function or stored & {*read(node)} or first_effect(node, site.facts.resolve, lambda _: False):
        return set()
    try:
        return {type(site.run(f"found = {site.code(node)}", scope)["found"]) for scope in site.scopes(statement)[:1]}
    except Exception as error:
        raise_shortage(error)
        return set()
