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
from autofix.padding.rows import rows_test
from autofix.torch_private import tree_flatten, tree_flatten_with_path, tree_leaves, tree_unflatten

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
    """Cut each padded tensor of `outputs` back to its true shape. Raises OverflowError if `shapes` holds -1.

    A list with one item for each row, which comes back as a single item with a leading row axis, is rebuilt.
    """
    sizes, structure = tree_flatten(shapes, _is_rows)
    counts = len(tree_leaves(outputs)), len(tree_leaves(shapes))
    if counts[0] != counts[1]:
        raise ValueError(f"outputs has {counts[0]} parts and shapes has {counts[1]}; pass both halves of one result")
    if not any(map(_is_rows, sizes)):
        leaves, structure = tree_flatten(outputs)
        return tree_unflatten(list(map(_cut, leaves, sizes)), structure)
    parts = zip(structure.flatten_up_to(outputs), sizes)
    return tree_unflatten([(_rows if _is_rows(shape) else _cut)(part, shape) for part, shape in parts], structure)


_is_rows = rows_test(lambda shape: getattr(shape, "ndim", 0) == 2)


def _true_sizes(shape: Any) -> list[int]:
    if min(sizes := shape.tolist(), default=0) < 0:
        raise OverflowError("a size exceeded its maximum, or a check of the model failed, so the outputs are not valid")
    return sizes


def _cut(padded: Any, shape: Any) -> Any:
    if shape is None:
        return padded
    sizes = _true_sizes(shape)
    if len(sizes) != padded.ndim or any(size > most for size, most in zip(sizes, padded.shape)):
        raise ValueError(f"the shape {sizes} does not fit in an output of shape {list(padded.shape)}")
    return padded[tuple(map(slice, sizes))]


def _rows(stacked: list[Any], shapes: list[Any]) -> list[Any]:
    """Each row of these shapes starts with the true number of rows."""
    leaves, structure = tree_flatten(stacked[0])
    tables = tree_leaves(shapes[0])
    first = next(table for table in tables if table is not None)
    return [
        structure.unflatten(
            [None if table is None else _cut(x[row], table[row, 1:]) for x, table in zip(leaves, tables)]
        )
        for row in range(_true_sizes(first[0])[0] if len(first) else 0)
    ]


class Trimmed(nn.Module):
    """A padded function that takes and returns what the original does, for comparing the two."""

    def __init__(self, function: Callable[..., Any], like: Any, padder: Callable[..., Call] | None = None) -> None:
        super().__init__()
        self.function, self._padder = function, padder
        self._numbers = {path for path, leaf in tree_flatten_with_path(like)[0] if isinstance(leaf, int | float)}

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
        leaves, structure = tree_flatten_with_path(trim(*result))
        return tree_unflatten([leaf.item() if path in self._numbers else leaf for path, leaf in leaves], structure)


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
