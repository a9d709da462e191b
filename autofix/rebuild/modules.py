"""Copies a module tree and puts cloned methods on the copies."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autofix.rebuild.closures import TiedCopy
from autofix.rebuild.state import memory_of, reachable

if TYPE_CHECKING:
    from autofix.rebuild.clones import Clones


def copy_module(
    module: nn.Module, private: Iterable[torch.Tensor] = (), replaced: Mapping[int, Any] | None = None
) -> nn.Module:
    """Return a copy that shares every parameter but the `private` ones, and those whose ids are `replaced`."""
    copied = {id(tensor) for tensor in private}
    memo: dict[int, Any] = {}
    held, kept = reachable(module), set[int]()
    for item in held:
        if isinstance(item, nn.Parameter) and id(item) not in copied:
            memo[id(item)] = item
            kept.add(memory_of(item))
    for item in held:
        if type(item) is torch.Tensor and memory_of(item) in kept:
            memo[id(item)] = item.detach()  # a view of a parameter follows its updates
        elif isinstance(item, torch.Tensor) and not item.is_leaf:
            memo[id(item)] = item.detach().clone()  # deepcopy refuses these, and weight_norm leaves them behind
        elif type(item) is object or type(item).__module__ in ("_thread", "_io"):
            memo[id(item)] = item
    return TiedCopy(held, memo | dict(replaced or {})).make()


def install(module: nn.Module, clones: Clones) -> nn.Module:
    """Make a copy run the clones. Modules that sit outside the module tree are followed too."""
    for part in reachable(module):
        if not isinstance(part, nn.Module):
            continue
        part.__class__ = with_clones(type(part), clones)
        tables: list[Any] = [vars(part), part._forward_hooks, part._forward_pre_hooks]
        for table in tables:
            for name, value in list(table.items()):
                if isinstance(value, MethodType) and (clone := clones.clone(value.__func__)) is not value.__func__:
                    table[name] = MethodType(clone, value.__self__)
                elif isinstance(value, FunctionType) and (name == "forward" or table is not vars(part)):
                    table[name] = clones.clone(value)
    return module


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def has_own_call(layer: nn.Module) -> bool:
    """Tell whether a call of the layer runs more than its class's `forward`."""
    return has_hooks(layer) or "forward" in vars(layer) or type(layer).__call__ is not nn.Module.__call__


def stand_in(module: nn.Module, clones: Clones) -> nn.Module:
    """For a module that the model calls but does not hold: one with the same state that runs the clones."""
    if (subclass := with_clones(type(module), clones)) is type(module):
        return module
    twin: nn.Module = object.__new__(subclass)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def with_clones(base: type, clones: Clones) -> type:
    """Return a subclass whose methods are their clones, or the class itself if none has one."""
    if base not in clones.subclasses:
        methods = {}
        for name in {name for parent in base.__mro__ if parent not in nn.Module.__mro__ for name in vars(parent)}:
            member = inspect.getattr_static(base, name)
            if (clone := _cloned_member(member, clones)) is not member:
                methods[name] = clone

        def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
            return revive, (base, clones), self.__getstate__()

        # Libraries key on a class's module and name, so the subclass keeps both.
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        members = {**methods, **names, "__reduce_ex__": reduce}
        clones.subclasses[base] = type(base)(base.__name__, (base,), members) if methods else base
    return clones.subclasses[base]


def _cloned_member(member: Any, clones: Clones) -> Any:
    if isinstance(member, staticmethod | classmethod):
        clone = clones.clone(member.__func__)
        return member if clone is member.__func__ else type(member)(clone)
    if type(member) is property:
        clone = clones.clone(member.fget)
        return member if clone is member.fget else member.getter(clone)
    return clones.clone(member)


def revive(base: type, clones: Clones) -> Any:
    """Pickles name this function."""
    return object.__new__(with_clones(base, clones))
