"""Finds a write in place that reaches another variable in eager mode, and not through the copy that export makes."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.analysis.names import loads
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.probes import executed_functions, probed_module
from autofix.rebuild.state import memory_of
from autofix.running.emulation import as_if_exporting, as_in_eager_mode
from autofix.running.suite import Suite
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operator_of
from autofix.torch_private import (
    TorchDispatchMode,
    is_mutating,
    schema_of,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

_COPYING = ("cond", "while_loop", "scan", "clone", "index", "index_select", "where", "stack")


def writes_past_copies(suite: Suite, patches: PatchSet, program: ExportedProgram) -> Iterator[Obstacle]:
    """Yield a call of a helper whose result may be an older tensor, if one of the two is written and the other read.

    Only the memory is followed, so a write counts even where it changes no value on the inputs at hand.
    """
    if not suite.is_changed_by(patches) or not any(map(_writes_near_a_copy, all_nodes(program))):
        return
    callees = {
        key: [node for node in loads(function.body) if node.id in helpers]
        for key, function in executed_functions(suite, patches).items()
        if (helpers := patches.patch(key.path).helpers)
    }
    frames = {node: frame_of(key, node) for key, found in callees.items() for node in found}
    if not frames:
        return
    nodes = {key: [*found, *_indexed_by(found, patches.function(key))] for key, found in callees.items()}

    def change(node: Any, value: Any) -> Any:
        return copies.of_results(value, frames[node]) if node in frames else copies.of_slice(value)

    module = probed_module(suite, patches, nodes, change)
    runner = suite.reference.runner(module)
    # Export also runs the writes that eager mode skips, or that stand in a branch which is not taken.
    for case, is_exporting in itertools.product(suite.observed, (False, True)):
        with as_if_exporting() if is_exporting else contextlib.nullcontext():
            outcome = runner(case.sample, copies := _Copies())
        copies.read([outcome.result, outcome.inputs and outcome.inputs.leaves, *module.buffers()])
        if copies.found and outcome.error is None:
            message = "under export this gives a copy, which misses a later write in place; write first, or clone"
            yield Obstacle(Kind.MISMATCH, message, (copies.found,))
            return


def _indexed_by(helpers: list[ast.Name], function: ast.FunctionDef) -> Iterator[ast.Subscript]:
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript) and any(each in helpers for each in loads(node.slice)):
            yield from [node] * isinstance(node.ctx, ast.Load)


def _writes_near_a_copy(node: Any) -> bool:
    """Tell whether the node writes to what an operator of a helper may have made, or taken. Few models do."""
    target = written_by(node)
    while isinstance(target, torch.fx.Node):
        users = [*target.users, *(user for view in target.users if _may_be_view(view) for user in view.users)]
        if any(operator_of(each) in _COPYING for each in (target, *users)):
            return True
        target = target.args[0] if _may_be_view(target) else None
    return False


def misses_a_write(copy: torch.fx.Node, source: torch.fx.Node) -> bool:
    """Tell whether, after the copy is made, one of the two is written in place and the other is then still in use."""
    return _is_out_of_step(copy, _sharing(copy), _sharing(source))


def needs_sharing(view: Any) -> bool:
    """Tell whether a copy in the place of this view would miss a write."""
    own = _views_of(view)
    return _is_out_of_step(view, own, [each for each in _sharing(view) if each not in own])


def _is_out_of_step(copy: torch.fx.Node, *sides: list[torch.fx.Node]) -> bool:
    for written, other in itertools.permutations(sides):
        writes = [user for each in written for user in each.users if user > copy and written_by(user) in written]
        if writes and any(each.op == "placeholder" or max(each.users, default=each) > min(writes) for each in other):
            return True
    return False


def _sharing(node: Any) -> list[torch.fx.Node]:
    """Return the nodes that may share its memory."""
    while _may_be_view(node):
        node = node.args[0]
    return _views_of(node)


def _views_of(node: Any) -> list[torch.fx.Node]:
    found = [node]
    for each in found:
        found += [user for user in each.users if _may_be_view(user) and user.args[0] is each]
    return found


def written_by(node: Any) -> Any:
    """Return what the node writes to in place, if anything."""
    schema = schema_of(node.target)
    return node.kwargs.get("out", node.args[0]) if schema and schema.is_mutable else None


def _may_be_view(node: Any) -> bool:
    schema = schema_of(node.target)
    return any(each.alias_info for each in schema.returns) if schema else operator_of(node) == "getitem"


class _Copies(TorchDispatchMode):
    """Copies what helpers return, and follows which side of each copy has missed a write to the other."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, dict[int, Frame]] = defaultdict(dict)
        self._copies_at: dict[int, list[int]] = defaultdict(list)
        self._stale: dict[int, Frame] = {}
        self._written: list[torch.Tensor] = []
        self._kept: list[torch.Tensor] = []
        """No address may be used twice."""
        self._gather: Frame | None = None
        """The helper that has just given a slice, for which export gets an index tensor."""
        self.found: Frame | None = None

    def of_results(self, helper: Callable[..., Any], frame: Frame) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("written") and _reads_through_alias(helper, frame, args, kwargs):
                self.found = self.found or frame
            start = len(self._written)
            # Eager mode shows what shares memory. What a helper writes to, it hands back under export too.
            with contextlib.nullcontext() if kwargs.get("written") else as_in_eager_mode():
                result = helper(*args, **kwargs)
            if isinstance(result, slice):
                with as_if_exporting():
                    self._gather = frame if torch.is_tensor(helper(*args, **kwargs)) else None
            if args and any(each is result for each in _options(args[0])):
                if callable(result):
                    return self._of_choice(result, _options(args[0]), frame)
                if torch.is_tensor(result):
                    return self._standing_for(self._copy(result, frame), _options(args[0]), frame)
            self.read(args if kwargs.get("written") else ())  # a branch that writes gets each operand apart
            own = set(map(memory_of, self._written[start:]))
            if all(memory_of(each) in own for each in _tensors(result)):
                return result
            return tree_map_only(torch.Tensor, lambda x: x if memory_of(x) in own else self._copy(x, frame), result)

        return call

    def _of_choice(self, picked: Callable[..., Any], options: list[Any], frame: Frame) -> Callable[..., Any]:
        """Copy what the picked submodule returns. It stands for each other's result, which another input may pick."""

        def call(*args: Any, **kwargs: Any) -> Any:
            copy = tree_map_only(torch.Tensor, lambda x: self._copy(x, frame), picked(*args, **kwargs))
            for option in (each for each in options if each is not picked):
                with contextlib.suppress(Exception):  # one that is not picked may raise
                    self._standing_for(copy, option(*args, **kwargs), frame)
            return copy

        return call

    def _standing_for(self, copy: Any, options: Any, frame: Frame) -> Any:
        """Return the copy, which now counts as one of each option, since another input may pick that."""
        self._kept += (others := _tensors(options))
        for own, other in itertools.product(map(memory_of, _tensors(copy)), map(memory_of, others)):
            self._twins[own][other] = self._twins[other][own] = frame
        return copy

    def apart(self, operands: Any, frame: Frame) -> Any:
        """Return a copy of each operand, or None unless two of them overlap."""
        given = enumerate(_tensors(operands))
        if not (pairs := [(i, j) for (i, a), (j, b) in itertools.permutations(given, 2) if _overlap(a, b)]):
            return None
        copies = tree_map_only(torch.Tensor, torch.clone, operands)
        memory = list(map(memory_of, _tensors(copies)))
        for first, second in pairs:
            self._twins[memory[first]][memory[second]] = frame
        return copies

    def of_slice(self, value: Any) -> Any:
        frame, self._gather = self._gather, None
        return self._copy(value, frame) if frame else value

    def _copy(self, tensor: torch.Tensor, frame: Frame) -> torch.Tensor:
        if not _tensors(tensor):
            return tensor
        self._kept += [tensor, copy := tensor.clone()]
        # The pieces of a split share their source, and not each other's entries.
        for twin in (memory_of(tensor), *self._copies_at[tensor.data_ptr()]):
            self._twins[twin][memory_of(copy)] = self._twins[memory_of(copy)][twin] = frame
        self._copies_at[tensor.data_ptr()].append(memory_of(copy))
        return copy

    def read(self, values: Any) -> None:
        self.found = self.found or next(filter(None, map(self._stale.get, map(memory_of, _tensors(values)))), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._stale and _reads_values(func):
            self.read((args, kwargs))
        for tensor in _tensors([written_arguments(func, args), (kwargs or {}).get("out")]) if is_mutating(func) else ():
            self._written.append(tensor)
            self._stale |= self._twins[memory_of(tensor)]
        return func(*args, **(kwargs or {}))


def _options(table: Any) -> list[Any]:
    if isinstance(table, dict | torch.nn.ModuleDict):
        return [*table.values()]
    return [*table] if isinstance(table, list | tuple | torch.nn.ModuleList | torch.nn.Sequential) else []


def _reads_through_alias(helper: Callable[..., Any], frame: Frame, args: Any, kwargs: Any) -> bool:
    """Tell whether a loop, or either branch, writes to one operand and then reads another that overlaps it."""
    for first in args[:1] if callable(args[0]) else (True, False):
        watch = _Copies()
        if operands := watch.apart((args[1:], kwargs), frame):
            with watch, as_in_eager_mode(), contextlib.suppress(Exception):  # a branch that is not taken may raise
                helper(first, *operands[0], **operands[1])
        if watch.found:
            return True
    return False


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if memory_of(first) != memory_of(second) or first.element_size() != second.element_size():
        return memory_of(first) == memory_of(second)
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool)
    own, other = (marks.as_strided(each.shape, each.stride(), each.storage_offset()) for each in (first, second))
    own.fill_(True)
    return bool(other.any())


def _reads_values(operator: Any) -> bool:
    name = str(operator).split(".")[1]
    return not (getattr(operator, "is_view", False) or name.startswith("new_") or name.endswith("_like"))


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel()]
