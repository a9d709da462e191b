"""One input to a model."""

from __future__ import annotations

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autofix.torch_private import TreeSpec, tree_flatten, tree_unflatten


class Trait(enum.Enum):
    """How a drawn input departs from ordinary ones."""

    STRAY = "breaks a relation, or has signs that the example lacks: a repair may refuse it, but never miscompute it"
    INVALID = "breaks a relation that the report lists"
    EMPTY = "has a segment of length 0"
    THRESHOLD = "has values exactly on a constant of the code"
    NON_FINITE = "holds NaN or infinity"


@dataclass(frozen=True, eq=False)
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traits: frozenset[Trait] = frozenset()
    choices: Mapping[str, int] = field(default_factory=dict)
    """The decisions that drew it, for shrinking. Empty for inputs that the user gave."""
    on_host: frozenset[int] = frozenset()
    """The leaves that the caller keeps on the CPU beside a model on a GPU, as lengths often are."""
    borrowed: frozenset[int] = frozenset()
    """The leaves whose values come from the user's own examples. No report or counterexample may hold those."""
    has_gaps: bool = False
    """Whether the model gets each tensor as every second entry of a larger one. A clone would close such gaps."""

    @functools.cached_property
    def _flat(self) -> tuple[list[Any], TreeSpec]:
        return tree_flatten((self.args, self.kwargs))

    @property
    def leaves(self) -> list[Any]:
        return list(self._flat[0])

    @property
    def structure(self) -> TreeSpec:
        return self._flat[1]

    def with_leaves(self, leaves: list[Any]) -> Sample:
        args, kwargs = tree_unflatten(leaves, self.structure)
        return replace(self, args=args, kwargs=kwargs)

    def all_borrowed(self) -> Sample:
        return replace(self, borrowed=frozenset(range(len(self.leaves))))

    def fresh(self) -> Sample:
        """A copy that a model may write to."""

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            has_gaps = self.has_gaps and tensor.layout == torch.strided
            return torch.stack([tensor, tensor], -1)[..., 0] if has_gaps else tensor.clone()

        return self._mapped(lambda _, x: copied(x.detach()) if isinstance(x, torch.Tensor) else copy.deepcopy(x))

    def layouts(self) -> Iterator[Sample]:
        """Yield it with gaps between its entries, then with its last four axes stored in each order."""

        def stored(order: list[int], _: int, leaf: Any) -> Any:
            if getattr(leaf, "layout", None) != torch.strided:
                return leaf
            axes = [axis for axis in order if axis < leaf.dim()]
            return leaf.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])

        yield replace(self, has_gaps=True)
        rank = max((leaf.dim() for leaf in self.leaves if isinstance(leaf, torch.Tensor)), default=0)
        for last in itertools.permutations(range(first := max(rank - 4, 0), rank)):
            yield self._mapped(functools.partial(stored, [*range(first), *last]))

    def _mapped(self, change: Callable[[int, Any], Any]) -> Sample:
        return self.with_leaves([change(index, leaf) for index, leaf in enumerate(self.leaves)])

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Sample:
        """Floating-point tensors take `dtype`; the others keep theirs."""

        def moved(index: int, tensor: torch.Tensor) -> torch.Tensor:
            place = None if index in self.on_host else device
            return tensor.to(device=place, dtype=dtype if tensor.is_floating_point() else None)

        return self._mapped(lambda index, leaf: moved(index, leaf) if isinstance(leaf, torch.Tensor) else leaf)

    def size(self, leaf: int, axis: int) -> int:
        value = self.leaves[leaf]
        return int(value.shape[axis] if isinstance(value, torch.Tensor) else value)

    def elements(self) -> int:
        return sum(leaf.numel() for leaf in self.leaves if isinstance(leaf, torch.Tensor))


def describe(sample: Sample, names: list[str]) -> dict[str, str]:
    """Each tensor's shape, with its values where they are few whole numbers, as lengths are."""
    described = {}
    for index, (name, leaf) in enumerate(zip(names, sample.leaves)):
        if isinstance(leaf, torch.Tensor):
            few = leaf.numel() <= (1 if leaf.is_floating_point() else 12) and index not in sample.borrowed
            described[name] = str(leaf.tolist()) if few else f"shape {tuple(leaf.shape)}"
        elif isinstance(leaf, int | float):
            described[name] = repr(leaf)
    return described


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
