"""Finds where the model makes a tensor out of export's sight. Export notices only at the end, and names no line."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy
import torch

from autofix.analysis.names import own_nodes
from autofix.analysis.purity import resolver
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import record
from autofix.observe.probes import executed_functions, probed
from autofix.rebuild.builder import Builder
from autofix.rebuild.state import memory_of, reachable
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import TorchDispatchMode, written_arguments

_MAKERS = (copy.copy, copy.deepcopy, torch.autograd.Variable, torch.nn.Parameter, torch.autograd.grad)


def at_its_source(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Obstacle:
    """Return the blocker at the first expression that ran and makes such a tensor, or as it is if there is none."""
    functions = executed_functions(suite, patches)
    suspects = {key: list(_suspects(suite, key, function)) for key, function in functions.items()}
    seen = record(suite, patches, {key: nodes for key, nodes in suspects.items() if nodes})
    for key, nodes in suspects.items():
        for node in nodes:
            values = [part for run in seen.get(node, []) for value in run for part in (value, *value.items)]
            if any(value.is_tensor or value.length for value in values):
                message = f"export does not trace the tensor that `{ast.unparse(getattr(node, 'func', node))}` makes"
                return replace(obstacle, message=message, frames=(frame_of(key, node),))
    return obstacle


def _suspects(suite: Suite, key: FunctionId, function: ast.FunctionDef) -> Iterator[Any]:
    resolve = resolver(suite.globals.get(key.path, {}))
    nodes = list(own_nodes(function.body))
    eager_only = [
        node.orelse for node in nodes if isinstance(node, ast.IfExp) and "torch.compiler" in ast.unparse(node)
    ]
    for node in nodes:
        match node:
            case ast.Attribute(_, "data", ast.Load()) if node not in eager_only:
                yield node
            case ast.Call(callee) if any(resolve(callee) is each for each in _MAKERS):
                yield node


def swapped_data(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each `x.data = value` that gives a tensor other memory. It runs no operator, so export keeps the old."""
    stores = {
        (key, target.value): (node, target)
        for key, function in executed_functions(suite, patches).items()
        for node in ast.walk(function)
        if isinstance(node, ast.Assign)
        for target in ast.walk(ast.Tuple(node.targets))
        if isinstance(target, ast.Attribute) and target.attr == "data" and isinstance(target.ctx, ast.Store)
    }
    for (key, owner), (statement, target) in stores.items():
        if _swaps_memory(suite, patches, key, owner, statement.value):
            message = "export drops an assignment to `.data`; assign to the variable, or write in place with `copy_`"
            yield Obstacle(Kind.MISMATCH, message, (frame_of(key, target),))


def _swaps_memory(suite: Suite, patches: PatchSet, key: FunctionId, owner: ast.expr, value: ast.expr) -> bool:
    given, swaps = list[Any](), list[bool]()

    def see(node: ast.expr, found: Any) -> None:
        if node is value:  # Python computes it first
            given[:] = [found]
        elif torch.is_tensor(found):
            swaps.append(not any(torch.is_tensor(each) and found.is_set_to(each) for each in given))

    runner = probed(suite, patches, {key: [owner, value]}, see)
    for case in [*suite.observed[:2], *suite.witnesses]:
        runner(case.sample)
    return any(swaps)


def written_arrays(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield a write through a tensor to an array that the module holds. Export keeps a copy of its first values."""
    if not any(isinstance(each, numpy.ndarray) for each in reachable(suite.reference.pristine)):
        return
    module = Builder(suite.reference.copy, suite.calls, patches).build()
    buffers = set(map(memory_of, module.buffers()))
    arrays = [each for each in reachable(module) if isinstance(each, numpy.ndarray)]
    runner = suite.reference.runner(module)
    for case in [*suite.observed[:2], *suite.witnesses]:
        runner(case.sample, watch := _ArrayWrites(arrays, buffers))
        if watch.has_written:
            message = "the model writes in place to a numpy array that it holds, and a program does not; use a buffer"
            yield Obstacle(Kind.MISMATCH, message, ())
            return


class _ArrayWrites(TorchDispatchMode):
    def __init__(self, arrays: list[numpy.ndarray], buffers: set[int]) -> None:
        super().__init__()
        self._bounds, self._buffers = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in arrays], buffers
        self.has_written = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for memory in {*map(memory_of, written_arguments(func, args))} - self._buffers:
            self.has_written |= any(start <= memory < end for start, end in self._bounds)
        return func(*args, **(kwargs or {}))
