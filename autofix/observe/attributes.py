"""Reads what a module holds, and tells whether a call depends on one of its attributes."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy
import torch
from torch import nn

from autofix.inputs.sample import Sample
from autofix.rebuild.state import reachable
from autofix.running.placement import on_device
from autofix.torch_private import TorchDispatchMode, symbolic, tree_leaves, tree_map_only

_INTERNAL = set(vars(nn.Module()))
_OVERWRITING = {"copy_", "zero_", "fill_", "clear"}
_OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and or xor radd rsub rmul rtruediv rpow rmatmul neg abs "
    "lt le gt ge eq ne getitem setitem call"
)


def tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), module._buffers, module._parameters


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for table in tables(part)
        for name, value in table.items()
        if name not in _INTERNAL
    }


def contents(module: nn.Module) -> dict[str, list[Any]]:
    """Return the tensors and plain values in each attribute of each submodule, by the attribute's path."""
    return {path: leaves_of(value) for path, value in _attributes(module).items()}


def is_traced_number(value: Any) -> bool:
    is_traced = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_traced and bool(getattr(symbolic(value), "free_symbols", None))


def with_traced_numbers(module: nn.Module) -> Iterator[str]:
    """Yield the attributes that hold a number which follows the inputs, for a module that export is tracing."""
    for path, value in _attributes(module).items():
        with contextlib.suppress(TypeError):  # a patch's stand-in for a list cannot be looked into
            if any(map(is_traced_number, reachable([value]))):
                yield path


def leaves_of(value: Any) -> list[Any]:
    found = []
    for item in reachable([value]):
        members = [*item, *item.values()] if isinstance(item, dict) else item
        if isinstance(item, dict | list | tuple | set | deque):
            found += [len(item), *(x for x in members if isinstance(x, torch.Tensor | int | float | str | None))]
        elif isinstance(item, numpy.ndarray):
            found.append(item.tobytes().hex())
    return found


def same_contents(first: list[Any] | None, second: list[Any] | None) -> bool:
    if first is None or second is None:
        return first is second
    return len(first) == len(second) and all(map(_same, first, second))


def same_forms(first: list[Any] | None, second: list[Any] | None) -> bool:
    forms = [[(x.shape, x.dtype) if torch.is_tensor(x) else x for x in each or ()] for each in (first, second)]
    return forms[0] == forms[1]


def _same(first: Any, second: Any) -> bool:
    if first is second or not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return first is second or (type(first) is type(second) and first == second)
    is_alike = first.shape == second.shape and first.device == second.device
    return is_alike and (first.is_meta or bool(((first == second) | (first.isnan() & second.isnan())).all()))


