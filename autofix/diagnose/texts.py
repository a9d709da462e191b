"""Finds lookups by text that holds a size or a value. Export writes a symbol's name into it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import Value, facts_of_each, record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet

_TAKING_APART = ("startswith", "endswith", "find", "split", "encode", "isdigit")


def formatted_sizes(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each text that follows the input and is looked up, compared or taken apart."""
    functions = executed_functions(suite, patches)
    formatted = {key: found for key, each in functions.items() if (found := [*_formatted(each)])}
    made = {
        (key, node): _texts(facts.runs(node))
        for key, facts in facts_of_each(suite, patches, formatted).items()
        for node in formatted[key]
        if len(_texts(facts.runs(node))) > 1
        or any(not facts.is_tensor(x) and facts.follows_data(x) for x in ast.walk(node))
    }
    keys = {key: found for key, each in functions.items() if made and (found := [*_keys(each)])}
    used = [*map(_texts, record(suite, patches, keys).values())] if keys else []
    for (key, node), texts in made.items():
        # A text that no input changes may still hold a number from the data.
        wholes = {whole for runs in used if len(runs) > 1 or len(texts) == 1 for run in runs for whole in run}
        if any(text in whole for run in texts for text in run for whole in wholes):
            message = "under export this text holds no number to look up or take apart"
            yield Obstacle(Kind.MISMATCH, message, (frame_of(key, node),))


def _texts(runs: list[list[Value]]) -> set[frozenset[str]]:
    return {frozenset(value.plain for value in run if value.type is str) for run in runs if run}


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
    """Yield what is looked up, compared or taken apart, where a miss raises nothing. In a cache it only costs time."""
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
            case (
                ast.Match(text)
                | ast.Call(ast.Name("len" | "hash" | "list" | "sorted" | "map"), [*_, text])
                | ast.Subscript(text, ctx=ast.Load())
                | ast.For(_, text)
                | ast.comprehension(_, text)
            ) if not isinstance(text, ast.Starred):
                lookups.append((None, text))
            case ast.Call(ast.Attribute(text, name)) if name in _TAKING_APART:
                lookups.append((None, text))
    yield from (key for owner, key in lookups if owner is None or ast.unparse(owner) not in filled)
