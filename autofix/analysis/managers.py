"""Reads from source whether a context manager may swallow an error."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from autofix.analysis.liveness import carries_on, drops_errors, jumps
from autofix.analysis.names import bound, own_nodes, parameters
from autofix.analysis.purity import MOST_DEPTH, Resolve, resolver


def catches(kinds: Iterable[Any], error: Any) -> bool:
    """Tell whether one of these classes takes the error. What is no class could not be resolved, and counts too."""
    return any(not (isinstance(each, type) and isinstance(error, type)) or issubclass(error, each) for each in kinds)


def handles(handler: ast.ExceptHandler, resolve: Resolve, error: Any) -> bool:
    return catches(caught_by(handler, resolve), error)


def caught_by(handler: ast.ExceptHandler, resolve: Resolve) -> list[Any]:
    """Return the handler's classes, also where a constant names a tuple of them."""
    named = map(resolve, getattr(handler.type, "elts", [handler.type])) if handler.type else [BaseException]
    return [kind for each in named for kind in (each if isinstance(each, tuple) else [each])]


def may_swallow(node: ast.expr, resolve: Resolve, error: Any, manager: Any = None, depth: int = 0) -> bool:
    """Tell whether `with node` may carry on after the error. `manager` is its value, if a run has shown that."""
    maker = resolve(node.func) if isinstance(node, ast.Call) else None
    if maker is contextlib.suppress:
        return catches(map(resolve, node.args), error)  # type: ignore[attr-defined]
    if inspect.isgenerator(generator := getattr(manager, "gen", None)):
        return _resumes(generator.gi_code, error, depth)
    if inspect.isgeneratorfunction(function := inspect.unwrap(maker) if callable(maker) else None):
        return _resumes(function, error, depth)
    manager = resolve(node) if manager is None and maker is None else manager
    leave = getattr(maker if manager is None else type(manager), "__exit__", None)
    if leave is None or not hasattr(leave, "__code__"):
        return leave is None  # compiled ones are locks, files and torch's guards
    found = _source(leave)
    results = (getattr(each, "value", None) for each in jumps(found[0].body, ast.Return)) if found else ()
    return not found or any(each and ast.unparse(each) not in ("None", "False") for each in results)


def is_manager(maker: Any) -> bool:
    """Tell whether calling it makes a context manager, which may also serve as a decorator."""
    return hasattr(maker, "__exit__") or (callable(maker) and inspect.isgeneratorfunction(inspect.unwrap(maker)))


def _resumes(generator: Any, error: Any, depth: int) -> bool:
    """Tell whether the generator may end normally after the error is thrown in at its `yield`."""
    if depth > MOST_DEPTH or (found := _source(generator)) is None:
        return True
    function, resolve = found
    for node in own_nodes(function.body):
        if not isinstance(node, ast.Try | ast.With):
            continue
        if not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(node.body)):
            continue
        if isinstance(node, ast.With):
            if any(may_swallow(each.context_expr, resolve, error, depth=depth + 1) for each in node.items):
                return True
        elif drops_errors(node) or any(handles(x, resolve, error) and carries_on(x) for x in node.handlers):
            return True
    return any(isinstance(each, ast.YieldFrom) for each in own_nodes(function.body))


def _source(function: Any) -> tuple[ast.FunctionDef, Resolve] | None:
    """Return the source of any function or code object, also of torch's and Python's own."""
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(node, ast.FunctionDef):
        return None
    names = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    return node, resolver(vars(builtins) | names | dict.fromkeys([*parameters(node), *bound(node.body)]))


def may_catch(statement: ast.AST, resolve: Resolve, error: type[Exception]) -> bool:
    """Tell whether other code of the function may run after this statement's body has raised."""
    managers = statement.items if isinstance(statement, ast.With) else []
    return isinstance(statement, ast.Try) or any(may_swallow(each.context_expr, resolve, error) for each in managers)
