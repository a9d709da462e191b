"""Decides what a branch or loop must be handed, and what its helper must be able to pass."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autofix.analysis.effects import list_growth
from autofix.analysis.names import loads, own_nodes
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import ITEMS_KEPT, Value
from autofix.rewrite.variables import Variables

ANYTHING = ("tuples", "numbers", "objects")


def needs_of(values: Sequence[Value]) -> set[str]:
    """Return the features of `_fresh` that these values take. Without any values, return them all."""
    found = set() if values else set(ANYTHING)
    for value in values:
        if value.is_number:
            found |= {"tuples", "numbers"}
        elif issubclass(value.type, tuple | list) and len(value.items) < ITEMS_KEPT:
            found |= {"tuples", *needs_of(value.items)}
        elif not value.is_tensor:
            found |= {*ANYTHING}
    return found


def needs_of_variables(site: Site, names: Iterable[str]) -> set[str]:
    reads = [node for node in site.everywhere(ast.Name) if isinstance(node.ctx, ast.Load)]
    values = ([value for node in reads if node.id == name for value in site.facts.values(node)] for name in names)
    return set().union(*map(needs_of, values))


def symbols_in_strides(site: Site) -> set[Any]:
    """Return the symbols that the function's tensors have in other axes than their first."""
    traced = site.obstacle.sizes.get(site.frame.function, {})
    inner = (size for name, size in traced.items() if ".shape[" in name and not name.endswith("[0]"))
    return {symbol for size in inner for symbol in size.free_symbols}


def shared_tensors(site: Site, variables: Variables, code: Sequence[ast.AST]) -> set[str]:
    """Return the tensors that the code must get copies of, since an operator closes over no two that share memory."""
    reads = loads(code)
    plain = (torch.Tensor, torch.nn.Module, torch.dtype, torch.device, torch.Size, int, float, str, type(None))
    grown = {growth[0] for node in own_nodes(code) if (growth := list_growth(node, site.facts))}
    counted = {node for node in reads if site.calls(site.parents.get(node, node), len)}
    held = (value for node in reads if node not in grown | counted for value in variables.values.get(node.id, []))
    if not all(isinstance(value, plain) or callable(value) for value in held):
        return variables.tensors
    # Export traces the example, which is the first run.
    runs = ((node.id, next(filter(None, site.facts.runs(node)), [])) for node in site.everywhere(ast.Name))
    views = {name for name, run in runs if any(each.is_view for each in run)}
    detached = (node for node in site.everywhere(ast.Attribute) if node.attr in ("detach", "data"))
    unseen = {node.id for node in reads} - {node.id for node in site.everywhere(ast.Name) if site.facts.values(node)}
    return variables.tensors if any(detached) else variables.tensors & (views | unseen)
