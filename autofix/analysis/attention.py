"""Follows a padded axis through attention, to show that a key mask keeps the padding from every real position."""

from __future__ import annotations

import enum
from typing import Any

import torch

from autofix.analysis.rows import Arguments, Rows, RowTracker, symbolic_axes


class Stage(enum.Enum):
    MASK = "the key mask"
    SCORES = "a value for each pair of positions"
    MASKED = "scores with the key mask added"
    WEIGHTS = "zero for each key that is padding"


class AttentionTracker(RowTracker):
    """Positions stay apart, as rows do, except where masked attention weights combine them."""

    def _counts(self, given: Arguments, name: str) -> Any:
        # The padding follows the real positions, so each keeps its number.
        return (
            Rows()
            if name == "arange" and not isinstance(given.get("start"), torch.SymInt)
            else super()._counts(given, name)
        )

    def follow(
        self, func: Any, name: str, given: Arguments, operands: list[tuple[str, torch.Tensor]], result: torch.Tensor
    ) -> Any:
        kinds = [self.kind_of(x) for _, x in operands]
        stages, axes = {kind for kind in kinds if isinstance(kind, Stage)}, symbolic_axes(result)
        is_square = axes == [result.dim() - 2, result.dim() - 1]
        if name.startswith("_scaled_dot_product") and stages == {Stage.MASK}:
            is_by_position = all(symbolic_axes(x) == [x.dim() - 2] for key, x in operands if key != "attn_mask")
            return Rows() if is_by_position and axes == [result.dim() - 2] else None
        if len(operands) == 1 and stages and (func.is_view or name in ("clone", "_to_copy", "_unsafe_view")):
            keeps_keys = len(axes) >= len(symbolic_axes(operands[0][1])) and axes[-1] == result.dim() - 1
            return kinds[0] if keeps_keys and name not in ("transpose", "permute", "t") else None
        if name in ("mm", "bmm", "baddbmm") and is_square and stages <= {Stage.MASK}:
            return Stage.MASKED if stages else Stage.SCORES
        if name in ("mm", "bmm") and kinds == [Stage.WEIGHTS, Rows()]:
            return Rows() if axes == [result.dim() - 2] else None
        if name in ("_softmax", "_safe_softmax") and stages == {Stage.MASKED}:
            return Stage.WEIGHTS if given["dim"] in (-1, result.dim() - 1) else None
        if is_square and name == "add" and stages & {Stage.MASK, Stage.MASKED} and Stage.WEIGHTS not in stages:
            return Stage.MASKED
        is_pointwise = torch.Tag.pointwise in func.tags or name in ("masked_fill", "tril", "triu")
        if is_square and is_pointwise and stages <= {Stage.SCORES}:
            return Stage.SCORES
        return super().follow(func, name, given, operands, result)
