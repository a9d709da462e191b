"""Notes which operators made each tensor, to tell whether two runs differ by more than adding a mask of zeros."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from autofix.torch_private import TorchDispatchMode, is_mutating, named_arguments, tree_leaves

_ZERO = -1
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Formulas(TorchDispatchMode):
    """Numbers each formula that it sees. Views and copies are left out, since any input shows a wrong layout."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._held: dict[torch.UntypedStorage, int] = {}
        self.reads: set[int] = set()
        """The formulas whose values Python has read."""

    def mark_as_zero(self, mask: torch.Tensor) -> None:
        self._held[mask.untyped_storage()] = _ZERO

    def of(self, tensor: torch.Tensor) -> int:
        """Return the number of the formula. A tensor from outside is a formula of its own."""
        memory = tensor.untyped_storage()
        return self._held[memory] if memory in self._held else self._number(memory)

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
                self._held[each.untyped_storage()] = self._number((number, place)) if place else number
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
