"""Runs a model with other rounding: in float64, also where kernels or memory are lacking, or with nudged lookups."""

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


class NudgedLookups(TorchDispatchMode):
    """Moves embeddings by one rounding step, which is to a model of ids what nudged inputs are to one of floats."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_lookup = func is torch.ops.aten.embedding.default and result.is_floating_point()
        return nudged(result, self._generator) if is_lookup else result


def nudged(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    step = torch.randint(-1, 2, values.shape, generator=generator) * torch.finfo(values.dtype).eps
    moved = (values.cpu().double() * (1 + step.double())).to(values)
    # Small whole numbers in a float tensor are counts or flags, and carry no rounding error.
    return torch.where((values == values.round()) & (values.abs() < 2**24), values, moved)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.double() if values.is_floating_point() else values


def _fits_float32(values: torch.Tensor) -> bool:
    """A mask fill that overflowed could turn results into NaN, which would pass for unbounded rounding error."""
    return values.dtype == torch.float64 and torch.equal(values.isfinite(), values.float().isfinite())
