"""The live padded module, `pad` and `trim`."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.torch_private import tree_flatten, tree_leaves, tree_unflatten

Call = tuple[tuple[Any, ...], dict[str, Any]]
JUNK = 12345


def pad(fixed: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Call:
    """Return the `(args, kwargs)` for a static module: each input padded to its maximum, and the true `shapes`.

    Raises ValueError if an input is larger than its maximum.
    """
    padder = getattr(getattr(fixed, "forward", None), "__globals__", {})
    if "MAXIMA" not in padder:
        raise InputError(f'this {type(fixed).__name__} did not come from autofix.repair with sizes="static"')
    if not isinstance(args, tuple):
        raise InputError(f"args must be a tuple of positional inputs, not {type(args).__name__}")
    return padder["pad"](args, kwargs)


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
    """A padded function that takes and returns what the original does, for comparing the two."""

    def __init__(self, function: Callable[..., Any], like: Any, padder: Callable[..., Call] | None = None) -> None:
        super().__init__()
        self.function, self._padder = function, padder
        self._numbers = [isinstance(leaf, int | float) for leaf in tree_leaves(like)]

    def _on_junk(self, given: Sample) -> Any:
        """Call the static function with the worst in the padding, and copy back what it writes to its inputs."""
        assert self._padder is not None
        args, kwargs = self._padder(given.args, given.kwargs)
        padded = tree_leaves((args, {name: kwargs[name] for name in given.kwargs}))
        pairs = [(a, b, tuple(map(slice, b.shape))) for a, b in zip(padded, given.leaves) if a is not b]
        for whole, value, block in pairs:
            is_float, is_narrow = whole.is_floating_point() or whole.is_complex(), whole.element_size() == 1
            whole.fill_(torch.nan if is_float else 1 if is_narrow else JUNK)[block] = value
        result = self.function(*args, **kwargs)
        for whole, value, block in pairs:
            value.copy_(whole[block])
        return result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self._on_junk(Sample(args, kwargs)) if self._padder else self.function(*args, **kwargs)
        leaves, structure = tree_flatten(trim(*result))
        is_alike = len(leaves) == len(self._numbers)
        return tree_unflatten(
            [x.item() if is_alike and self._numbers[i] else x for i, x in enumerate(leaves)], structure
        )


def with_padded_forward(module: nn.Module, code: str) -> nn.Module:
    module.__class__ = _subclass(type(module), code)  # type: ignore[arg-type]
    vars(module).pop("forward", None)  # one on the instance is part of the generated code already
    return module.forward.__globals__["_with_own_state"](module)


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
