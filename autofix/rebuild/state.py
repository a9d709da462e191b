"""Saves and restores what a module stores on itself, so that every input meets a fresh module."""

from __future__ import annotations

import itertools
import operator
import random
import weakref
from collections import deque
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from autofix.torch_private import tensor_version

_SHARED = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, str, bytes, int, float, type(None))
_NOT_HELD = (*weakref.ProxyTypes, *_SHARED)
_CONTAINERS = (dict, list, set, deque)
_IMMUTABLE = (tuple, frozenset, range, slice, complex, weakref.ref, torch.dtype, torch.device)


def reachable(root: object) -> list[Any]:
    """Every container, tensor and object that `root` holds, without classes, functions and plain values."""
    seen = {id(root)}
    found = [root]
    for item in found:
        for child in _children(item):
            if id(child) not in seen and not isinstance(child, _NOT_HELD):
                seen.add(id(child))
                found.append(child)
    return found


def changes_unseen(value: Any) -> bool:
    """Tell whether a call may change it in a way that a Snapshot neither sees nor undoes."""
    is_known = isinstance(value, (*_CONTAINERS, *_IMMUTABLE)) or type(value) is object or hasattr(value, "__dict__")
    return not is_known or isinstance(value, Iterator | random.Random)


def has_other_name(module: nn.Module, name: str) -> bool:
    """Tell whether a container or tensor that is an attribute of this name can also be reached in another way."""
    held = reachable(module)
    places = [(key, x) for each in held if isinstance(each, dict) for key, x in each.items()]
    places += [(None, x) for each in held if isinstance(each, list | tuple | set | deque) for x in each]
    mutable = [(key, x) for key, x in places if isinstance(x, (*_CONTAINERS, torch.Tensor))]
    own = {memory_of(x) for key, x in mutable if isinstance(key, str) and key == name}
    return any(memory_of(x) in own for key, x in mutable if not isinstance(key, str) or key != name)


def memory_of(value: Any) -> int:
    """Return a number that is the same for tensors that share their storage, and else only for the same object."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel()
    return value.untyped_storage().data_ptr() if is_dense else id(value)


def _children(item: Any) -> Iterator[Any]:
    if isinstance(item, dict):
        yield from item.values()
    elif isinstance(item, list | tuple | set | deque):
        yield from item
    elif isinstance(item, torch.fx.GraphModule):
        yield from (value for value in vars(item).values() if isinstance(value, torch.Tensor))
        yield from (item._parameters, item._buffers, item._modules)
    elif not isinstance(item, torch.Tensor) and not type(item).__module__.startswith(("logging", "torch.fx")):
        yield getattr(item, "__dict__", None)


class Snapshot:
    def __init__(self, root: object, written_parameters: bool = False) -> None:
        held = reachable(root)
        self._containers = [(item, item.copy()) for item in held if isinstance(item, _CONTAINERS)]
        self._tensors: list[list[Any]] = [
            [item, tensor_version(item), item.detach().clone()]
            for item in held
            if isinstance(item, torch.Tensor) and (written_parameters or not isinstance(item, nn.Parameter))
        ]

    def has_written_tensors(self) -> bool:
        return any(tensor_version(tensor) != version for tensor, version, _ in self._tensors)

    def restore(self) -> list[Any]:
        """Undo every change, and return the containers and tensors that had changed."""
        changed: list[Any] = []
        for container, saved in self._containers:
            if (container or saved) and not _same_items(container, saved):
                changed.append(container)
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for entry in self._tensors:
            tensor, version, saved_tensor = entry
            if tensor_version(tensor) != version:
                changed.append(tensor)
                tensor.data = saved_tensor.clone()
                entry[1] = tensor_version(tensor)
        return changed


def _same_items(container: Any, saved: Any) -> bool:
    if len(container) != len(saved):
        return False
    if isinstance(container, set):
        return bool(container == saved)
    if isinstance(container, dict):
        return all(map(operator.is_, map(saved.get, container, itertools.repeat(saved)), container.values()))
    return all(map(operator.is_, container, saved))
