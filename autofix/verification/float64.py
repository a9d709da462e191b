"""Lets a model run in float64 without a copy of its weights, or without kernels for all its operators."""

from __future__ import annotations

from typing import Any

import torch

from autofix.torch_private import TorchDispatchMode, is_mutating, tree_leaves, tree_map_only


class Float32Kernels(TorchDispatchMode):
    """Computes such an operator in float32, where that does nothing but round."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        try:
            return func(*given[0], **given[1])
        except RuntimeError:
            floats = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.is_floating_point()]
            if is_mutating(func) or not floats or not all(map(_fits_float32, floats)):
                raise
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, given)
        return tree_map_only(torch.Tensor, widened, func(*args, **kwargs))


class Float64Operands(TorchDispatchMode):
    """Casts each operator's floating-point operands as it runs, so that only one weight at a time is copied."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "is_view", True) or is_mutating(func):  # a write must reach the tensor itself
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.double() if values.is_floating_point() else values


def _fits_float32(values: torch.Tensor) -> bool:
    """A mask fill that overflowed could turn results into NaN, which would pass for unbounded rounding error."""
    return values.dtype == torch.float64 and torch.equal(values.isfinite(), values.float().isfinite())
