"""`outputs=`: a forward hook that keeps part of the model's result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from autofix.errors import InputError
from autofix.rebuild.modules import copy_module


def _keeping(model, keys):  # type: ignore[no-untyped-def]
    """The model, made to return only these keys, attributes or indices of its result."""

    def part(result, key):  # type: ignore[no-untyped-def]
        return result[key] if isinstance(result, dict) or isinstance(key, int) else getattr(result, key)

    def keep(module, args, result):  # type: ignore[no-untyped-def]
        return tuple(part(result, key) for key in keys) if isinstance(keys, list) else part(result, keys)

    model.register_forward_hook(keep)
    return model


@dataclass(frozen=True)
class Selection:
    """Pickles name this class. `_keeping` is the same for a patched script, which cannot import it."""

    outputs: Any

    def __call__(self, module: nn.Module, args: Any, result: Any) -> Any:
        if callable(self.outputs):
            return self.outputs(result)
        is_several = isinstance(self.outputs, list | tuple)
        return tuple(_part(result, key) for key in self.outputs) if is_several else _part(result, self.outputs)


def _part(result: Any, key: str | int) -> Any:
    try:
        return result[key] if isinstance(result, Mapping) or isinstance(key, int) else getattr(result, key)
    except (LookupError, AttributeError, TypeError):
        parts = f"it has {', '.join(map(repr, result))}" if isinstance(result, Mapping) else "it has no such part"
        raise InputError(f"outputs names {key!r}, but the result is a {type(result).__name__} and {parts}") from None


def with_selection(module: nn.Module, outputs: Any) -> nn.Module:
    """A copy that returns only `outputs`; the module itself if that is None."""
    if outputs is None:
        return module
    keys = outputs if isinstance(outputs, list | tuple) else [outputs]
    if not callable(outputs) and not (keys and all(isinstance(key, str | int) for key in keys)):
        raise InputError(f"outputs must be a key, an index, a list of them or a function, not {outputs!r}")
    copied = copy_module(module)
    copied.register_forward_hook(Selection(outputs))
    return copied
