"""Finds handlers that carry on after an error which depends on the input. A program has no handlers."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autofix.analysis.liveness import carries_on, drops_errors
from autofix.analysis.managers import is_manager, may_swallow
from autofix.analysis.names import own_nodes
from autofix.analysis.purity import resolver
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.frames import is_model_code
from autofix.observe.facts import Facts, facts_of_each, record
from autofix.observe.operations import BusyLines, Raising
from autofix.observe.probes import executed_functions
from autofix.observe.risks import OF_NUMBERS, OF_OPERATORS, Errors, risk_of, validates
from autofix.rebuild.builder import Builder
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


@dataclass(frozen=True)
class _Guarded:
    """The body of a `try`, or of a `with` that swallows errors, and the errors after which the function carries on."""

    key: FunctionId
    body: Sequence[ast.stmt]
    kinds: tuple[type, ...]

    def catches(self, errors: Errors) -> bool:
        return any(issubclass(error, self.kinds) for error in errors)


def dropped_handlers(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each block that carries on after an operator, or Python's arithmetic, has raised on some values."""
    blocks = list(_guarded(suite, patches))
    for found, block in _raising_operators(suite, patches, blocks):
        yield _obstacle(found, block)
    # A fix may skip an operator that raises, or turn arithmetic that does into operators that do not.
    originals = list(_guarded(suite, PatchSet()))
    for found, block in _raising_operators(suite, PatchSet(), originals) if suite.is_changed_by(patches) else ():
        yield _obstacle(found, _as_patched(block, blocks, patches))
    reached = [(each, _reached(suite, each)) for each in originals if each.catches(OF_NUMBERS)]
    facts = facts_of_each(suite, PatchSet(), {key: None for _, code in reached for key in code})
    for block, code in reached:
        if found := _raising_arithmetic(block, code, facts):
            yield _obstacle(found, _as_patched(block, blocks, patches))


def _as_patched(block: _Guarded, patched: list[_Guarded], patches: PatchSet) -> _Guarded | None:
    patch, line = patches.patch(block.key.path), block.body[0].lineno
    alike = [each for each in patched if each.key.path == block.key.path]
    return min(alike, key=lambda each: abs(patch.original_line(each.body[0].lineno) - line), default=None)


def at_caught_call(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Obstacle:
    """Return the blocker at the first call of a module that raised into a handler. Export notices only later."""
    nodes = ((each.key, node) for each in _guarded(suite, patches) for node in own_nodes(each.body))
    for key, call in ((key, node) for key, node in nodes if isinstance(node, ast.Call)):
        seen = record(suite, patches, {key: [call, call.func]})
        callees, results = ([value for run in seen.get(node, []) for value in run] for node in (call.func, call))
        if len(results) < len(callees) and any(isinstance(value.plain, torch.nn.Module) for value in callees):
            message = "export loses track of the running module when this call raises and the model carries on"
            return replace(obstacle, message=message, frames=(frame_of(key, call),))
    return obstacle


def _obstacle(code: str, block: _Guarded | None) -> Obstacle:
    frames = (frame_of(block.key, block.body[0]),) if block else ()
    return Obstacle(Kind.MISMATCH, f"`{code}` may raise on some values, and export drops this handler", frames)


def _guarded(suite: Suite, patches: PatchSet) -> Iterator[_Guarded]:
    for key, function in executed_functions(suite, patches).items():
        for node in (each for each in ast.walk(function) if isinstance(each, ast.Try | ast.With)):
            resolve = resolver(vars(builtins) | suite.globals.get(key.path, {}))
            if isinstance(node, ast.Try):
                named = [each.type or ast.Name("Exception") for each in node.handlers if carries_on(each)]
                named += [ast.Name("Exception")] * drops_errors(node)
            else:
                calls = [each.context_expr for each in node.items if isinstance(each.context_expr, ast.Call)]
                named = [kind for call in calls if resolve(call.func) is contextlib.suppress for kind in call.args]
                own = [call for call in calls if _is_own_manager(resolve(call.func))]
                errors = (*OF_OPERATORS, *OF_NUMBERS)
                if swallowed := [x for x in errors if any(may_swallow(call, resolve, x) for call in own)]:
                    yield _Guarded(key, node.body, tuple(swallowed))
            values = [resolve(part) for each in named for part in getattr(each, "elts", [each])]
            kinds = [kind for each in values for kind in (each if isinstance(each, tuple) else [each])]
            # What cannot be looked up may be any error.
            yield _Guarded(key, node.body, tuple(each if isinstance(each, type) else Exception for each in kinds))


def _is_own_manager(maker: Any) -> bool:
    code = getattr(inspect.unwrap(getattr(maker, "__exit__", maker)), "__code__", None) if is_manager(maker) else None
    return code is not None and is_model_code(code.co_filename)


def _raising_operators(suite: Suite, patches: PatchSet, blocks: list[_Guarded]) -> Iterator[tuple[str, _Guarded]]:
    if not (blocks := [each for each in blocks if each.catches(OF_OPERATORS)]):
        return
    runner = suite.reference.runner(Builder(suite.reference.copy, suite.calls, patches).build())
    for case in [*suite.observed[:1], *suite.witnesses]:
        runner(case.sample, busy := BusyLines())
        for block in blocks:
            lines = range(block.body[0].lineno, (block.body[-1].end_lineno or 0) + 1)
            if not busy.lines.isdisjoint((block.key.path, line) for line in lines):
                runner(case.sample, watch := Raising(runner.held, block.key.path, lines))
                if watch.found:
                    yield watch.found, block


def _reached(suite: Suite, block: _Guarded) -> dict[FunctionId, list[ast.AST]]:
    """Return the nodes of the block, and of each function that it leads to."""
    functions, found, pending = executed_functions(suite, PatchSet()), {}, [(block.key, block.body)]
    for key, body in pending:
        if key not in found:
            found[key] = [node for statement in body for node in ast.walk(statement)]
            called = {(key, ast.unparse(node.func)) for node in found[key] if isinstance(node, ast.Call)}
            pending += [
                (at, each.body) for at, each in functions.items() if called & suite.calls.callers.get(at, set())
            ]
    return found


def _raising_arithmetic(
    block: _Guarded, code: Mapping[FunctionId, list[ast.AST]], observed: Mapping[FunctionId, Facts]
) -> str:
    """Return the part of the code that may raise one of the block's errors."""
    is_aimed = not block.catches((Exception,))  # a handler of every error is seldom meant for a size
    for key, nodes in code.items():
        facts = observed[key]
        for node in nodes:
            errors, operands = risk_of(node, facts, PatchSet().function(key))
            is_traced = (facts.follows_data(each) or (is_aimed and not facts.is_static(each)) for each in operands)
            if block.catches(errors) and (any(is_traced) or validates(node, facts)):
                return ast.unparse(node)
    return ""
