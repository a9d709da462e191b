"""A list such as `[None] * n` whose every place a loop then fills, as one that the loop appends to."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import jumps
from autofix.analysis.managers import may_catch
from autofix.analysis.names import bound, own_nodes, read, same
from autofix.patterns.loops.either_direction import steps_of
from autofix.patterns.loops.records import only_value
from autofix.patterns.order import changed_under, is_repeatable, rebound_by_calls
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent


def as_appends(site: Site) -> Iterator[Edit]:
    for loop in (each for each in own_nodes(site.function.body) if isinstance(each, ast.For)):
        for store in loop.body:
            match store:
                case ast.Assign([ast.Subscript(ast.Name(name) as owner, place)], item):
                    start = only_value(site, name) if same(place, _counter(site, loop)) else None
                case _:
                    continue
            if not start or site.statement not in (site.statement_of(start), loop):
                continue
            if (steps := _steps(site, loop)) and _fills_all(site, loop, owner, start, steps[0]):
                edit = site.edit(f"`{name}` grows by `append`").replace(start, "[]")
                edit.replace_statements(store, store, f"{name}.append({site.argument(item)})")
                yield edit.insert_after(loop, f"{name}.reverse()") if steps[1] else edit


def _counter(site: Site, loop: ast.For) -> ast.expr | None:
    is_enumerated = site.calls(loop.iter, enumerate) and isinstance(loop.target, ast.Tuple)
    counter = loop.target.elts[0] if is_enumerated and isinstance(loop.target, ast.Tuple) else loop.target
    return counter if isinstance(counter, ast.Name) and counter.id not in bound(loop.body) else None


def _steps(site: Site, loop: ast.For) -> tuple[list[str], bool] | None:
    """Return the ways to write the number of iterations, and whether the counter falls."""
    match loop.iter:
        case ast.Call(_, [ast.Name(rows) as items], []) if site.calls(loop.iter, enumerate):
            spelled = [f"len({rows})", f"{rows}.shape[0]", f"{rows}.size(0)"]
            return (spelled, False) if site.facts.is_tensor(items) else None
    found = steps_of(site, loop.iter)
    return ([ast.unparse(found.source)], found.is_reversed) if found and found.dim is None else None


def _fills_all(site: Site, loop: ast.For, owner: ast.Name, start: ast.expr, counts: list[str]) -> bool:
    """Tell whether the loop has an iteration for each place, and nothing sees the list before the last."""
    match start:
        case ast.BinOp(ast.List([ast.Constant()]), ast.Mult(), count):
            pass
        case ast.ListComp(ast.Constant(), [ast.comprehension(_, ast.Call(_, [count]) as places, [])]):
            counts = counts if site.calls(places, range) else []
        case _:
            return False
    siblings, first = site.siblings(loop), site.statement_of(start)
    if first not in siblings or ast.unparse(count) not in counts or not is_repeatable(site, count):
        return False
    between = siblings[siblings.index(first) : siblings.index(loop)]
    rebound = {*bound(between), *rebound_by_calls(site, own_nodes(between))}
    if not between or rebound & {*read(count)} or changed_under(site, [count], between):
        return False
    is_left = jumps(loop.body, ast.Break, ast.Continue, ast.Return) or loop.orelse
    is_caught = any(may_catch(each, site.resolve, Exception) for each in site.ancestors(loop))
    is_seen = any(use is not owner and extent(use)[0] < extent(loop)[1] for use in site.reads_of(owner.id))
    return not (is_left or is_caught or is_seen)
