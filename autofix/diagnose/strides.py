"""Finds writes, views and tests that depend on an input's strides. Export settles them by the example's."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from autofix.diagnose.copies import needs_sharing, written_by
from autofix.diagnose.divergence import Branches
from autofix.diagnose.export import Program
from autofix.diagnose.frozen import dropped_branches
from autofix.diagnose.obstacle import Kind, Obstacle, node_frames
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample
from autofix.observe.probes import calls_named, executed_functions, probed_module
from autofix.rebuild.state import memory_of
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Outcome, Runner
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.targets.base import all_nodes, operands_of, operator_of
from autofix.torch_private import schema_of, tensor_version
from autofix.torch_private.causes import Cause

_READS_STRIDES = ("is_contiguous", "stride")
_VIEW_OR_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


def writes_by_strides(suite: Suite, patches: PatchSet, program: ExportedProgram) -> Iterator[Obstacle]:
    """Yield a write to the result of `contiguous()`, `reshape()` or their kin, which may or may not be an input."""
    writes = [node for node in program.graph.nodes if _may_write_input(node, program)]
    if not writes:
        return
    outcomes = map(suite.reference.run, suite.reference.example.layouts())
    if len(set(map(_writes_seen, outcomes)) - {None}) > 1:
        message = "this writes to the input itself or to a copy, depending on the input's strides; `clone()` it first"
        yield Obstacle(Kind.MISMATCH, message, node_frames(writes[-1], patches))


def _may_write_input(node: Any, program: ExportedProgram) -> bool:
    node = written_by(node)
    while isinstance(node, torch.fx.Node) and node.op == "call_function" and node.args:
        if (schema := schema_of(node.target)) and not any(each.alias_info for each in schema.returns):
            return False
        node = node.args[0]
    return getattr(node, "name", None) in program.graph_signature.user_inputs


def _writes_seen(outcome: Outcome) -> tuple[int, ...] | None:
    """Count the writes to each input. None if the call failed."""
    if outcome.inputs is None:
        return None
    return tuple(tensor_version(x) for x in outcome.inputs.leaves if isinstance(x, torch.Tensor))


def writes_after_other_strides(suite: Suite, patches: PatchSet, program: ExportedProgram) -> Iterator[Obstacle]:
    """Yield a `reshape` or its kin that a fix has turned from a copy into a view, or back, if a write shows that."""
    nodes = [node for node in all_nodes(program) if operator_of(node) in _VIEW_OR_COPY and needs_sharing(node)]
    if not nodes or not suite.is_changed_by(patches):
        return
    runner = suite.reference.runner(probed_module(suite, patches, {}, lambda _, value: value))
    for case in suite.observed:
        eager, exporting = _Reshapes(), _Reshapes()
        for watch, mode in ((eager, contextlib.nullcontext()), (exporting, as_if_exporting())):
            with mode:
                runner(case.sample, watch)
        before, after = eager.written(), exporting.written()
        if any(before[place] != after[place] for place in before.keys() & after.keys()):
            message = (
                "a fix gives this tensor other strides, which decide whether a write reaches it; `clone()` it first"
            )
            yield Obstacle(Kind.MISMATCH, message, node_frames(nodes[0], patches))
            return


class _Reshapes(TorchFunctionMode):
    """Keeps the operand and the result of each call that gives a view or a copy, as the strides allow."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, dict[torch.Tensor, int]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _VIEW_OR_COPY and args and result.numel():
            place = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe(1))]
            own = next((each for each in place if is_model_code(each[0].co_filename)), None)
            self._calls.append((own, {each: tensor_version(each) for each in (args[0], result)}))
        return result

    def written(self) -> dict[Any, set[bool]]:
        """Return, for each call in the code whose operand or result was later written, whether it copied."""
        found = defaultdict(set)
        for place, versions in self._calls:
            if any(tensor_version(each) != version for each, version in versions.items()):
                found[place].add(len({*map(memory_of, versions)}) > 1)
        return found


def views_by_strides(
    suite: Suite, patches: PatchSet, program: Program, miscomputes: Callable[[Runner, Sample], bool]
) -> Iterator[Obstacle]:
    """Yield an `as_strided` that reads other entries when an input has other strides. Back ends take no strides."""
    views = [node for node in all_nodes(program.exported) if operator_of(node) == "as_strided"]
    views = [node for node in views if not operands_of(node.args[0], "copy_")] or views  # not yet repaired
    if not views or not program.target.keeps_effects:
        return
    runners = [suite.reference.runner(each) for each in (program.undecomposed, program.decomposed)]
    if any(itertools.starmap(miscomputes, itertools.product(runners, _layouts(suite)))):
        message = "export keeps the example's strides, so on a transposed or sliced input this reads other entries"
        yield Obstacle(Kind.MISMATCH, message, node_frames(views[0], patches), cause=Cause.STRIDES)


def tests_of_strides(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each test that other strides settle the other way, unless both branches do the same arithmetic."""
    if calls_named(suite, _READS_STRIDES, patches):
        branches = Branches(suite, patches, executed_functions(suite, patches))
        dropped = dropped_branches(suite, patches, branches, [suite.reference.example], _layouts(suite))
        for test in (test for test, raises in dropped if not raises):  # any program may raise on other strides
            message = "export keeps only the branch that the example's strides take"
            yield Obstacle(Kind.MISMATCH, message, (branches.frame(test),))


def _layouts(suite: Suite) -> list[Sample]:
    """Return the example with gaps and in other orders of its axes, the reverse first, as far as the budget allows."""
    with_gaps, *orders = suite.reference.example.layouts()
    return [with_gaps, *orders[::-1]][: suite.reference.budget.scaled(len(orders) + 1, 2)]
