"""Finds the variables through which a function's own lambdas, local functions and generators may run later."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autofix.analysis.names import bound, loads, own_nodes, parameters, root_name

Closure = ast.FunctionDef | ast.Lambda | ast.GeneratorExp
_KEEPING = {
    "chain", "copy", "cycle", "deque", "dict", "enumerate", "filter", "get", "islice", "items", "iter", "map",
    "partial", "pop", "reversed", "values", "vmap", "zip",
}  # fmt: skip
"""Their results hold what they are given, as a class's do. Other calls are taken to be done with it."""


def closures_by_holder(
    function: ast.FunctionDef, handed_over: Iterable[tuple[str, ast.AST]] = ()
) -> dict[str, set[Closure]]:
    """Return, for each variable, the closures that a use of it may run.

    `handed_over` are further variables, each with a value that a callee may have put into it.
    """
    nodes, held = list(own_nodes(function.body)), defaultdict[str, set[Closure]](set)
    sources: dict[str, list[ast.AST]] = defaultdict(list)
    called = {each.func.id for each in nodes if isinstance(each, ast.Call) and isinstance(each.func, ast.Name)}
    if not any(isinstance(each, Closure) for each in nodes):
        return {}
    for name, value in (*(each for node in nodes for each in _stores(node)), *handed_over):
        sources[name] += _kept(value, name in called)
    for name in sources:
        reached = list(dict.fromkeys(sources[name]))
        for each in reached:
            if isinstance(each, Closure):
                held[name].add(each)
            reached += {more for use in loads(each) for more in sources.get(use.id, ()) if more not in reached}
    return dict(held)


def read_after_return(function: ast.FunctionDef) -> set[str]:
    """Return the variables of the closures that leave the function, in its result or in one of its arguments."""
    results = [("return", x.value) for x in own_nodes(function.body) if isinstance(x, ast.Return) and x.value]
    held = closures_by_holder(function, results)
    leaving = (each for name in ("return", *parameters(function)) for each in held.get(name, ()))
    return {use.id for each in leaving for use in late_reads(each)}


def late_reads(closure: Closure) -> list[ast.Name]:
    """Return the reads that wait until it runs. Defaults and a generator's first iterable are read at once."""
    early = loads(closure.generators[0].iter if isinstance(closure, ast.GeneratorExp) else closure.args)
    return [use for use in loads(closure) if use not in early]


def _stores(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield each variable that the node gives a value, or puts one into."""
    match node:
        case ast.FunctionDef(name):
            yield name, node
            return
        case ast.Assign(targets, value):
            pass
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.AugAssign(target, _, value):
            targets = [target]
        case ast.For(target, value) | ast.NamedExpr(target, value):
            targets = [target]
        case ast.Expr(ast.Call(ast.Attribute(owner), operands, keywords)):
            targets, value = [owner], ast.List([*operands, *(each.value for each in keywords)])
        case _:
            return
    for each in targets:
        root = root_name(each)
        yield from ((name, value) for name in ([root.id] if root else bound(each)))


def _kept(value: ast.AST, is_called: bool) -> Iterator[ast.AST]:
    """Yield the closures and variables that the value may hold. One that `is_called` may wrap any of them."""
    parts = list(ast.iter_child_nodes(value))
    match value:
        case ast.FunctionDef() | ast.Lambda() | ast.GeneratorExp() | ast.Name():
            yield value
            return
        case ast.Call(callee, operands):
            name = getattr(callee, "attr", getattr(callee, "id", ""))
            if name in ("list", "tuple"):
                parts = [getattr(each, "elt", each) for each in operands]
            elif not (is_called or name in _KEEPING or name[:1].isupper()):
                return
    for part in parts:
        yield from _kept(part, is_called)
