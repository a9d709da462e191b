"""Finds an object from before a branch or loop that it changes, by whatever name or method it does so."""

from __future__ import annotations

import ast
import contextlib
import io
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy
import torch

from autofix.analysis.effects import CONTAINERS
from autofix.analysis.names import bound, loads, own_nodes, read, root_name
from autofix.analysis.purity import first_effect, resolver
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import VISITS_PER_RUN, Scope, Site
from autofix.rewrite.toolkit import as_if_exporting, probed_module, reachable


def require_unchanged_objects(
    site: Site, branch: ast.If | ast.IfExp, outcome: bool, code: Sequence[ast.AST], known: Collection[str] = ()
) -> None:
    """Decline if the code changes such an object. The test is forced, so that the code runs.

    `known` are the variables whose changes the caller hands back.
    """
    if found := _changed(site, branch, code, known, {branch.test: outcome}):
        raise Decline(f"a branch changes what `{found}` held before it")


def require_alike_iterations(site: Site, loop: ast.For | ast.While | ast.ListComp | ast.GeneratorExp) -> None:
    """Decline if an iteration changes such an object. Export runs the body's Python only once."""
    if found := changed_by_iterations(site, loop):
        raise Decline(f"each iteration may change `{found}`, and export runs the loop's Python only once")


def changed_by_iterations(site: Site, loop: ast.AST) -> str:
    """Return an iterator or container that the loop changes, other than those that its own statements fill."""
    if isinstance(loop, ast.For | ast.While):
        code: list[ast.AST] = [*loop.body, *([loop.test] if isinstance(loop, ast.While) else [])]
        stores = (x for x in own_nodes(loop.body) if isinstance(getattr(x, "ctx", None), ast.Store))
        growths = (x for x in own_nodes(loop.body) if isinstance(x, ast.Attribute) and x.attr in ("append", "extend"))
        known = {root.id for each in (*stores, *growths) if (root := root_name(each))} | {*bound(loop)}
    else:
        first, *others = loop.generators  # type: ignore[attr-defined]
        code = [*(x for x in ast.iter_child_nodes(loop) if isinstance(x, ast.expr)), *first.ifs, *others]
        known = set(bound(each.target for each in (first, *others)))

    def is_harmless(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and site.facts.is_a(node.func, torch.nn.Module)

    calls = [each for each in own_nodes(code) if isinstance(each, ast.Call)]
    reads_iterator = any(site.facts.is_a(each, Iterator) for each in loads(code))
    is_suspect = reads_iterator or first_effect(calls, site.facts.resolve, is_harmless)
    return _changed(site, loop, code, known, {}) if is_suspect else ""


def _changed(
    site: Site, block: ast.AST, code: Sequence[ast.AST], known: Collection[str], forced: dict[ast.AST, bool]
) -> str:
    """Return the path of an object that changes from the forced test, or else the block's start, to the block's end."""
    inside, start = set(own_nodes([block, *code])), site.statement_of(block)
    is_lazy = isinstance(block, ast.GeneratorExp)
    exits: list[ast.AST] = [x for x in own_nodes(site.function.body) if isinstance(x, ast.stmt) and x not in inside]
    exits += [getattr(start, "value", start) if is_lazy else block]
    exits += [each.value for each in inside if isinstance(each, ast.Return) and each.value]
    scopes, watched, found = list[Scope](), list[tuple[str, Any, Any]](), list[str]()

    def change(node: Any, value: Any) -> Any:
        found.extend(name for name, held, before in watched if _contents(held) != before)
        watched.clear()
        if node is start:
            scopes.append({**value[0], **value[1]})
        if node in (forced or [start]) and len(scopes) <= VISITS_PER_RUN:
            watched.extend(
                (name, held, _contents(held)) for name, held in _objects(site, code, scopes[-1], known, not forced)
            )
        return forced.get(node, value)

    if not any(next(_objects(site, code, scope, known, not forced), None) for scope in site.scopes(start)[:1]):
        return ""
    module = probed_module(site.suite, site.patches, {site.outer_key: [*forced, *exits]}, change)
    runner = site.suite.reference.runner(module)
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        scopes.clear()
        watched.clear()
        runner(case.sample, as_if_exporting())
    return next(iter(found), "")


def _objects(
    site: Site, code: Sequence[ast.AST], scope: Scope, known: Collection[str], are_tables: bool
) -> Iterator[tuple[str, Any]]:
    """Yield what can change among all that the code's names lead to. What a layer does to itself is state.

    With `are_tables`, the lists within the `known` variables are handed back too.
    """
    resolve, handed_back = resolver(scope), {id(scope.get(name)) for name in known}
    tables = [scope[name] for name in known if isinstance(scope.get(name), dict | list)] if are_tables else []
    handed_back |= {*map(id, reachable(tables))}
    attributes = [each for each in own_nodes(code) if isinstance(each, ast.Attribute)]
    sets_attributes = any(not isinstance(each.ctx, ast.Load) for each in attributes) or "setattr" in read(code)
    for path in [*(each for each in loads(code) if each.id in site.local_names), *attributes]:
        root = None
        with contextlib.suppress(Exception):  # the path may mean something else before the branch
            root = resolve(path)
        held = reachable([root, getattr(root, "__self__", None)])[1:]
        layers = [] if sets_attributes else [each for each in held if isinstance(each, torch.nn.Module)]
        skipped = handed_back | {*map(id, reachable(layers))}
        yield from ((ast.unparse(path), each) for each in held if _can_change(each) and id(each) not in skipped)


def _can_change(value: Any) -> bool:
    return isinstance(value, CONTAINERS | numpy.ndarray | Iterator) and not isinstance(value, io.IOBase)


def _contents(held: Any) -> Any:
    if isinstance(held, Iterator):
        return object()  # nothing tells whether it has advanced
    if isinstance(held, numpy.ndarray):
        return held.tobytes()
    return [(id(key), id(held[key])) for key in held] if isinstance(held, dict) else [*map(id, held)]
