"""Finds lookups by text that holds a size or a value. Export writes a symbol's name into it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


def formatted_sizes(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each text that follows the input and is looked up or compared."""
    functions = executed_functions(suite, patches)
    made = _varying_texts(suite, patches, {key: [*_formatted(each)] for key, each in functions.items()})
    used = _varying_texts(suite, patches, {key: [*_keys(each)] for key, each in functions.items()} if made else {})
    for (key, node), texts in made.items():
        if any(text in whole for text in texts for wholes in used.values() for whole in wholes):
            yield Obstacle(Kind.MISMATCH, "under export this text holds no number to look up", (frame_of(key, node),))


def _varying_texts(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, list[ast.expr]]
) -> dict[tuple[FunctionId, ast.expr], set[str]]:
    """Return the texts of each expression for which they differ between inputs."""
    nodes = {key: found for key, found in nodes.items() if found}
    seen, varying = record(suite, patches, nodes) if nodes else {}, {}
    for key, node in ((key, node) for key, found in nodes.items() for node in found):
        runs = {frozenset(value.plain for value in run if value.type is str) for run in seen.get(node, []) if run}
        if len(runs) > 1:
            varying[key, node] = set[str]().union(*runs)
    return varying


def _formatted(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what makes text of values, apart from messages."""
    match node:
        case ast.Raise() | ast.Assert() | ast.Expr() | ast.withitem():
            return
        case (
            ast.JoinedStr()
            | ast.BinOp(ast.Constant(str()), ast.Mod())
            | ast.BinOp(_, ast.Mod(), ast.Tuple())
            | ast.Call(ast.Attribute(_, "format" | "join") | ast.Name("str" | "repr" | "format"))
        ):
            yield node
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _formatted(child)


def _keys(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yield what is looked up or compared, where a miss raises nothing. In a cache it only costs time."""
    nodes, lookups = list(ast.walk(function)), list[tuple[ast.expr | None, ast.expr]]()
    stores = (each for each in nodes if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store))
    filled = {ast.unparse(each.value) for each in stores}
    for node in nodes:
        match node:
            case ast.Call(ast.Name("setattr"), [table, *_]) | ast.Call(
                ast.Attribute(table, "register_buffer" | "setdefault")
            ):
                filled.add(ast.unparse(table))
            case (
                ast.Call(ast.Attribute(table, "get" | "pop" | "count"), [key, *_])
                | ast.Call(ast.Name("hasattr"), [table, key])
                | ast.Call(ast.Name("getattr"), [table, key, _])
                | ast.Compare(key, [ast.In() | ast.NotIn()], [table])
            ):
                lookups += [(table, key), (table, table)]
            case ast.Compare(left, _, rights):
                lookups += [(None, side) for side in (left, *rights)]
            case ast.Match(text) | ast.Call(ast.Attribute(text, "startswith" | "endswith" | "find")):
                lookups.append((None, text))
    yield from (key for owner, key in lookups if owner is None or ast.unparse(owner) not in filled)
