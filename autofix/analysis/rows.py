"""Whether a computation treats the rows of its input independently, so that batches may be merged or cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofix.torch_private import TorchDispatchMode, tree_leaves

Piece = tuple[torch.Tensor, int]
"""A tensor and the axis of its rows."""
_MARKER_COUNTS = (13, 17)


class _RowTracker(TorchDispatchMode):
    """With a prime count of rows, an operator whose result has lost that factor has combined them."""

    def __init__(self, inputs: Sequence[torch.Tensor], count: int) -> None:
        super().__init__()
        self._count = count
        self._derived = {id(tensor): tensor for tensor in inputs}
        self.combined_by: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = str(func).split(".")[1]
        if any(id(leaf) in self._derived for leaf in tree_leaves((args, kwargs))) and not name.startswith("new_"):
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and leaf.numel() % self._count == 0:
                    self._derived[id(leaf)] = leaf
                elif leaf is not None and not name.startswith("_scaled_dot_product"):
                    self.combined_by = self.combined_by or name
        return result


def close(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A screen for candidate rewrites. The verifier has the last word."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    tolerance = max(1e-4, 16 * torch.finfo(want.dtype).eps)
    scale = float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=tolerance, atol=tolerance * scale + 1e-12, equal_nan=True)


def why_rows_interact(compute: Callable[..., torch.Tensor], pieces: Sequence[Piece], result_axis: int) -> str | None:
    """None if each row of the result follows from the same row of the inputs alone."""
    for count in _MARKER_COUNTS:
        inputs = [_with_rows(tensor, axis, count) for tensor, axis in pieces]
        tracker = _RowTracker(inputs, count)
        try:
            with tracker:
                whole = compute(*inputs)
            if tracker.combined_by:
                return f"`{tracker.combined_by}` combines the rows"
            cuts = [1, 5, count - 6]
            groups = zip(*(tensor.split(cuts, axis) for tensor, (_, axis) in zip(inputs, pieces)))
            parts = [compute(*group) for group in groups]
            if [part.shape[result_axis] for part in parts] != [cut * whole.shape[result_axis] // count for cut in cuts]:
                return "the result's rows do not follow the input's"
            if not close(whole, torch.cat(parts, result_axis)):
                return "a row's result depends on the other rows"
        except Exception as error:
            return f"it fails for another count of rows ({type(error).__name__})"
    return None


def _with_rows(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    rows = tensor.index_select(axis, torch.arange(count, device=tensor.device) % tensor.shape[axis])
    if not rows.is_floating_point():
        return rows
    return rows * (0.5 + torch.rand(rows.shape, generator=torch.Generator().manual_seed(0))).to(rows)
