"""Finds the calls that join a sequence, such as `cat` and `stack`, and reads their options."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument, own_nodes
from autofix.patterns.order import require_movable
from autofix.patterns.ragged.representation import Items
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site

CATS = (torch.cat, torch.concat, torch.concatenate)


def consumers(site: Site, *functions: object) -> Iterator[tuple[ast.Call, Items, Resolver]]:
    """The calls of `functions` on a sequence that the blocker has a part in."""
    own = set(own_nodes(site.function.body))
    for call in site.everywhere(ast.Call):
        if call not in own or not site.calls(call, *functions):
            continue
        match call.args:
            case [ast.Starred(blocks)] if site.calls(call, torch.block_diag):
                sequence: ast.expr | None = blocks
            case _:
                sequence = argument(call, 0, "sequences", "tensors")
        if sequence is None:
            continue
        resolver = Resolver(site, site.statement_of(call))
        items = resolver.resolve(sequence)
        if items and (resolver.touches_blocker() or site.node is call or site.frame.covers(call)):
            require_movable(site, call)
            require_no_out(call)
            yield call, items, resolver


def require_no_out(call: ast.Call) -> None:
    """Decline if the call writes its result into a tensor, which the code in its place would not."""
    if out := next((each.value for each in call.keywords if each.arg == "out"), None):
        raise Decline(f"`{ast.unparse(call.func)}` writes into `{ast.unparse(out)}`; use its result instead of `out`")


def written_axis(site: Site, call: ast.Call) -> int | None:
    """The `dim` of a `cat` or `stack`, counted as the source counts it."""
    axis = argument(call, 1, "dim", "axis")
    return 0 if axis is None else site.facts.constant(axis)


def axis_of(site: Site, call: ast.Call) -> int | None:
    """The `dim` of a `cat` or `stack`, counted from the front."""
    dim, rank = written_axis(site, call), site.facts.rank(call)
    return None if dim is None or not rank else int(dim % rank)
