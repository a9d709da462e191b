"""Finds the integers that a loop only adds to, such as the `start` of each segment. Their values are a `cumsum`."""

from __future__ import annotations

import ast
from dataclasses import dataclass

import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, loads, read
from autofix.rewrite.site import Site


@dataclass(frozen=True)
class Offset:
    name: str
    step: ast.expr
    first_use: ast.stmt
    update: ast.stmt


def offset_of(site: Site, loop: ast.For, name: str) -> Offset | None:
    """Match `start += n`, `start = start + n`, and `end = start + n` followed by `start = end`."""
    updates = _bindings(loop, name)
    uses = [each for each in loads(loop.body) if each.id == name and isinstance(each.ctx, ast.Load)]
    if len(updates) != 1 or name in bound(loop.target) or name in Liveness(site.function).after[loop]:
        return None
    update, step = updates[0], None
    match update:
        case ast.AugAssign(ast.Name(), ast.Add(), value):
            # On a tensor this works in place, which whatever else holds it would see.
            is_held = (not isinstance(site.parents[use], ast.Slice | ast.BinOp | ast.Subscript) for use in uses)
            step = value if site.facts.is_number(value) or not any(is_held) else None
        case ast.Assign([ast.Name()], ast.Name(end)) if len(sums := _bindings(loop, end)) == 1:
            if isinstance(sums[0], ast.Assign) and bound(sums[0]) == [end] and sums[0].lineno < update.lineno:
                step = _added(sums[0].value, name)
        case ast.Assign([ast.Name()], value):
            step = _added(value, name)
    if step is None or not all(_is_integer(site, each) for each in (step, *uses)):
        return None
    if not all(type(scope.get(name)) is int for scope in site.scopes(loop)):
        return None
    first_use = next(each for each in loop.body if each is update or name in read(each))
    later = loop.body[loop.body.index(first_use) :]
    return None if {*read(step)} & {*bound(later)} else Offset(name, step, first_use, update)


def _bindings(loop: ast.For, name: str) -> list[ast.stmt]:
    return [each for each in loop.body if name in bound(each)]


def _added(value: ast.expr, name: str) -> ast.expr | None:
    match value:
        case ast.BinOp(ast.Name(own), ast.Add(), step) | ast.BinOp(step, ast.Add(), ast.Name(own)) if own == name:
            return step
    return None


def _is_integer(site: Site, node: ast.expr) -> bool:
    return site.facts.always(node, lambda x: x.type is int or (x.dtype == torch.long and not x.shape))
