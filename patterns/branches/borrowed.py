"""Finds an object from before a branch that the branch changes, by whatever name or method it does so."""

from __future__ import annotations

import ast
import contextlib
import io
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy
import torch

from autofix.analysis.effects import CONTAINERS
from autofix.analysis.names import loads, own_nodes, read
from autofix.analysis.purity import resolver
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import VISITS_PER_RUN, Scope, Site
from autofix.rewrite.toolkit import as_if_exporting, probed_module, reachable


def require_unchanged_objects(
    site: Site, branch: ast.If | ast.IfExp, outcome: bool, code: Sequence[ast.AST], known: Collection[str] = ()
) -> None:
    """Decline if the code changes such an object. The test is forced, so that the code runs.

    `known` are the variables whose changes the caller hands back.
    """
    inside, start = set(own_nodes([branch, *code])), site.statement_of(branch)
    exits: list[ast.AST] = [x for x in own_nodes(site.function.body) if isinstance(x, ast.stmt) and x not in inside]
    exits += [branch, *(each.value for each in inside if isinstance(each, ast.Return) and each.value)]
    scopes, watched, found = list[Scope](), list[tuple[str, Any, Any]](), list[str]()

    def change(node: Any, value: Any) -> Any:
        found.extend(name for name, held, before in watched if _contents(held) != before)
        watched.clear()
        if node is start:
            scopes.append({**value[0], **value[1]})
        elif node is branch.test and len(scopes) <= VISITS_PER_RUN:
            watched.extend((name, held, _contents(held)) for name, held in _objects(site, code, scopes[-1], known))
        return outcome if node is branch.test else value

    if not any(next(_objects(site, code, scope, known), None) for scope in site.scopes(start)[:1]):
        return
    module = probed_module(site.suite, site.patches, {site.outer_key: [branch.test, *exits]}, change)
    runner = site.suite.reference.runner(module)
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        scopes.clear()
        watched.clear()
        runner(case.sample, as_if_exporting())
    if found:
        raise Decline(f"a branch changes what `{found[0]}` held before it")


def _objects(site: Site, code: Sequence[ast.AST], scope: Scope, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield what can change among all that the code's names lead to. What a layer does to itself is state."""
    resolve, handed_back = resolver(scope), {id(scope.get(name)) for name in known}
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
