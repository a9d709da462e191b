"""TensorRT, checked on the lowered graph: its limit on rank, and operators that Torch-TensorRT cannot convert."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.targets.base import Rejected, Target, all_nodes

MAX_RANK = 8
_NO_CONVERTER = {
    "while_loop": "a loop operator",
    "scan": "a loop operator",
    "map_impl": "a loop operator",
    "_local_scalar_dense": "a number read from a tensor",
}


def lowered_rank(node: torch.fx.Node) -> int:
    value = node.meta.get("val")
    rank = value.dim() if isinstance(value, torch.Tensor) else 0
    # Torch-TensorRT up to 2.13 lowers `repeat` by putting a new axis before each old one.
    return 2 * rank if node.target is torch.ops.aten.repeat.default else rank


class TensorRT(Target):
    name = "tensorrt"

    def __init__(self, ranks_only: bool = False) -> None:
        self._ranks_only = ranks_only

    def before_padding(self) -> Target:
        return TensorRT(ranks_only=True)

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Callable[..., Any]:
        for node in all_nodes(lowered):
            operator = getattr(node.target, "__name__", "").partition(".")[0]
            if operator in _NO_CONVERTER and not self._ranks_only:
                raise Rejected(node, f'TensorRT has no converter for {_NO_CONVERTER[operator]}; try sizes="padded"')
            if (rank := lowered_rank(node)) > MAX_RANK:
                raise Rejected(
                    node, f"{operator or node.name} is lowered to {rank} dimensions; TensorRT takes {MAX_RANK}"
                )
        return super().load(exported, lowered)

    def describe(self) -> str:
        return f"{super().describe()}, its ranks and operators checked for TensorRT (no engine was built)"
