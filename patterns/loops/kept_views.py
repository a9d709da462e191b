"""Finds a view that a write in place would reach in a loop or after it. The operator passes on a copy."""

from __future__ import annotations

import ast

from autofix.analysis.effects import changed_by, effects_of, sharing_memory
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import assigned_values, bound, own_nodes, parameters, root_name
from autofix.analysis.purity import viewed
from autofix.patterns.lists.collected import growths_of
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent


def holder_of_a_view(site: Site, loop: ast.For | ast.While, name: str, carried: set[str], lists: list[str]) -> str:
    """Return a variable or list that takes the tensor's memory to the next iteration."""
    given = [(each, value) for each in bound(loop.body) for value in assigned_values(loop.body, each)]
    given += [(each, item) for each in lists for _, item, _ in growths_of(site, each, loop.body)]
    own_row, holders = _own_row(site, loop, name), [name]
    for holder in holders:
        for each, value in given:
            parts = (x for x in _options(value) if not _is_copy(site, x) and ast.unparse(x) != own_row)
            if each not in holders and any(getattr(viewed(x), "id", "") == holder for x in parts):
                holders.append(each)
    return next((each for each in holders if each in carried or each in lists), "")


def stays_shared(site: Site, loop: ast.stmt, name: str) -> bool:
    """Tell whether a later write would show that, with no iterations, the variable still shares another's memory."""
    statements = [each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt)]
    before = [each for each in statements if extent(each)[1] <= extent(loop)[0]]
    after = [each for each in statements if extent(each)[0] >= extent(loop)[1]]
    if not any(map(site.facts.is_tensor, site.reads_of(name))):
        return False
    sharing, live = sharing_memory({name}, before, site.facts), Liveness(site.function).after[loop]
    written = sharing & {*effects_of(after, site.facts, sharing).written}
    callers = (sharing & {*parameters(site.function)}) - {*bound(before)}
    return bool(callers or (sharing - {name}) & live) if name in written else bool(written) and name in live


def _is_copy(site: Site, node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and site.facts.always(node, lambda value: not value.is_view)


def _options(value: ast.expr) -> list[ast.expr]:
    """Return the expressions whose results the value may be or hold."""
    parts = [value.body, value.orelse] if isinstance(value, ast.IfExp) else getattr(value, "elts", None)
    return [value] if parts is None else [x for each in parts for x in _options(each)]


def _own_row(site: Site, loop: ast.For | ast.While, name: str) -> str:
    """Return the code of the one place, such as `out[:, t]`, that each iteration writes to and no other does."""
    if not isinstance(loop, ast.For) or ast.unparse(loop.target) in bound(loop.body):
        return ""
    counted = loop.iter.args[0] if site.calls(loop.iter, reversed) else loop.iter
    changed = (each for node in own_nodes(loop.body) for each in changed_by(node, site.facts, {name}))
    places = {ast.unparse(x): x for x in changed if getattr(root_name(x), "id", "") == name}
    match [*places.values()]:
        case [ast.Subscript(ast.Name(), index) as place] if site.calls(counted, range):
            parts = map(ast.unparse, getattr(index, "elts", [index]))
            return ast.unparse(place) if ast.unparse(loop.target) in parts else ""
    return ""
