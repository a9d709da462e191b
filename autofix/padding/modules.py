"""The live padded module, and `trim`."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autofix.torch_private import tree_flatten, tree_leaves, tree_unflatten


def trim(outputs: Any, shapes: Any) -> Any:
    """Cut each padded tensor of `outputs` back to its true shape. Raises OverflowError if `shapes` holds -1."""
    leaves, structure = tree_flatten(outputs)
    sizes = tree_leaves(shapes)
    if len(sizes) != len(leaves):
        raise ValueError(f"outputs has {len(leaves)} parts and shapes has {len(sizes)}; pass both halves of one result")
    trimmed = []
    for padded, shape in zip(leaves, sizes):
        shape = None if shape is None else shape.tolist()
        if shape and min(shape) < 0:
            raise OverflowError(
                "a size exceeded its maximum, or a check of the model failed, so the outputs are not valid"
            )
        if shape is not None and (len(shape) != padded.ndim or any(n > most for n, most in zip(shape, padded.shape))):
            raise ValueError(f"the shape {shape} does not fit in an output of shape {list(padded.shape)}")
        trimmed.append(padded if shape is None else padded[tuple(map(slice, shape))])
    return tree_unflatten(trimmed, structure)


class Trimmed(nn.Module):
    """A padded function that returns what the original does, for comparing the two."""

    def __init__(self, function: Callable[..., Any], like: Any) -> None:
        super().__init__()
        self.function = function
        self._numbers = [isinstance(leaf, int | float) for leaf in tree_leaves(like)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(trim(*self.function(*args, **kwargs)))
        is_alike = len(leaves) == len(self._numbers)
        return tree_unflatten(
            [x.item() if is_alike and self._numbers[i] else x for i, x in enumerate(leaves)], structure
        )


def with_padded_forward(module: nn.Module, code: str) -> nn.Module:
    module.__class__ = _subclass(type(module), code)  # type: ignore[arg-type]
    return module


@functools.lru_cache(maxsize=16)
def _subclass(base: type, code: str) -> type:
    filename = f"<autofix padded {hashlib.sha256(code.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"torch": torch}
    exec(compile(code, filename, "exec", dont_inherit=True), namespace)

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return revive, (base, code), self.__getstate__()

    members = {
        "forward": namespace["forward"],
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base)(base.__name__, (base,), members)


def revive(base: type, code: str) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base, code))
