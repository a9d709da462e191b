"""Rewrites a loop that skips the ids it has seen as one over the distinct ids."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import JUMPS, Liveness, jumps
from autofix.analysis.names import assigned_values, bound, loads, read
from autofix.patterns.order import changed_under
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.ids import ids_of
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


def without_repeats(site: Site, loop: ast.For) -> Iterator[Edit]:
    """Loop over the distinct ids, if the body skips those that it has put into a set or list."""
    match loop:
        case ast.For(ast.Name(item), _, [ast.If(test, [ast.Continue()], []), *body], []):
            joint, asked = ast.Or, ast.In
        case ast.For(ast.Name(item), _, [ast.If(test, body, [])], []):
            joint, asked = ast.And, ast.NotIn  # type: ignore[assignment]
        case _:
            return
    tests = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, joint) else [test]
    others = [each for each in tests if _is_about(site, loop, each)]
    match [each for each in tests if each not in others]:
        case [ast.Compare(ast.Name(name), [op], [ast.Name(seen)])] if name == item and isinstance(op, asked):
            resolver = Resolver(site, loop)
        case _:
            return
    if not (start := _start_of_record(site, loop, body, seen)):
        return
    if not (ids := ids_of(site, resolver, loop.iter)) or not resolver.touches_blocker():
        return
    kept = lines(*(site.block([each]) for each in body if ast.unparse(each) != f"{seen}.add({item})")) or "pass"
    if others and joint is ast.Or:
        kept = lines(block(f"if {' or '.join(map(site.code, others))}", "continue"), kept)
    elif others:
        kept = block(f"if {' and '.join(map(site.code, others))}", kept)
    keys = site.fresh("keys")
    code = lines(f"{keys} = {site.helper(runtime._tally)}({ids})[0]", block(f"for {item} in {keys}.tolist()", kept))
    edit = site.edit("the loop takes each id once").replace_statements(loop, loop, code)
    yield resolver.finish(edit.remove(start) if site.calls(start.value, set) else edit)


def _start_of_record(site: Site, loop: ast.For, body: list[ast.stmt], seen: str) -> ast.Assign | None:
    """Return where the container starts empty, if each item is added to it and nothing else changes it."""
    item, siblings = ast.unparse(loop.target), site.siblings(loop)
    earlier = [each for each in siblings[: siblings.index(loop)] if seen in (*bound(each), *read(each))]
    if not earlier or not isinstance(start := earlier[-1], ast.Assign) or len(start.targets) > 1 or seen in read(start):
        return None
    if item in (*bound(body), *Liveness(site.function).after[loop]) or seen in bound(loop):
        return None
    made = assigned_values(start, seen)[0]
    is_set = site.calls(made, set) and not made.args
    if not is_set and ast.unparse(made) != "[]":
        return None
    record = next((x for x in body if ast.unparse(x) == f"{seen}.{'add' if is_set else 'append'}({item})"), None)
    if not record or jumps(body[: body.index(record)], *JUMPS):
        return None
    later = [] if is_set else loads(siblings[siblings.index(loop) + 1 :])
    counts = [] if is_set else [use for use in loads(body) if site.calls(site.parents[use], len)]
    plain = {*loads(record), *loads(loop.body[0].test), *counts, *later}  # type: ignore[attr-defined]
    is_deferred = any(seen in read(each) for each in site.everywhere(ast.FunctionDef) if each is not site.function)
    return start if plain.issuperset(site.reads_of(seen)) and not is_deferred else None


def _is_about(site: Site, loop: ast.For, test: ast.expr) -> bool:
    """Tell whether the test comes out the same whenever the item is the same."""
    match test:
        case ast.Compare(ast.Name(name), [_], [other]) if name == ast.unparse(loop.target):
            is_path = all(isinstance(x, ast.Name | ast.Attribute | ast.Constant | ast.Load) for x in ast.walk(other))
            is_fixed = {*read(other)}.isdisjoint(bound(loop)) and not changed_under(site, [other], loop.body)
            return is_path and is_fixed and site.facts.is_a(other, int)
    return False
