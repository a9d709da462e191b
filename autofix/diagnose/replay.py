"""Runs a program node by node on an input that it refuses, to find the line to blame."""

from __future__ import annotations

from typing import Any

import torch

from autofix import torch_private
from autofix.diagnose.guards import Guards
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.inputs.sample import Sample
from autofix.source.locate import Frame
from autofix.source.patchset import PatchSet
from autofix.torch_private.causes import Cause, summary
from autofix.torch_private.stacks import parse_stack


class _Replay(torch.fx.Interpreter):
    last: torch.fx.Node | None = None
    strided: torch.fx.Node | None = None
    """The first operation whose result export took to be contiguous, and which is not."""

    def run_node(self, n: torch.fx.Node) -> Any:
        self.last = n
        result = super().run_node(n)
        is_strided = n.op == "call_function" and isinstance(result, torch.Tensor) and not result.is_contiguous()
        if self.strided is None and is_strided and torch_private.is_known_contiguous(n.meta.get("val")):
            self.strided = n
        return result


def failing_node(
    program: torch.fx.GraphModule, guards: Guards, sample: Sample, patches: PatchSet, error: BaseException
) -> Obstacle:
    """Why a program that exported refuses an input."""
    if guard := guards.violated_by([sample]) or guards.asserted(str(error)):
        return guard
    # A data-dependent size that equals an input's inherits export's belief that the input's is at least 2.
    is_inherited = ">= 2 on node" in str(error)
    condition = guards.sizes_not_one(sample) if is_inherited else None
    if is_inherited and condition is None and (guard := guards.asserted()):
        return guard
    inputs, replay = sample.fresh(), _Replay(program)
    frames: tuple[Frame, ...] = ()
    try:
        with torch.no_grad():
            replay.run(*inputs.args, *inputs.kwargs.values())
    except Exception as replayed:
        frames = model_frames(parse_stack(str(replayed)), patches)
    is_view = getattr(replay.last, "target", None) is torch.ops.aten.view.default
    strided = parse_stack(replay.strided.meta.get("stack_trace") or "") if replay.strided else []
    return Obstacle(
        Kind.MISMATCH,
        f"the exported program refuses a valid input: {summary(error)}",
        frames,
        condition,
        is_torchs_own=True,
        cause=Cause.DIVERGES if condition is None else Cause.OPERATOR_GUARD,
        sources=model_frames(strided, patches)[-1:] if is_view else (),
    )
