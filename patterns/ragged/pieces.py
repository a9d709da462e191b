"""Runs the body of a map over pieces on whole tensors instead."""

from __future__ import annotations

import ast
from collections.abc import Mapping

import torch

from autofix.analysis.names import bound, loads
from autofix.analysis.rows import why_rows_interact
from autofix.patterns.ragged.representation import Mapped
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Scope, Site, atom


def inlined(site: Site, items: Mapped, variables: Mapping[str, str]) -> str:
    """The element as one expression, with code in place of the loop's variables."""
    known = dict(variables)

    def code(node: ast.expr) -> str:
        return site.code(
            node, {**items.renamed, **{name: atom(known[name.id]) for name in loads(node) if name.id in known}}
        )

    for statement in items.body:
        names = bound(statement)
        if len(names) != 1 or statement.value is None:
            raise Decline(f"`{ast.unparse(statement)}` binds several variables")
        known[names[0]] = code(statement.value)
    return code(items.element)


def require_independent_rows(
    site: Site, scopes: list[Scope], code: str, pieces: Mapping[str, tuple[str, int]], result_axis: int
) -> None:
    """`code` binds `result` from the variables in `pieces`, each given as a whole tensor and its axis of rows."""
    tried = 0
    for scope in scopes:
        try:
            wholes = [(site.run(f"whole = {tensor}", scope)["whole"], axis) for tensor, axis in pieces.values()]
        except Exception:
            continue
        if not all(tensor.numel() and tensor.isfinite().all() for tensor, _ in wholes):
            continue

        def compute(*tensors: torch.Tensor, scope: Scope = scope) -> torch.Tensor:
            return site.run(code, scope, dict(zip(pieces, tensors)))["result"]

        if why := why_rows_interact(compute, wholes, result_axis):
            raise Decline(f"the rows are not independent: {why}")
        if (tried := tried + 1) == 3:
            break
    if not tried:
        raise Decline("no observed input shows whether the rows are independent")
