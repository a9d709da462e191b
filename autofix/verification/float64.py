"""Lets a model run in float64 although some of its operators have no kernel for it."""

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
        return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, func(*args, **kwargs))


def _fits_float32(values: torch.Tensor) -> bool:
    """A mask fill that overflowed could turn results into NaN, which would pass for unbounded rounding error."""
    return values.dtype == torch.float64 and torch.equal(values.isfinite(), values.float().isfinite())
