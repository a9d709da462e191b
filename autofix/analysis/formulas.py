"""Notes which operators made each tensor, to tell whether two runs differ by more than adding a mask of zeros."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from autofix.torch_private import TorchDispatchMode, is_mutating, named_arguments, tree_leaves

_ZERO = -1
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Formulas(TorchDispatchMode):
    """Numbers each formula that it sees. A copy, or a view that keeps all entries in their order, is no new one."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._held: dict[torch.UntypedStorage, tuple[int, Hashable]] = {}
        """The formula that each memory was last given, and the layout in which it was."""
        self.reads: set[int] = set()
        """The formulas whose values Python has read."""

    def mark_as_zero(self, mask: torch.Tensor) -> None:
        self._held[mask.untyped_storage()] = _ZERO, None

    def of(self, tensor: torch.Tensor) -> int:
        """Return the number of the formula. A tensor from outside is a formula of its own."""
        memory, layout = tensor.untyped_storage(), _layout(tensor)
        number, written = self._held.get(memory) or (self._number(memory), None)
        return number if number == _ZERO or layout == written else self._number((number, written, layout))

    def _number(self, formula: Hashable) -> int:
        return self._numbers.setdefault(formula, len(self._numbers))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = func.overloadpacket.__name__.removesuffix("_"), named_arguments(func, args, kwargs or {})
        number = self._formula(name, given)
        known = {each.untyped_storage() for each in tree_leaves(given) if isinstance(each, torch.Tensor)}
        result = func(*args, **(kwargs or {}))
        if name == "_local_scalar_dense":
            self.reads.add(number)
        for place, each in enumerate(tree_leaves(result)):
            if isinstance(each, torch.Tensor) and (is_mutating(func) or each.untyped_storage() not in known):
                self._held[each.untyped_storage()] = self._number((number, place)) if place else number, _layout(each)
        return result

    def _formula(self, name: str, given: dict[str, Any]) -> int:
        leaves = tree_leaves(list(given.values()))
        operands = [self.of(each) for each in leaves if isinstance(each, torch.Tensor)]
        is_unscaled = given.get("alpha", 1) == 1
        if name in _ZEROS or (name in ("_to_copy", "repeat") and operands == [_ZERO]):
            return _ZERO
        if name == "clone":
            return operands[0]
        if name == "add" and is_unscaled and len(operands) == 2 and _ZERO in operands:
            return max(operands)
        if name == "baddbmm" and is_unscaled and operands[0] == _ZERO:
            return self._number(("bmm", *operands[1:], ()))
        return self._number((name, *operands, tuple(repr(x) for x in leaves if not isinstance(x, torch.Tensor))))


def _layout(tensor: torch.Tensor) -> Hashable:
    """Return which entries of its memory the tensor reads in which order, however its axes group them."""
    axes: list[tuple[int, int]] = []
    for size, stride in (each for each in zip(tensor.shape, tensor.stride()) if each[0] != 1):
        outer = axes.pop()[0] if axes and axes[-1][1] == size * stride else 1
        axes.append((outer * size, stride))
    return tensor.storage_offset(), *axes
