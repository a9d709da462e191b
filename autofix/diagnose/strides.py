"""Finds a write that reaches an input for some strides only. Export settles it by the example's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.torch_private import schema_of, tensor_version, tree_map_only
from autofix.torch_private.stacks import parse_stack

MOST_ORDERS = 24


def writes_by_strides(suite: Suite, patches: PatchSet, program: ExportedProgram) -> Iterator[Obstacle]:
    """Yield a write to the result of `contiguous()`, `reshape()` or their kin, which may or may not be an input."""
    writes = [node for node in program.graph.nodes if _may_write_input(node, program)]
    if not writes:
        return
    rank = max(leaf.dim() for leaf in suite.reference.example.leaves if isinstance(leaf, torch.Tensor))
    orders = [*itertools.islice(itertools.permutations(range(rank)), MOST_ORDERS), None]
    if len({count for order in orders if (count := _writes_seen(suite, order)) is not None}) > 1:
        message = "this writes to the input itself or to a copy, depending on the input's strides; `clone()` it first"
        frames = model_frames(parse_stack(writes[-1].meta.get("stack_trace") or ""), patches)
        yield Obstacle(Kind.MISMATCH, message, frames)


def _may_write_input(node: Any, program: ExportedProgram) -> bool:
    schema = schema_of(node.target)
    if not schema or not schema.is_mutable:
        return False
    node = node.kwargs.get("out", node.args[0])
    while isinstance(node, torch.fx.Node) and node.op == "call_function" and node.args:
        if (schema := schema_of(node.target)) and not any(each.alias_info for each in schema.returns):
            return False
        node = node.args[0]
    return getattr(node, "name", None) in program.graph_signature.user_inputs


def _writes_seen(suite: Suite, order: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Count the writes to each input, with its axes stored in this order, or with gaps. None if the call fails."""
    given: list[tuple[torch.Tensor, int]] = []

    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        if order is None:
            tensor = torch.stack([tensor, tensor], -1)[..., 0]
        else:
            axes = [axis for axis in order if axis < tensor.dim()]
            tensor = tensor.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])
        given.append((tensor, tensor_version(tensor)))
        return tensor

    module = suite.reference.copy()
    module.register_forward_pre_hook(lambda _, *inputs: tree_map_only(torch.Tensor, laid_out, inputs), with_kwargs=True)
    if suite.reference.runner(module)(suite.reference.example).error is not None:
        return None
    return tuple(tensor_version(tensor) - version for tensor, version in given)
