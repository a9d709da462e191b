"""Chooses the device of the tensors that a rewrite makes."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.names import loads
from autofix.rewrite.site import Site


def may_be_on_host(site: Site, tensor: ast.expr) -> bool:
    """Tell whether it is like lengths, which a loop can read from the CPU wherever its data is."""
    return site.facts.is_integral(tensor) and (site.facts.rank(tensor) or 0) < 2


def some_device(site: Site, near: ast.AST, of_data: bool = False) -> str:
    """The name of a tensor whose device new tensors should share: one that the code uses, or an argument."""
    names = [name for name in loads(near) if site.facts.is_tensor(name) and name.id in site.local_names]
    # A table on the CPU takes no index from another device.
    names.sort(key=lambda x: (of_data and may_be_on_host(site, x), not isinstance(site.parents.get(x), ast.Subscript)))
    arguments = {argument.arg for argument in site.function.args.args + site.function.args.kwonlyargs}
    names += [name for name in site.everywhere(ast.Name) if name.id in arguments and site.facts.is_tensor(name)]
    scopes = site.scopes(site.statement_of(near)) if len(names) > 1 else []
    usable = [name.id for name in names if all(isinstance(scope.get(name.id), torch.Tensor) for scope in scopes)]
    return usable[0] if usable else "torch.empty(0)"
