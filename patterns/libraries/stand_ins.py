"""Finds code that could tell an object of torch's from the plain container that stands for it under export."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import PatchSet, Value, executed_functions, record

_ASKING = ("len", "type", "hasattr", "getattr", "is_tensor", "list", "tuple", "zip", "enumerate", "iter")


def inspections(site: Site, is_replaced: Callable[[Value], bool], container: type) -> list[str]:
    """Return a doubt if the model measures such an object, takes it apart or tests its type. Other uses raise."""
    functions = executed_functions(site.suite, PatchSet())
    uses = {key: [x for node in ast.walk(each) for x in _looked_into(node)] for key, each in functions.items()}
    nodes = {key: [x for _, subject, kinds in found for x in (subject, kinds) if x] for key, found in uses.items()}
    seen = record(site.suite, PatchSet(), {key: found for key, found in nodes.items() if found})
    for code, subject, kinds in (use for found in uses.values() for use in found):
        classes = [item.plain for run in seen.get(kinds, []) for value in run for item in value.items or [value]]
        is_known = bool(classes) and all(isinstance(each, type) for each in classes)
        for value in (value for run in seen.get(subject, []) for value in run if is_replaced(value)):
            if not is_known or issubclass(value.type, tuple(classes)) != issubclass(container, tuple(classes)):
                shown = ast.unparse(code).splitlines()[0]
                return [f"`{shown}` gets a plain {container.__name__} under export, and may give another answer"]
    return []


def _looked_into(node: ast.AST) -> Iterator[tuple[ast.AST, ast.expr, ast.expr | None]]:
    """Yield the code with each value that it looks into, and with the classes if it tests for any."""
    kinds: ast.expr | None
    match node:
        case ast.Call(ast.Name("isinstance"), [subject, kinds]):
            subjects = [subject]
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments) if name in _ASKING:
            subjects, kinds = arguments, None
        case (
            ast.Subscript(subject)
            | ast.Starred(subject, ast.Load())
            | ast.Assign([ast.Tuple() | ast.List()], subject)
            | ast.Attribute(subject, "values" | "__class__")
            | ast.For(_, subject)
            | ast.comprehension(_, subject)
            | ast.Match(subject)
        ):
            subjects, kinds = [subject], None
        case _:
            return
    yield from ((node, each, kinds) for each in subjects if not isinstance(each, ast.Starred | ast.Constant))
