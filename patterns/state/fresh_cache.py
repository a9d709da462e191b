from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.effects import changed_by
from autofix.analysis.names import bound, own_nodes, parameters, read, root_name
from autofix.analysis.purity import definition, is_draw
from autofix.patterns.order import leads_to_a_draw
from autofix.patterns.state import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Pattern
from autofix.rewrite.readers import Reach, functions_in_use
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Comparison, no_noise, probed_module, tree_leaves

_KEYED_METHODS = ("get", "setdefault", "pop")
_SETTLED = torch.dtype | torch.device


class FreshCache(Pattern):
    """A dict or `lru_cache` keyed by dynamic sizes is bypassed under export, so the value is computed in the graph.

    The function must fill the dict itself on a miss. Eager mode keeps its cache.

    Why it is right: the program runs the code for a miss. Each entry that the dict already holds must equal what that
    code computes, and a cache that changes a later result is refused as state.
    """

    name = "fresh-cache"
    rank = 210
    examples = (
        Example(
            """
            def forward(self, x):
                rows = x.shape[0]
                if rows not in self.ramps:
                    self.ramps[rows] = torch.arange(rows)[:, None]
                return x + self.ramps[rows]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="ramps={}",
        ),
        Example(
            """
            def forward(self, x):
                return x * self.gains.get(x.shape[0], 1.0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="gains={7: 2.0}",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            rows = x.shape[0]
            cache = {} if torch.compiler.is_exporting() else self.ramps
            if _cache_key(rows) not in cache:
                cache[_cache_key(rows)] = torch.arange(rows)[:, None]
            return x + cache[_cache_key(rows)]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            if site.facts.is_a(call.func, type(functools.cache(len))) and not isinstance(call.func, ast.IfExp):
                function = site.atom(call.func)
                edit = site.edit(f"export bypasses the cache of `{function}`")
                if free := _unsettled(site, call.func):
                    edit.doubts.append(
                        f"an entry of `{function}` depends on `{ast.unparse(free)}`, which its key does not hold"
                    )
                # A decorator's wrapper also calls functions without a cache, which a hit hides from every run.
                is_shared = (
                    isinstance(call.func, ast.Name) and call.func.id not in site.globals.keys() - site.local_names
                )
                test = EXPORTING + f' and hasattr({function}, "cache_info")' * is_shared
                yield edit.replace(call.func, f"({function}.__wrapped__ if {test} else {function})")
        for cache in site.nearby(ast.expr):
            if site.facts.is_a(cache, dict) and isinstance(cache, ast.Attribute | ast.Name) and _key_of(site, cache):
                yield _bypassed(site, cache)
                return


def _key_of(site: Site, cache: ast.AST) -> ast.expr | None:
    match site.parents[cache]:
        case ast.Subscript(owner, key) if owner is cache:
            return key
        case ast.Compare(key, [ast.In() | ast.NotIn()], [owner]) if owner is cache:
            return key
        case ast.Attribute(_, method) as member if method in _KEYED_METHODS:
            return next(iter(getattr(site.parents[member], "args", [])), None)
    return None


def _bypassed(site: Site, cache: ast.expr) -> Edit:
    text = ast.unparse(cache)
    uses = [
        node for node in own_nodes(site.function.body) if isinstance(node, type(cache)) and ast.unparse(node) == text
    ]
    if not any(
        isinstance(getattr(site.parents[use], "ctx", None), ast.Store)
        or ast.unparse(site.parents[use]).endswith(".setdefault")
        for use in uses
    ):
        raise Decline(f"this function does not fill `{text}`")
    if isinstance(cache, ast.Name) and cache.id in site.local_names:
        raise Decline(f"`{text}` is a local variable")
    _require_refillable(site, uses)
    name, helper = site.fresh("cache"), site.helper(runtime._cache_key)
    first = next(statement for statement in site.function.body if statement in site.ancestors(uses[0]))
    edit = site.edit(f"export bypasses the cache `{text}`").insert_before(
        first, f"{name} = {{}} if {EXPORTING} else {text}"
    )
    for use in uses:
        edit.replace(use, name)
        if key := _key_of(site, use):
            edit.replace(key, f"{helper}({site.atom(key) if isinstance(key, ast.Tuple) else site.code(key)})")
    stores = [site.parents[use] for use in uses if isinstance(getattr(site.parents[use], "ctx", None), ast.Store)]
    entries = [[each.slice, site.parents[each].value] for each in stores if isinstance(site.parents[each], ast.Assign)]
    methods = (site.parents[use] for use in uses if getattr(site.parents[use], "attr", "") == "setdefault")
    entries += [operands for each in methods if len(operands := getattr(site.parents[each], "args", [])) == 2]
    # A test or loop around every store only decides whether the entry is needed.
    around = {each for each in site.everywhere(ast.stmt) if all(each in site.ancestors(x) for _, x in entries)}
    for place, entry in entries:
        sources = ast.Tuple([entry, *_conditions(site, entry, around)])
        if free := _beyond(site, sources, _parts(site, place), around, set()):
            edit.doubts.append(f"an entry of `{text}` depends on `{ast.unparse(free)}`, which its key does not hold")
    return edit


def _unsettled(site: Site, cached: ast.expr) -> ast.AST | None:
    """Return what a cached function or its callees use besides the key: a draw, or an attribute that a call sets."""
    if (found := definition(function := site.facts.resolve(cached))) is None:
        return None
    stores = (node for each in functions_in_use(site) for node in ast.walk(each) if isinstance(node, ast.Attribute))
    changing = {node.attr for node in stores if isinstance(node.ctx, ast.Store)}
    callees = Reach(site).of(found[0].body, getattr(inspect.unwrap(function), "__globals__", {}))
    nodes = own_nodes([*found[0].body, *(statement for each in callees for statement in each.node.body)])
    return next((x for x in nodes if is_draw(x) or (isinstance(x, ast.Attribute) and x.attr in changing)), None)


def _assigned(site: Site, name: str) -> list[ast.expr]:
    values = []
    for each in (each for each in site.everywhere(ast.Assign) if name in bound(each)):
        pairs = zip(getattr(each.targets[0], "elts", []), getattr(each.value, "elts", []))
        values.append(next((value for target, value in pairs if name in bound(target)), each.value))
    return values


def _parts(site: Site, key: ast.expr) -> set[str]:
    """Return the code of each value that the key holds."""
    is_tuple = isinstance(key, ast.Tuple) or site.calls(key, tuple, int, str)
    inner = _assigned(site, key.id) if isinstance(key, ast.Name) else getattr(key, "elts", getattr(key, "args", []))
    follows = is_tuple or (isinstance(key, ast.Name) and len(inner) == 1 and key.id not in read(inner))
    return {ast.unparse(key)}.union(*(_parts(site, each) for each in inner if follows))


def _conditions(site: Site, node: ast.AST, around: set[ast.stmt]) -> list[ast.expr]:
    """Return what decides whether and how often the node runs, apart from the statements `around`."""
    outer = (each for each in site.ancestors(node) if isinstance(each, ast.If | ast.While | ast.For))
    return [each.iter if isinstance(each, ast.For) else each.test for each in outer if each not in around]


def _sources(site: Site, name: str, around: set[ast.stmt]) -> list[ast.AST]:
    """Return all that goes into a variable: its values, the writes to it, and the tests and loops around those."""
    values, nodes = _assigned(site, name), list(own_nodes(site.function.body))
    roots = ((node, root_name(each)) for node in nodes for each in changed_by(node, site.facts, {name}))
    writes = [site.statement_of(node) for node, root in roots if root and root.id == name]
    loops = [each for each in nodes if isinstance(each, ast.For) and name in bound(each.target)]
    conditions = (test for each in (*values, *writes, *loops) for test in _conditions(site, each, around))
    return [*values, *writes, *conditions]


def _beyond(site: Site, node: ast.AST, parts: set[str], around: set[ast.stmt], seen: set[str]) -> ast.AST | None:
    """Return a value that the expression reads, which follows the inputs and is no part of the key."""
    if isinstance(node, ast.expr) and (ast.unparse(node) in parts or site.facts.is_a(node, _SETTLED)):
        return None
    if isinstance(node, ast.expr) and site.facts.is_number(node) and site.facts.is_static(node):
        return None
    if isinstance(node, ast.Call) and leads_to_a_draw(site, node):
        return node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name) and node.id in site.local_names - seen:
        if node.id in parameters(site.function):
            return None if site.facts.is_static(node) else node
        children, seen = _sources(site, node.id, around), seen | {node.id}
    return next(filter(None, (_beyond(site, child, parts, around, seen) for child in children)), None)


def _require_refillable(site: Site, uses: list[ast.expr]) -> None:
    """Decline unless each entry that a fresh module holds is what a miss would compute."""
    suite, shipped, filled = site.suite, dict[Any, Any](), dict[Any, Any]()

    def emptied(_: ast.AST, cache: dict[Any, Any]) -> dict[Any, Any]:
        shipped.update(cache)
        return filled

    runner = suite.reference.runner(probed_module(suite, site.patches, {site.outer_key: uses}, emptied))
    runner(suite.reference.example)
    suite.aim_at({number for number in tree_leaves(list(shipped)) if isinstance(number, int)})
    for case in suite.cases:
        if shipped.keys() - filled.keys():
            runner(case.sample)
    for key, entry in shipped.items():
        if key not in filled or Comparison(0, 0).difference(filled[key], entry, no_noise):
            raise Decline(f"`{ast.unparse(uses[0])}` ships with an entry for {key!r} that no miss computed")
