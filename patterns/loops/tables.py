"""A dict or list of lists that a loop appends to, under keys that the source need not spell out."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from autofix.analysis.names import loads, parameters
from autofix.patterns.lists.collected import Collected, cat_axis
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.variables import Variables


def table_grown_by(node: ast.AST, variables: Variables) -> str | None:
    """`outputs` for `outputs[key].append(...)` and for `outputs.setdefault(key, [])`."""
    match node:
        case ast.Call(ast.Attribute(ast.Subscript(ast.Name(name)), "append" | "extend")):
            pass
        case ast.Call(ast.Attribute(ast.Name(name), "setdefault"), [_, ast.List([])]):
            pass
        case _:
            return None
    values = variables.values.get(name, [])
    return name if values and all(map(_is_table, values)) else None


def _is_table(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [None]
    return all(type(member) is list for member in members)


def plan_table(site: Site, name: str, loop: ast.stmt) -> Collected:
    """One plan for all of its lists. The uses are the expressions that stand for one of them."""
    if name in parameters(site.function):
        raise Decline(f"`{name}` belongs to the caller")
    readers: list[ast.expr] = []
    items: list[ast.expr] = []
    for use in site.reads_of(name):
        for member in _members(site, use):
            match site.parents[site.parents[member]]:
                case ast.Call(ast.Attribute(owner, "append"), [item]) if owner is member:
                    items.append(item)
                case _ if loop in site.ancestors(member):
                    raise Decline(f"the loop does more to `{ast.unparse(member)}` than append single items")
                case _:
                    readers.append(member)
    if all(map(site.facts.is_number, items)):
        return Collected(name, readers, None, holds_numbers=True)
    if not all(map(site.facts.is_tensor, items)):
        raise Decline(f"the lists in `{name}` collect something other than all tensors or all numbers")
    return Collected(name, readers, cat_axis(site, readers))


def needs_a_round(site: Site, name: str, loop: ast.For | ast.While) -> bool:
    """Whether the code looks at keys that the first iteration adds. Export would add them without an iteration, too."""
    uses = site.reads_of(name)
    methods = [getattr(site.parents[use], "attr", None) for use in uses]
    gains_keys = "setdefault" in methods or any(site.facts.is_a(use, defaultdict) for use in uses)
    shows_keys = any(
        method != "setdefault" and not isinstance(site.parents[use], ast.Subscript)
        for use, method in zip(uses, methods)
    )
    if gains_keys and shows_keys and (isinstance(loop, ast.While) or site.facts.follows_data(loop.iter)):
        raise Decline(f"the keys of `{name}` depend on whether the loop runs, which tensor values may decide")
    return gains_keys and shows_keys


def _members(site: Site, table: ast.Name) -> Iterator[ast.expr]:
    """The expressions that this use of the table binds to one of its lists."""
    parent = site.parents[table]
    outer, is_dict = site.parents[parent], site.facts.is_a(table, dict)
    match parent:
        case ast.Subscript(owner, key, ast.Load()) if owner is table and not isinstance(key, ast.Slice):
            yield parent
        case ast.Attribute(_, "setdefault"):
            yield outer
        case ast.Attribute(_, "values" | "items" as method):
            yield from _loop_variable(site, outer, is_paired=method == "items")
        case ast.Attribute(_, "keys"):
            pass
        case _ if site.calls(parent, len) or (is_dict and site.calls(parent, sorted, list)):
            pass
        case ast.For() | ast.comprehension() if is_dict:
            pass
        case _ if site.calls(parent, enumerate) and not is_dict:
            yield from _loop_variable(site, parent, is_paired=True)
        case _:
            yield from _loop_variable(site, table, is_paired=False)


def _loop_variable(site: Site, source: ast.expr, is_paired: bool) -> list[ast.Name]:
    """The reads of the variable that runs over `source`, or over the second halves of its pairs."""
    loop = site.parents[source]
    if isinstance(loop, ast.For | ast.comprehension) and loop.iter is source:
        target = loop.target.elts[-1] if is_paired and isinstance(loop.target, ast.Tuple) else loop.target
        if isinstance(target, ast.Name) and is_paired == (target is not loop.target):
            scope = loop.body if isinstance(loop, ast.For) else ast.iter_child_nodes(site.parents[loop])
            return [use for use in loads(scope) if use.id == target.id and source not in site.ancestors(use)]
    raise Decline(f"`{ast.unparse(source)}` is used as a whole, and not list by list")
