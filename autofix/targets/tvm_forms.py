"""Spellings of plain operations that TVM's importer lacks or miscomputes, for code that autofix generates."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from autofix.targets.base import operator_of

_BINARY = {
    "add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "eq", "ne", "lt", "le", "gt", "ge", "where",
}  # fmt: skip


def respelled(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """The node's result, or None where TVM takes the operation as it is."""
    name, result = operator_of(node), node.meta.get("val")
    if not isinstance(result, torch.Tensor):
        return None

    def tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(dtype) if is_tensor else torch.full((), value, dtype=dtype, device=result.device)

    if name == "scalar_tensor":
        return tensor(args[0], result.dtype)
    if name in _BINARY:
        # TVM gives a number the tensor's dtype, and divides integers as integers.
        *condition, left, right = args
        common = torch.result_type(*map(_sample, (left, right))) if result.dtype == torch.bool else result.dtype
        return getattr(torch, name)(*condition, tensor(left, common), tensor(right, common), **kwargs)
    if name == "repeat" and not all(isinstance(count, int) for count in args[1]):
        value = args[0][(None,) * (len(args[1]) - args[0].dim())]
        for dim, count in enumerate(args[1]):
            if not isinstance(count, int) or count != 1:
                wide = [*value.shape[:dim], count, *value.shape[dim:]]
                value = value.unsqueeze(dim).expand(wide).flatten(dim, dim + 1)
        return value
    if name == "clamp":
        value, low, high = (*args, None, None)[:3]
        value = value if low is None else torch.maximum(tensor(value, result.dtype), tensor(low, result.dtype))
        return value if high is None else torch.minimum(tensor(value, result.dtype), tensor(high, result.dtype))
    if name in ("amax", "amin") or (name in ("any", "all") and len(args) == 1):
        value = args[0].long() if result.dtype == torch.bool else args[0]
        return _extreme(name in ("amax", "any"), value, *args[1:]).to(result.dtype)
    if name == "select" and not (isinstance(args[2], int) and args[2] >= 0):
        value, dim, index = args
        place = tensor(index + value.shape[dim] if isinstance(index, int) else index, torch.long)
        return value.index_select(dim, place[None]).squeeze(dim)
    return None


def _sample(value: Any) -> Any:
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


def _extreme(is_largest: bool, value: torch.Tensor, dims: Any = (), keepdim: bool = False) -> torch.Tensor:
    axes, value = sorted(dim % value.dim() for dim in dims or range(value.dim())), value if is_largest else -value
    for axis in reversed(axes):
        value = value.max(axis, keepdim)[0]
    return value if is_largest else -value
