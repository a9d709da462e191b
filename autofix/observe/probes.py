"""Runs a clone of the model with chosen expressions and statements reporting to a callback."""

from __future__ import annotations

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn

from autofix.analysis.purity import resolver
from autofix.rebuild.builder import Builder
from autofix.rebuild.clones import PROBE, Instrumentation
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import Function, FunctionId
from autofix.source.locate import extent
from autofix.source.patchset import PatchSet


def executed_functions(suite: Suite, patches: PatchSet) -> dict[FunctionId, ast.FunctionDef]:
    return {key: patches.function(key) for key in suite.calls.executed if key in patches.source(key.path).functions}


def calls_named(
    suite: Suite, names: Container[str], patches: PatchSet | None = None
) -> dict[FunctionId, list[ast.Call]]:
    """Return the calls of functions with these names, whatever they were imported as."""
    calls = defaultdict(list)
    for key, function in executed_functions(suite, patches or PatchSet()).items():
        resolve = resolver(suite.globals.get(key.path, {}))
        for call in _calls_in(function):
            written = getattr(call.func, "attr", getattr(call.func, "id", ""))
            if str(getattr(resolve(call.func), "__name__", written)) in names:
                calls[key].append(call)
    return dict(calls)


@functools.lru_cache(maxsize=1024)
def _calls_in(function: ast.FunctionDef) -> list[ast.Call]:
    return [node for node in ast.walk(function) if isinstance(node, ast.Call)]


def probed(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, Iterable[ast.AST]], see: Callable[[Any, Any], None]
) -> Runner:
    """`see(node, value)` gets each expression's value, and for a statement the variables just before it."""

    def watch(node: Any, value: Any) -> Any:
        see(node, value)
        return value

    return suite.reference.runner(probed_module(suite, patches, nodes, watch))


def forced(suite: Suite, patches: PatchSet, key: FunctionId, test: ast.expr, outcome: bool) -> Runner:
    """The model with one test always coming out one way."""
    return suite.reference.runner(probed_module(suite, patches, {key: [test]}, lambda node, value: outcome))


def probed_module(
    suite: Suite,
    patches: PatchSet,
    nodes: Mapping[FunctionId, Iterable[ast.AST]],
    change: Callable[[Any, Any], Any],
) -> nn.Module:
    """A module in which each of the expressions has the value that `change(node, value)` returns."""
    listed = [(key.path, node) for key, found in nodes.items() for node in found]
    numbers = {(path, type(node), extent(node)): number for number, (path, node) in enumerate(listed)}

    def probe(number: int, *value: Any) -> Any:
        frame = sys._getframe(1)
        return change(listed[number][1], value[0] if value else (frame.f_globals, dict(frame.f_locals)))

    def rewrite(key: FunctionId, function: Function) -> None:
        _Wrap(key.path, numbers).generic_visit(function)

    builder = Builder(suite.reference.copy, suite.calls, patches, Instrumentation(frozenset(nodes), rewrite, probe))
    return builder.build()


def record_calls(suite: Suite, patches: PatchSet) -> None:
    """Add to the call graph the functions that run only once these patches apply."""
    runner = suite.reference.runner(Builder(suite.reference.copy, suite.calls, patches).build())

    def note(key: FunctionId, frame: FrameType) -> None:
        suite.globals.setdefault(key.path, frame.f_globals)

    for case in suite.observed:
        runner(case.sample, suite.calls.recording(note, runner.held))


class _Wrap(ast.NodeTransformer):
    def __init__(self, path: str, numbers: Mapping[Any, int]) -> None:
        self._path, self._numbers = path, numbers

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr | ast.stmt):
            return node if isinstance(node, ast.pattern) else self.generic_visit(node)
        number = self._numbers.get((self._path, type(node), extent(node)))
        self.generic_visit(node)
        if number is None:
            return node
        arguments: list[ast.expr] = [ast.Constant(number), *([node] if isinstance(node, ast.expr) else [])]
        call = ast.copy_location(ast.Call(ast.Name(PROBE, ast.Load()), arguments, []), node)
        return call if isinstance(node, ast.expr) else [ast.copy_location(ast.Expr(call), node), node]


def observable(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions under `node` that can be passed through a call."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.JoinedStr):
            yield child
            continue
        if isinstance(child, ast.pattern | ast.arguments) or child is getattr(node, "annotation", None):
            continue
        if isinstance(child, ast.expr) and isinstance(getattr(child, "ctx", ast.Load()), ast.Load):
            parts = child.elts if isinstance(child, ast.Tuple) else [child]
            if not isinstance(child, ast.Starred | ast.Constant) and not any(isinstance(p, ast.Slice) for p in parts):
                yield child
        yield from observable(child)
