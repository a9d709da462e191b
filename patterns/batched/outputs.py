"""Hands what all iterations gave to the lists and buffers that the loop filled."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, loads
from autofix.patterns.batched.evaluator import Evaluator
from autofix.patterns.batched.program import Batched, Level, Program, moved
from autofix.patterns.devices import may_be_on_host, some_device
from autofix.patterns.lists.collected import plan, rewrite_readers
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom


def evaluator_for(site: Site, resolver: Resolver, code: ast.AST, takes_windows: bool) -> Evaluator:
    live, consumer = Liveness(site.function), resolver.consumer
    statements = [consumer, *(each for parts in resolver.definitions.values() for each in parts)]
    local = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name) and bound(node)}
    outer = [name for name in loads([code, *statements]) if name.id not in local]
    tensors = [name for name in outer if site.facts.is_tensor(name) and name.id in site.local_names]
    tensors.sort(key=lambda name: may_be_on_host(site, name))
    device = tensors[0].id if tensors else some_device(site, site.function.body[0])
    reserved = live.before[consumer] | live.after[consumer] | {name.id for name in outer}
    return Evaluator(Program(site, resolver.scopes(), reserved, f"{device}.device"), resolver, takes_windows)


def is_layer(site: Site, node: ast.AST) -> bool:
    """Tell whether it is a call that training mode may change."""
    if not isinstance(node, ast.Call) or site.calls(node, len, int, torch.repeat_interleave):
        return False
    return not site.facts.is_tensor(getattr(node.func, "value", node.func))


def appended(site: Site, edit: Edit, name: str, loop: ast.stmt, value: Batched) -> str:
    """Return the statement that adds every iteration's item to the list, and prepare the list's readers."""
    collected = plan(site, name, loop)
    dim, is_each = collected.dim, value.level is Level.EACH
    if collected.lengths or value.level is Level.SAME or (not is_each and dim != value.axis):
        raise Decline(f"the items of `{name}` are neither stacked nor concatenated along the axis in which they differ")
    rewrite_readers(site, edit, collected)
    if dim is None:
        return f'{name}.append({{"rows": {value.code}}})'
    return f"{name}.append({f'{atom(moved(value.code, 0, dim))}.flatten({dim}, {dim + 1})' if is_each else value.code})"
