"""Finds the tensor behind a list of Python integers."""

from __future__ import annotations

import ast

from autofix.analysis.names import declared, paired, parameters
from autofix.patterns.integers.kinds import items_of, kinds_of
from autofix.patterns.ragged.list_uses import holds_integers, holds_numbers
from autofix.patterns.ragged.representation import Range, Rows
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.ragged.vectorise import numbers_of
from autofix.rewrite.site import Site, atom


def ids_of(site: Site, resolver: Resolver, node: ast.expr) -> str | None:
    """Return the code for an int64 vector. Sets and dicts compare integers by value, and NaN or tensors by identity."""
    if site.calls(node, range):
        items = resolver.resolve(node)
        is_plain = isinstance(items, Range) and items.reaches_start and items.step == "1"
        return f"torch.arange({items.length()})" if items and is_plain else None
    if not holds_numbers(site, node) or not site.facts.always(node, holds_integers):
        return None
    if any(float in kinds_of(site, each) for each in items_of(site, node)):  # on a branch that no input took
        return None
    match node:
        case ast.Subscript(owner, ast.Constant(int(row))) if site.operation(owner, "tolist"):
            rows = resolver.resolve(owner)
            return f"{atom(rows.tensor)}[{row}].long()" if isinstance(rows, Rows) else None
    numbers = (items := resolver.resolve(node)) and numbers_of(site, items)
    return f"{atom(numbers)}.long()" if numbers else None


def is_iterated(site: Site, node: ast.expr) -> bool:
    parent = site.parents[node]
    return isinstance(parent, ast.For | ast.comprehension) and parent.iter is node


def sole_variable(site: Site, value: ast.expr) -> str | None:
    """Return the variable that is assigned the value, if it is the function's own and gets no other."""
    start = site.statement_of(value)
    pairs = paired(start.targets[0], start.value) if isinstance(start, ast.Assign) and len(start.targets) == 1 else []
    name = next((place.id for place, given in pairs if given is value and isinstance(place, ast.Name)), None)
    stores = [each for each in site.everywhere(ast.Name) if each.id == name and not isinstance(each.ctx, ast.Load)]
    functions = (each for each in ast.walk(site.function) if isinstance(each, ast.FunctionDef | ast.Lambda))
    taken = set(declared(ast.walk(site.function), ast.Global, ast.Nonlocal)).union(*map(parameters, functions))
    return name if len(stores) == 1 and name not in taken else None
