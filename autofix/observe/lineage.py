"""Tells how a run made its tensors, whatever their values are. That is what export keeps of it."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autofix.torch_private import TorchDispatchMode, tree_leaves, written_arguments


class Lineage(TorchDispatchMode):
    """Keeps, for each tensor's memory, a digest of the operators, numbers and outside tensors that led to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._digests = WeakIdKeyDictionary()

    def of(self, tree: Any) -> int:
        leaves = tree_leaves(tree)
        numbers = repr([each for each in leaves if isinstance(each, int | float | complex | str | torch.dtype)])
        return hash((numbers, *map(self._of_tensor, filter(torch.is_tensor, leaves))))

    def _of_tensor(self, tensor: torch.Tensor) -> Any:
        if (memory := _memory(tensor)) not in self._digests:
            self._digests[memory] = _from_outside(tensor)
        is_dense = memory is not tensor
        return self._digests[memory], is_dense and (tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        digest = self.of((str(func), args, kwargs))
        result = func(*args, **(kwargs or {}))
        written = written_arguments(func, args) if hasattr(func, "overloadpacket") else []
        for place, tensor in enumerate(filter(torch.is_tensor, tree_leaves(result))):
            self._digests.setdefault(_memory(tensor), hash((digest, place)))  # a view changes nothing
        for tensor in filter(torch.is_tensor, [*written, (kwargs or {}).get("out")]):
            self._digests[_memory(tensor)] = digest
        return result


def _memory(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else tensor


def _from_outside(tensor: torch.Tensor) -> int:
    """Return a digest of an input, a weight, or a constant that Python or numpy has made."""
    if isinstance(tensor, torch.nn.Parameter) or _memory(tensor) is tensor:
        return id(tensor) if isinstance(tensor, torch.nn.Parameter) else 0
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return hash(whole.cpu().numpy().tobytes())
