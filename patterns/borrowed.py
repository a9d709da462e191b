"""Finds an object from before a branch or loop that it changes, by whatever name or method it does so."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from autofix.analysis.effects import CONTAINERS, list_growth
from autofix.analysis.names import assigned_values, bound, declared, loads, own_nodes, read, root_name
from autofix.analysis.purity import first_effect, is_followed, resolver
from autofix.patterns.changeable import Contents, can_change, held_by
from autofix.rewrite.pattern import Decline
from autofix.rewrite.readers import Reach, left_behind
from autofix.rewrite.site import VISITS_PER_RUN, Scope, Site
from autofix.rewrite.toolkit import Value, as_if_exporting, probed_module, reachable


def require_unchanged_objects(
    site: Site, branch: ast.If | ast.IfExp, outcome: bool, code: Sequence[ast.AST], known: Collection[str] = ()
) -> None:
    """Decline if the code changes such an object. The test is forced, so that the code runs.

    `known` are the variables whose changes the caller hands back.
    """
    if found := _changed(site, branch, code, known, {branch.test: outcome}):
        raise Decline(f"a branch changes what `{found}` held before it")


def require_alike_iterations(site: Site, loop: ast.AST, stays_a_loop: bool = False) -> None:
    """Decline if an iteration changes such an object. Export runs the body's Python only once."""
    if found := changed_by_iterations(site, loop, stays_a_loop):
        raise Decline(f"each iteration may change `{found}`, and export runs the loop's Python only once")


def changed_by_iterations(site: Site, loop: ast.AST, stays_a_loop: bool = False) -> str:
    """Return an iterator or container that the loop changes, other than those that its own statements fill.

    Code that no input ran counts too, unless it `stays_a_loop`: a loop operator raises on a change that it traces.
    """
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
    # An object may also change in a property or an operator, and a generator in a call of torch's.
    has_objects = any(_is_object(value) for each in loads(code) for value in site.facts.values(each)[:1])
    if not (is_suspect or has_objects):
        return ""
    if (found := _changed(site, loop, code, known, {})) or stays_a_loop or not is_suspect:
        return found
    unrun = [each for each in calls if not site.facts.reached(each)]
    return handed_container(site, loop, unrun) or changed_by_callees(site, [*own_nodes(code)], calls, are_untaken=False)


def _is_object(value: Value) -> bool:
    is_torchs = issubclass(value.type, torch.Tensor | torch.Size | torch.nn.Module)
    return not is_torchs and value.plain is None and value.type.__module__ not in ("builtins", "numpy")


def changed_by_callees(
    site: Site, nodes: Collection[ast.AST], calls: Iterable[ast.AST], are_untaken: bool = True
) -> str:
    """Return what the functions that these nodes lead to leave for later code. `calls` hand them their arguments.

    Unless they `are_untaken`, an attribute that they only overwrite does not count: the last call decides it.
    """
    callees = [each.node for each in Reach(site).of_nodes(nodes, site.globals)]
    operands = (each for call in calls if isinstance(call, ast.Call) for each in (*call.args, *call.keywords))
    # With `**options`, the callee gets a dict of its own.
    given = loads([each for each in operands if are_untaken or getattr(each, "arg", "") is not None])
    uses = [use for name in {each.id for each in given} for use in site.reads_of(name)]  # the lines may not have run
    is_given_containers = any(site.facts.is_a(use, CONTAINERS | Iterator) for use in uses)
    harmless = _carried(site, nodes) | (set() if are_untaken else _overwritten(callees))
    found = left_behind(site, callees, is_given_containers, harmless)
    return found or next((name for each in callees for name in _counters(each)), "")


def _overwritten(functions: list[ast.FunctionDef]) -> set[str]:
    nodes = [node for each in functions for node in ast.walk(each)]
    targets = {x for each in nodes if isinstance(each, ast.Assign) for x in each.targets}
    names = [(each.attr, each in targets) for each in nodes if isinstance(each, ast.Attribute)]
    return {name for name, is_set in names if is_set} - {name for name, is_set in names if not is_set}