class FromValues(TorchDispatchMode):
    """Follows which memory holds something computed from the inputs' values, and not just from their sizes."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}

    def run(self, module: nn.Module, sample: Sample, device: torch.device) -> None:
        inputs = sample.to(device).fresh()
        self._mark(inputs.leaves)
        with torch.no_grad(), on_device(device), self:
            module(*inputs.args, **inputs.kwargs)

    def _mark(self, tree: Any) -> None:
        self._storages |= {id(storage): storage for storage in _storages(tree)}

    def reach(self, tree: Any) -> bool:
        return any(id(storage) in self._storages for storage in _storages(tree))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").partition(".")[0]
        if not name.startswith("new_") and not name.endswith("_like") and self.reach((args, kwargs)):
            self._mark(result)
        return result


class OtherSelections(FromValues):
    """Makes each mask from the inputs' values select all or nothing, and moves each whole number read from them.

    For `unique`, all entries differ or none does.
    """

    def __init__(self, selects_all: bool) -> None:
        super().__init__()
        self._selects_all = selects_all

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "_local_scalar_dense" and self.reach(args) and isinstance(number := func(*args), int):
            return self._selects_all if isinstance(number, bool) else number + (1 if self._selects_all else -1)
        if name in ("index", "index_put_", "masked_select", "nonzero"):
            start = len(args) > 1
            args = (*args[:start], tree_map_only(torch.Tensor, self._forced, args[start]), *args[start + 1 :])
        elif "unique" in name and self.reach(args[0]):
            places = torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)
            self._mark(entries := (places * self._selects_all).to(args[0].dtype))
            args = (entries, *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _forced(self, mask: torch.Tensor) -> torch.Tensor:
        if mask.dtype != torch.bool or not self.reach(mask):
            return mask
        self._mark(forced := torch.full_like(mask, self._selects_all))
        return forced


def _storages(tree: Any) -> list[Any]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]


class _Read(BaseException):
    """Not an Exception, so that the model cannot swallow it."""


def _raise_read(*_: Any) -> Any:
    raise _Read


class _Taint:
    """Stands for an earlier call's value. What is computed from it is tainted, and any other use raises."""

    def __init__(self, restore: Callable[[], Any] | None = None, like: torch.Tensor | None = None) -> None:
        """`like` stands in where a new tensor takes just its form."""
        self._restore, self._like = restore, like

    def __getattr__(self, name: str) -> Any:
        if self._like is not None and name in ("device", "dtype", "new_zeros", "new_ones", "new_full"):
            return getattr(self._like, name)
        return getattr(self._restore(), name) if name in _OVERWRITING and self._restore else _Taint()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name.endswith("_like") and args and isinstance(args[0], _Taint) and args[0]._like is not None:
            return function(args[0]._like, *args[1:], **(kwargs or {}))
        is_write = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
        return _raise_read() if is_write and not isinstance(args[0], _Taint) else _Taint()

    __bool__ = __len__ = __iter__ = __contains__ = __index__ = __int__ = __float__ = __hash__ = _raise_read


for _name in _OPERATORS.split():
    setattr(_Taint, f"__{_name}__", lambda *_, **__: _Taint())


class _TaintedEntries(_Taint):
    """Stands for a dict or an object. What this call has stored in it is its own, as what forward hooks collect is."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        super().__init__()
        self._entries = entries

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[key] = value

    def __getitem__(self, key: Any) -> Any:
        return self._entries.get(key, _Taint())

    def __getattr__(self, name: str) -> Any:
        is_stored = isinstance(self._entries.get(name), torch.Tensor)
        return self._entries[name] if is_stored else _Taint()


def _entries_of(value: Any) -> dict[Any, Any] | None:
    if type(value) in (dict, OrderedDict):
        return value
    is_record = hasattr(value, "__dict__") and not hasattr(value, "__getitem__") and not isinstance(value, nn.Module)
    return vars(value) if is_record else None


def is_read(module: nn.Module, path: str, call: Callable[[nn.Module], Any], has_settled_form: bool = False) -> bool:
    """Tell whether the attribute's value reaches the call's result or steers the call. This ruins the module.

    If the input's sizes alone settle its form, as they do a cache's, then `zeros_like` and its kin do not read it.
    """
    owner, _, name = path.rpartition(".")
    table = next((each for each in tables(module.get_submodule(owner)) if name in each), None)
    if table is None:
        return False
    real, part = table.pop(name), vars(module.get_submodule(owner))

    def restore() -> Any:
        part[name] = real
        return real

    part[name] = _Taint(restore, real if has_settled_form and isinstance(real, torch.Tensor) else None)
    return _reaches_result(module, call)


def reads_only_own_entries(module: nn.Module, path: str, call: Callable[[nn.Module], Any]) -> bool:
    """Tell whether the call reads only what it has itself stored in this dict or object. This ruins the module."""
    owner, _, name = path.rpartition(".")
    part = vars(module.get_submodule(owner))
    if (entries := _entries_of(part.get(name))) is None:
        return False
    part[name] = _TaintedEntries(entries)
    with mock.patch.dict(entries, dict.fromkeys(entries, _Taint())):  # a hook reaches them under another name
        return not _reaches_result(module, call)


def _reaches_result(module: nn.Module, call: Callable[[nn.Module], Any]) -> bool:
    try:
        return any(isinstance(leaf, _Taint) for leaf in tree_leaves(call(module)))
    except (Exception, _Read):
        return True
