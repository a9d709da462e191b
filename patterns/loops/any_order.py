"""Tells whether a loop over distinct integers gives the same result in any order."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator

import torch

from autofix.analysis.closures import Closure, late_reads
from autofix.analysis.liveness import Liveness, jumps, needed_by
from autofix.analysis.names import assigned_values, bound, loads, own_nodes, parameters, read
from autofix.analysis.purity import first_effect
from autofix.patterns.held_closures import held_closures
from autofix.patterns.private_tensors import is_private, uses_of_values
from autofix.rewrite.site import Site


def order_matters(site: Site, loop: ast.For) -> str:
    """Return why it may, or nothing."""
    nodes, facts = list(own_nodes(loop.body)), site.facts
    is_caught = any(isinstance(each, ast.Try) for each in site.ancestors(loop))
    if is_caught or jumps(loop.body, ast.Break, ast.Return) or any(isinstance(x, ast.Yield) for x in nodes):
        return "the loop may end early"
    additions = {each: name for each in nodes if (name := _total(site, each))}
    totals = {*additions.values()}
    elsewhere = (x for x in nodes if isinstance(x, ast.Name) and x not in {y for z in additions for y in _sides(z)})
    held = held_closures(site)
    late = {use.id for name in read(loop.body) for each in held.get(name, ()) for use in late_reads(each)}
    live = (needed_by(loop.body, set()) | late) - {*bound(loop.target)} | Liveness(site.function).after[loop]
    if passed := {*bound(loop)} & live - totals | totals & {*late, *(each.id for each in elsewhere)}:
        return f"`{min(passed)}` passes from one iteration to the next, or to the code after the loop"
    stores = [x for x in nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)]
    updates = [x for x in nodes if isinstance(x, ast.AugAssign) and x.target in stores]
    if effect := first_effect(loop.body, facts.resolve, {*additions, *stores, *updates}.__contains__):
        return f"`{ast.unparse(effect)}` may change something"
    layers = (facts.resolve(each.func) for each in nodes if isinstance(each, ast.Call))
    if any(isinstance(each, torch.nn.Module) and [*each.buffers()] for each in layers):
        return "a layer may update its buffers"
    return next((f"two ids may meet in `{ast.unparse(x)}`" for x in stores if not _is_own(site, loop, x)), "")


def _total(site: Site, node: ast.AST) -> str | None:
    """Return the variable that the statement adds a tensor or an integer to, if that changes nothing else."""
    match node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub(), term):
            loop = next(each for each in site.ancestors(node) if isinstance(each, ast.For))
            starts = assigned_values(site.function.body, name)
            is_own = bool(starts) and name not in parameters(site.function)
            is_number = is_own and all(isinstance(each, ast.Constant) for each in starts)
            if not is_number and not is_private(site, name, loop):
                return None
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(same), ast.Add() | ast.Sub(), term)) if name == same:
            pass
        case _:
            return None
    return name if site.facts.is_tensor(term) or site.facts.is_a(term, int) or ast.unparse(term).isdigit() else None


def _sides(addition: ast.AST) -> Iterator[ast.AST]:
    match addition:
        case ast.Assign([target], ast.BinOp(left)):
            yield from (target, left)
        case ast.AugAssign(target):
            yield target


def _is_own(site: Site, loop: ast.For, store: ast.Subscript) -> bool:
    """Tell whether no other iteration reads or writes these entries, unless it does the same with them."""
    facts, item, code = site.facts, ast.unparse(loop.target), ast.unparse(store)
    if not isinstance(store.value, ast.Name) or store.value.id in bound(loop) or item in bound(loop.body):
        return False
    name, uses = store.value.id, loads(loop.body)
    places = (site.parents[use] for each in loop.body for use in uses_of_values(site, name, each))
    if not facts.is_tensor(store.value) or any(ast.unparse(each) != code for each in places):
        return False
    closures = (each for each in ast.walk(site.function) if isinstance(each, Closure) and each is not site.function)
    if any(name in read(each) for each in closures):
        return False
    if not is_private(site, name, loop) and not all(_shares_nothing(site, loop, x) for x in uses if x.id != name):
        return False
    parts = getattr(store.slice, "elts", [store.slice])
    varying = [each for each in parts if not {*read(each)}.isdisjoint(bound(loop))]
    is_plain = all(isinstance(x, ast.Slice | ast.Constant) or facts.is_number(x) for x in parts if x not in varying)
    if len(varying) != 1 or not is_plain:
        return False
    if ast.unparse(varying[0]) == item:  # a negative id may name the place of another
        return all(any(ast.unparse(x) == code for x in site.ancestors(use)) for use in uses if use.id == item)
    return _is_class(site, loop, varying[0])


def _shares_nothing(site: Site, loop: ast.For, use: ast.expr) -> bool:
    """Tell whether the name leads to nothing from before the loop that could be a view of what the loop writes."""
    name = ast.unparse(use)
    while isinstance(site.parents[use], ast.Attribute):
        use = site.parents[use]
    is_torchs = str(getattr(site.resolve(use), "__module__", "")) in ("torch", "builtins", "math")
    return name in bound(loop) or site.facts.is_number(use) or (is_torchs and inspect.isroutine(site.resolve(use)))


def _is_class(site: Site, loop: ast.For, mask: ast.expr) -> bool:
    """Tell whether it is `labels == item` for int64 labels. `_is_own` rules out a store to those."""
    if isinstance(mask, ast.Name):
        stores = [x for x in own_nodes(loop.body) if isinstance(x, ast.Name) and mask.id in bound(x)]
        values = assigned_values(loop.body, mask.id)
        is_single = len(stores) == len(values) == 1 and isinstance(values[0], ast.Compare)
        return is_single and _is_class(site, loop, values[0])
    match mask:
        case ast.Compare(ast.Name() as labels, [ast.Eq()], [ast.Name(item)]) if item == ast.unparse(loop.target):
            return labels.id not in bound(loop) and site.facts.dtype(labels) == torch.long
    return False