def _counters(function: ast.FunctionDef) -> Iterator[str]:
    """Yield the globals and the closure's variables to which the function gives a value that builds on the last."""
    updated = bound(each for each in own_nodes(function.body) if isinstance(each, ast.AugAssign))
    for name in sorted(declared(function.body, ast.Global, ast.Nonlocal)):
        if name in updated or name in read(assigned_values(function.body, name)):
            yield name


def _carried(site: Site, nodes: Collection[ast.AST]) -> set[str]:
    """Return the attributes that stateless-calls has made variables of, for a call among these nodes."""
    called = {ast.unparse(each.func) for each in nodes if isinstance(each, ast.Call)}
    made = (each for each in site.parents if isinstance(each, ast.Assign) and called.intersection(bound(each)))
    calls = [each.value for each in made if site.calls_helper(each.value, "_stateless")]
    return {ast.literal_eval(path).rpartition(".")[2] for call in calls for path in getattr(call, "args", [])[1:]}


def handed_container(site: Site, start: ast.AST, nodes: list[Any]) -> str:
    """Return a container from before `start` that these nodes are not known only to read, even if they never ran."""
    helpers, scopes = site.patches.patch(site.source.path).helpers, site.scopes(site.statement_of(start))[:1]
    made = bound(each for each in nodes if isinstance(each, ast.Assign))
    for node in nodes:
        if list_growth(node, site.facts) or list_growth(site.parents.get(node, node), site.facts):
            continue  # the list's readers are told which items count
        match node:
            case ast.AugAssign(target):
                operands: list[ast.expr] = [target]
            case ast.Call(callee, arguments) if ast.unparse(callee) not in helpers:
                found = site.facts.resolve(callee)
                is_read = is_followed(found) or isinstance(found, type)
                if is_read or not first_effect(node, site.facts.resolve, lambda each: each is not node):  # noqa: B023
                    continue
                operands = [getattr(callee, "value", callee), *arguments]
            case _:
                continue
        for operand, scope in itertools.product(operands, scopes):
            is_path = not any(isinstance(each, ast.Call) for each in ast.walk(operand))
            if is_path and (root := root_name(operand)) and root.id not in made:
                with contextlib.suppress(Exception):  # the path may exist only inside the branch
                    if isinstance(site.run(f"found = {ast.unparse(operand)}", scope)["found"], CONTAINERS):
                        return ast.unparse(operand)
    return ""


def _changed(
    site: Site, block: ast.AST, code: Sequence[ast.AST], known: Collection[str], forced: dict[ast.AST, bool]
) -> str:
    """Return the path of an object that changes from the forced test, or else the block's start, to the block's end."""
    inside, start = set(own_nodes([block, *code])), site.statement_of(block)
    is_lazy = isinstance(block, ast.GeneratorExp)
    exits: list[ast.AST] = [x for x in own_nodes(site.function.body) if isinstance(x, ast.stmt) and x not in inside]
    exits += [getattr(start, "value", start) if is_lazy else block]
    exits += [each.value for each in inside if isinstance(each, ast.Return) and each.value]
    scopes, watched, found = list[Scope](), list[tuple[str, Contents]](), list[str]()

    def change(node: Any, value: Any) -> Any:
        found.extend(name for name, contents in watched if contents.have_changed())
        watched.clear()
        if node is start:
            scopes.append({**value[0], **value[1]})
        if node in (forced or [start]) and len(scopes) <= VISITS_PER_RUN:
            watched.extend((name, Contents(held)) for name, held in _objects(site, code, scopes[-1], known, not forced))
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
        held = (each for each in held_by(site, root, sets_attributes) if can_change(each))
        yield from ((ast.unparse(path), each) for each in held if id(each) not in handed_back)
