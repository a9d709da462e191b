"""Facts by variable, where the observed ones are by expression."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from autofix.analysis.names import bound, parameters, read
from autofix.rewrite.site import Site


class Variables:
    """The local variables as they are on entry to a statement."""

    def __init__(self, site: Site, statement: ast.stmt) -> None:
        self._site = site
        self.scopes = site.scopes(statement)
        names = {name for scope in self.scopes for name in site.local_names & scope.keys()}
        self.values = {name: [scope[name] for scope in self.scopes if name in scope] for name in names}
        self.tensors = {name for name, values in self.values.items() if all(map(_is_tensor, values))}

    def container_assigned_by(self, node: ast.AST) -> str | None:
        """`states` for `states[layer] = ...`, if that is a plain list or dict."""
        name = node.value.id if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) else ""
        values = self.values.get(name, [])
        return name if values and all(type(value) in (list, dict) for value in values) else None

    def numbers(self, code: Sequence[ast.AST], from_data_only: bool) -> list[str]:
        """The numbers, and tuples of them, that the code reads and that export sees as symbols."""
        facts = self._site.facts
        names = [name for name in read(code) if self._holds_numbers(name)]
        reads = [
            node for node in self._site.everywhere(ast.Name) if node.id in names and isinstance(node.ctx, ast.Load)
        ]
        symbolic = {n.id for n in reads if (facts.follows_data(n) if from_data_only else not facts.is_static(n))}
        symbolic |= self._from_operators()
        # An earlier fix may have hidden a size.
        symbolic |= {name.partition("[")[0] for name in self._site.unbacked_names}
        return [name for name in names if name in symbolic]

    def _holds_numbers(self, name: str) -> bool:
        """Tell whether it holds nothing else, apart from the None of a first iteration."""
        values = [each for each in self.values.get(name, []) if each is not None]
        return bool(values) and all(map(_is_numeric, values))

    def _from_operators(self) -> set[str]:
        """The numbers that a lowered branch or loop takes, and those made from them. Export reads them from tensors."""
        site = self._site
        if not site.is_added(site.function):
            return set()
        found = {name for name in parameters(site.function) if self._holds_numbers(name)}
        for node in site.everywhere(ast.Assign):
            if found & set(read(node.value)) and not site.facts.is_tensor(node.value):
                found |= set(bound(node))
        return found


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def _is_numeric(value: object) -> bool:
    return (
        all(map(_is_numeric, value)) and bool(value)
        if isinstance(value, tuple | list)
        else isinstance(value, int | float)
    )
