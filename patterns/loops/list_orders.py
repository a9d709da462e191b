"""A list that a setting puts in one order or the other, as one that grows at its end and is joined either way."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import list_growth
from autofix.analysis.liveness import jumps
from autofix.analysis.managers import may_catch
from autofix.analysis.names import assigned_values, bound, loads, own_nodes, read, same
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.order import changed_under, rebound_by_calls
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, extent

Loop = ast.For | ast.While


def in_one_order(site: Site, loop: Loop) -> Iterator[Edit]:
    grown = (growth[0].id for each in own_nodes(loop.body) if (growth := list_growth(each, site.facts)))
    for name in dict.fromkeys(grown):
        yield from filter(None, [_appended_either_way(site, loop, name) or _joined_either_way(site, loop, name)])


def _appended_either_way(site: Site, loop: Loop, name: str) -> Edit | None:
    """Replace a choice between `insert(0, item)` and `append(item)` by `append`, and a `reverse` after the loop."""
    for choice in (each for each in own_nodes(loop.body) if isinstance(each, ast.If)):
        calls = [each.value for each in (*choice.body, *choice.orelse) if isinstance(each, ast.Expr)]
        by_method = {ast.unparse(each.func): each for each in calls if isinstance(each, ast.Call) and each.args}
        insert, append = by_method.get(f"{name}.insert"), by_method.get(f"{name}.append")
        if not insert or not append or len(choice.body) != 1 or len(choice.orelse) != 1:
            continue
        is_front = ast.unparse(insert.args[0]) == "0" and same(insert.args[-1], append.args[0])
        others = [each for each, _, _ in growths_of(site, name, loop.body) if each not in ast.walk(choice)]
        is_left = jumps(loop.body, ast.Return) or loop.orelse or others
        is_caught = any(may_catch(each, site.resolve, Exception) for each in site.ancestors(loop))
        is_private = _is_only_grown(site, loop, name, {loads(insert)[0]})
        if is_front and is_private and not (is_left or is_caught) and _is_steady(site, loop, choice.test):
            test = site.code(choice.test) if insert is calls[0] else f"not {site.atom(choice.test)}"
            edit = site.edit(f"`{name}` grows at its end").replace_statements(choice, choice, site.code(append))
            return edit.insert_after(loop, block(f"if {test}", f"{name}.reverse()"))
    return None


def _is_steady(site: Site, loop: Loop, test: ast.expr) -> bool:
    """Tell whether it is a flag that no iteration changes."""
    is_plain = all(isinstance(x, ast.Name | ast.Attribute | ast.Load | ast.UnaryOp | ast.Not) for x in ast.walk(test))
    rebound = {*bound(loop), *rebound_by_calls(site, own_nodes(loop))}
    is_changed = rebound & {*read(test)} or changed_under(site, [test], loop.body)
    return is_plain and site.facts.is_a(test, int) and site.facts.is_static(test) and not is_changed


def _joined_either_way(site: Site, loop: Loop, name: str) -> Edit | None:
    """Move the choice of a list's order outside its one `stack` or `cat`."""
    later = [use for use in site.reads_of(name) if extent(use)[0] > extent(loop)[1]]
    joins = (x for x in site.everywhere(ast.Call) if site.calls(x, torch.stack, *CATS) and x.args)
    if not later or not (join := next((x for x in joins if later[-1] in ast.walk(x.args[0])), None)):
        return None
    edit, backwards = site.edit(f"`{name}` is joined once for each order"), (f"{name}[::-1]", f"list(reversed({name}))")

    def either(test: str, *orders: str) -> Edit:
        first, second = (site.code(join, {join.args[0]: each}) for each in orders)
        code = f"{first} if {test} else {second}"
        return edit.replace(join, code if isinstance(site.parents[join], ast.Assign | ast.Return) else f"({code})")

    if isinstance(choice := join.args[0], ast.IfExp):
        orders = [ast.unparse(choice.body), ast.unparse(choice.orelse)]
        return either(site.atom(choice.test), *orders) if {*orders} <= {name, *backwards} else None
    siblings = site.siblings(loop)
    if (
        choice is not later[-1]
        or len(later) != 2
        or site.statement_of(join) not in siblings
        or not site.runs_once(join)
    ):
        return None
    match site.parents[site.statement_of(later[0])]:
        case ast.If(test, [turn], []) as change if change in siblings and site.facts.is_a(test, int):
            is_turn = ast.unparse(turn) in (f"{name}.reverse()", *(f"{name} = {each}" for each in backwards))
            between = siblings[siblings.index(change) + 1 : siblings.index(site.statement_of(join))]
            is_rebound = name in bound([*siblings[siblings.index(loop) + 1 : siblings.index(change)], *between])
            if is_turn and not is_rebound and _is_only_grown(site, loop, name, set()):
                flag = site.fresh("is_turned")
                edit.replace_statements(change, change, f"{flag} = {site.code(test)}")
                return either(flag, backwards[0], name)
    return None


def _is_only_grown(site: Site, loop: Loop, name: str, inserting: set[ast.Name]) -> bool:
    """Tell whether the list starts empty in the loop's block, and nothing but its variable holds it at the end."""
    siblings = site.siblings(loop)
    starts = [each for each in siblings[: siblings.index(loop)] if name in bound(each)]
    is_own = starts and isinstance(starts[-1], ast.Assign) and len(starts[-1].targets) == 1
    growing = {loads(each)[0] for each, _, _ in growths_of(site, name, loop.body)} | inserting
    is_new = is_own and [*map(ast.unparse, assigned_values(starts[-1], name))] == ["[]"]
    stores = (x for x in own_nodes(loop) if isinstance(x, ast.Name) and bound(x) == [name])
    is_new = is_new and all(each in growing for each in stores)
    return bool(is_new) and all(x in growing or extent(x)[0] > extent(loop)[1] for x in site.reads_of(name))
