"""Keeps traced and fuzzed values out of globals and closures, which the user's own model reads too."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from autofix.analysis.names import bound, parameters, root_name
from autofix.observe.probes import executed_functions
from autofix.rebuild.closures import contents_of, held_functions
from autofix.rebuild.state import Snapshot, reachable
from autofix.running.suite import Suite
from autofix.source.locate import function_of
from autofix.source.patchset import PatchSet

_STORING = ("append", "extend", "insert", "add", "update", "setdefault")


@contextlib.contextmanager
def keeping_outer_variables(suite: Suite) -> Iterator[None]:
    """Put back each one that the model's code assigns or stores in."""
    functions = executed_functions(suite, PatchSet())
    names = {key: set(outer_writes(function)) for key, function in functions.items()}
    tables = [(suite.globals.get(key.path, {}), name) for key, own in names.items() for name in own]
    places = [(table, name, table[name]) for table, name in tables if name in table]
    cells: list[tuple[CellType, Any]] = []
    for function in _known_functions(suite) if any(names.values()) else ():
        own = names.get(function_of(function.__code__), ())  # type: ignore[arg-type]
        variables = zip(function.__code__.co_freevars, function.__closure__ or ())
        cells += [(cell, value) for name, cell in variables if name in own for value in contents_of(cell)]
    snapshot = Snapshot([each[-1] for each in (*places, *cells)])
    try:
        yield
    finally:
        snapshot.restore()
        for table, name, value in places:
            table[name] = value
        for cell, value in cells:
            cell.cell_contents = value


def _known_functions(suite: Suite) -> list[FunctionType]:
    """Return those that the model holds, and the global ones of its files."""
    return held_functions([*reachable(suite.reference.pristine), *suite.globals.values()])


def outer_writes(function: ast.FunctionDef) -> Iterator[str]:
    """Yield the globals and closure variables that it assigns or stores in."""
    nodes = list(ast.walk(function))
    declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    own = {*parameters(function), *bound(function.body)} - declared
    yield from declared
    for node in nodes:
        is_store = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        is_growth = isinstance(node, ast.Attribute) and node.attr in _STORING
        if (is_store or is_growth) and (root := root_name(node)) and root.id not in own:
            yield root.id
