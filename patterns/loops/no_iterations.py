"""A loop that has no iterations, whose variables keep their initial form and not the one that the operator carries."""

from __future__ import annotations

import ast
from typing import Any

import torch

from autofix.analysis.liveness import JUMPS, Liveness, jumps
from autofix.analysis.names import bound, loads, read
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, extent, lines, probed_module, tree_leaves

MOST_COPIED_LINES = 8
_ELEMENTWISE = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def with_early_return(site: Site, loop: ast.stmt) -> Edit | None:
    """Give a count of 0 its own copy of the few lines after the loop, if they return tensors of the usual shapes."""
    body, suite = site.function.body, site.suite
    if not isinstance(loop, ast.For) or loop not in body or loop.orelse or not isinstance(body[-1], ast.Return):
        return None
    rest, items = body[body.index(loop) + 1 :], loop.iter
    if not site.calls(items, range) or len(items.args) != 1 or len(site.block(rest).splitlines()) > MOST_COPIED_LINES:
        return None
    skipping = probed_module(suite, site.patches, {site.outer_key: [items]}, lambda *_: ())
    outcomes = suite.reference.runner(skipping)(suite.cases[0].sample), suite.expected(suite.cases[0])
    first, second = ([getattr(x, "shape", type(x)) for x in tree_leaves(each.result)] for each in outcomes)
    if outcomes[0].error is not None or first != second:
        return None
    site.forget_names()
    count, given = site.fresh("count"), items.args[0]
    code = lines(
        f"{count} = {site.atom(given)}.item()" if site.facts.is_tensor(given) else f"{count} = {site.code(given)}",
        block(f"if {count} < 1", site.block(rest)),
        site.block([loop], {given: f"torch.sym_max({count}, 1)"}),
    )
    return site.edit("a loop with no iterations returns early").replace_statements(loop, loop, code)


def always_runs(site: Site, loop: ast.stmt) -> bool:
    """Tell whether the loop's header shows that it has an iteration."""
    match loop:
        case ast.While(ast.Constant(test)):
            return bool(test)
        case ast.For(_, ast.Call(_, [ast.Call(_, operands) as count]) as items) if site.calls(items, range):
            is_bounded = any(isinstance(each, ast.Constant) and each.value == 1 for each in operands)
            return is_bounded and site.calls(count, max, torch.sym_max)
    return False


def fails_on(site: Site, loop: ast.stmt, name: str, initial: list[Any]) -> bool:
    """Tell whether the code after the loop is sure to raise if the variable is still None, or a Python number."""
    is_none = all(value is None for value in initial)
    if not initial or not (is_none or all(isinstance(value, int | float) for value in initial)):
        return False
    siblings = site.siblings(loop)
    if getattr(loop, "orelse", None) or any(isinstance(each, ast.Try) for each in site.ancestors(loop)):
        return False
    for statement in siblings[siblings.index(loop) + 1 :]:
        uses = [use for use in loads(statement) if use.id == name and site.statement_of(use) is statement]
        if any(site.runs_once(use) and _raises(site, use, is_none) for use in uses):
            return True
        if name in bound(statement) or jumps(statement, *JUMPS):
            break
    return False


def _raises(site: Site, use: ast.Name, is_none: bool) -> bool:
    match site.parents[use]:
        case ast.Attribute(_, member):
            return not hasattr(None if is_none else 0, member) and not hasattr(0.0, member)
        case ast.Subscript(owner) | ast.Assign([ast.Tuple()], owner):
            return owner is use
        case ast.BinOp(_, op):
            return isinstance(op, ast.MatMult) or (is_none and isinstance(op, _ELEMENTWISE))
        case ast.Call(function, [first, *_]) if first is use:
            callee = site.facts.resolve(function)
            name = getattr(callee, "__name__", "")
            is_operator = hasattr(torch.Tensor, name) and callee is getattr(torch, name, None)
            return type(callee) in (torch.nn.Linear, torch.nn.LayerNorm) or (is_none and is_operator)
        case ast.List() | ast.Tuple() as parts:
            return site.calls(site.parents[parts], torch.cat, torch.stack)
    return False


def is_broadcast_anyway(site: Site, after: ast.stmt, name: str) -> bool:
    """Tell whether all later reads are arithmetic with a tensor of the result's shape and dtype, or there are none."""
    if name not in Liveness(site.function).after[after]:
        return True
    if any(isinstance(each, ast.For | ast.While) for each in site.ancestors(site.parents[after])):
        uses = [use for use in site.reads_of(name) if after not in site.ancestors(use)]
    else:
        uses = [use for use in site.reads_of(name) if extent(use)[0] >= extent(after)[1]]
    return all(_is_absorbed(site, use, after) for use in uses)


def _is_absorbed(site: Site, node: ast.expr, after: ast.stmt) -> bool:
    match parent := site.parents[node]:
        case ast.BinOp(left, op, right) if isinstance(op, _ELEMENTWISE):
            other = right if left is node else left
            is_like = site.facts.is_tensor(other) and site.facts.runs(other) == site.facts.runs(parent)
            return (is_like and not {*read(other)} & {*bound(after)}) or _is_absorbed(site, parent, after)
        case ast.Assign([ast.Name(name)]) if not any(
            isinstance(x, ast.For | ast.While) for x in site.ancestors(parent)
        ):
            later = (use for use in site.reads_of(name) if extent(use)[0] >= extent(parent)[1])
            return all(_is_absorbed(site, use, after) for use in later)
    return False
