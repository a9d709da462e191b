"""Tells whether only a loop can see the tensor that it fills."""

from __future__ import annotations

import ast

from autofix.analysis.names import argument, assigned_values, bound, loads
from autofix.rewrite.site import Site

_FACTORIES = [form.format(name) for name in ("zeros", "ones", "empty", "full") for form in ("{}", "{}_like", "new_{}")]


def uses_of_values(site: Site, name: str, code: ast.AST) -> list[ast.Name]:
    """Return the reads of a variable that take more than its metadata."""
    uses = (use for use in loads(code) if use.id == name)
    return [use for use in uses if getattr(site.parents[use], "attr", "") not in ("shape", "size", "dtype", "device")]


def is_private(site: Site, name: str, loop: ast.stmt) -> bool:
    """Tell whether the tensor was made for the loop, and nothing else has seen its memory since."""
    siblings = site.siblings(loop)
    for statement in reversed(siblings[: siblings.index(loop)]):
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and name in bound(statement):
            (made,) = assigned_values(statement, name)
            return _is_new(site, made)
        if name in bound(statement) or uses_of_values(site, name, statement):
            return False
    return False


def _is_new(site: Site, made: ast.expr) -> bool:
    if (filled := site.operation(made, "fill_", "zero_")) and filled.args:
        return _is_new(site, filled.args[0])
    call = site.operation(made, *_FACTORIES, "clone", "new")
    is_alias = call and ast.unparse(call.func) == "new" and any(map(site.facts.rank, call.args[1:]))
    return call is not None and not is_alias and argument(call, 9, "out") is None
