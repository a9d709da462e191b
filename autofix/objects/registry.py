"""Finds the classes that export cannot look into, and registers them."""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autofix.errors import InputError, raise_shortage
from autofix.objects import runtime
from autofix.torch_private import is_pytree_node, keystr, tree_flatten, tree_flatten_with_path, tree_leaves
from autofix.torch_private.causes import summary

FORMAT_VERSION = 1
_CONSTANTS = int | float | str | None
_TRACED = torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass(eq=False)
class Registration:
    cls: type
    register: Callable[..., None]
    traced: list[str] = field(default_factory=list)
    """The attributes that are inputs or outputs. The registered functions share the list, so it can still grow."""

    def apply(self) -> Registration:
        if not is_pytree_node(self.cls):
            if self.register is torch.export.register_dataclass:
                self.register(self.cls, serialized_type_name=self.type_name)
            else:
                self.register(self.cls, *([self.traced] if self.register is runtime._register_attributes else []))
            _OWN[self.cls] = self
        return _OWN.get(self.cls, self)

    @property
    def type_name(self) -> str:
        return f"{self.cls.__module__}.{self.cls.__qualname__}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Registration:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return revive, (FORMAT_VERSION, self.cls, self.register, self.traced)


_OWN: weakref.WeakKeyDictionary[type, Registration] = weakref.WeakKeyDictionary()
"""What autofix has registered in this process. A later patch must hold it all the same."""


def revive(version: int, cls: type, register: Callable[..., None], traced: list[str]) -> Registration:
    """Register the class in the process that loads a repaired module. Pickles name this function."""
    if version > FORMAT_VERSION:
        raise ValueError("this repaired module was pickled by a newer autofix")
    return Registration(cls, register, traced).apply()


def is_registered(cls: type) -> bool:
    """Tell whether autofix has registered the class."""
    return cls in _OWN


def is_object(value: Any) -> bool:
    """Tell whether the value is plain data of a class that needs registering, whether or not autofix has done so."""
    if type(value) in _OWN:
        return True
    is_opaque = isinstance(value, torch.Tensor | enum.Enum | _CONSTANTS | _TRACED | list | tuple) or callable(value)
    has_parts = isinstance(value, dict) or hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    is_sealed = getattr(type(value), "__iter__", True) is None
    return has_parts and not (is_opaque or is_sealed or is_pytree_node(type(value)))


def parts_of(instance: Any) -> dict[Any, Any]:
    if isinstance(instance, dict):
        return dict(instance)
    if hasattr(instance, "__dict__"):
        return vars(instance)
    return {each.name: getattr(instance, each.name) for each in dataclasses.fields(instance)}


def outermost(tree: Any) -> list[Any]:
    """Return the objects in a tree of containers, without those inside them."""
    return list(filter(is_object, tree_leaves(tree, is_leaf=is_object)))


def register_objects(named: Mapping[str, Any]) -> list[Registration]:
    """Register the class of each object in these values. Raises InputError for one that cannot be rebuilt."""
    found = [pair for name, value in named.items() for pair in _objects(value, name, ())]
    registrations = {}
    for place, instance in found:
        registration = _OWN.get(type(instance)) or Registration(type(instance), _way_to_register(instance)).apply()
        if registration.register is runtime._register_attributes:
            _trace(registration, (name for name, value in vars(instance).items() if _is_traced(instance, value)))
        registrations[type(instance)] = registration
        _require_rebuilt(place, instance)
    return list(registrations.values())


def trace_counters(before: Any, after: Any) -> list[tuple[Any, str]]:
    """Make inputs of the numbers in which objects of one class differ. Return each one's owner in `before`."""
    counters = []
    for owner, name, old, new in paired_parts(before, after):
        if type(old) in (int, float) and type(new) in (int, float) and old != new:
            counters.append((owner, name))
            _trace(_OWN[type(owner)], [name])
    return counters


def paired_parts(before: Any, after: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield each part of the paired objects, at any depth: its owner in `before`, its name, and both its values."""
    for old, new in paired(before, after):
        ours, theirs = parts_of(old), parts_of(new)
        for name in (name for name in ours if name in theirs):
            yield old, name, ours[name], theirs[name]
            yield from paired_parts(ours[name], theirs[name])


def paired(inputs: Any, result: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each object of the inputs with the one in the result that takes its place: the next of its class."""
    returned = outermost(result)
    for given in outermost(inputs):
        if places := [index for index, each in enumerate(returned) if type(each) is type(given)]:
            yield given, returned.pop(places[0])


def _trace(registration: Registration, names: Iterable[str]) -> None:
    registration.traced += [name for name in names if name not in registration.traced]


def _objects(tree: Any, place: str, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the objects that must be nodes, inner ones first. One that holds no tensor and can be compared need not."""
    for path, leaf in tree_flatten_with_path(tree, is_leaf=is_object)[0]:
        if not is_object(leaf):
            continue
        here = place + keystr(path)
        if id(leaf) in around:
            raise InputError(f"{here} refers back to an object that holds it, and export takes only trees")
        parts = parts_of(leaf)
        inner = [pair for key in parts for pair in _objects(parts[key], f"{here}.{key}", (*around, id(leaf)))]
        holds_tensor = any(map(torch.is_tensor, tree_leaves(list(parts.values()), is_leaf=is_object)))
        if not around or inner or holds_tensor or type(leaf).__eq__ is object.__eq__ or isinstance(leaf, dict):
            yield from (*inner, (here, leaf))


def _is_traced(instance: Any, value: Any) -> bool:
    """A dataclass's numbers count too, so that `dynamic_shapes` lists its fields as for `register_dataclass`."""
    leaves = tree_leaves(value, is_leaf=is_object)
    is_field = dataclasses.is_dataclass(instance) and all(isinstance(each, _CONSTANTS) for each in leaves)
    return is_field or any(torch.is_tensor(each) or type(each) in _OWN for each in leaves)


def _way_to_register(instance: Any) -> Callable[..., None]:
    if isinstance(instance, dict):
        return runtime._register_items
    if dataclasses.is_dataclass(instance):
        # torch's own way calls the constructor, which must then do nothing but store the fields.
        stores_only = type(instance).__init__.__code__.co_filename == "<string>" and not hasattr(
            instance, "__post_init__"
        )
        fields = {each.name for each in dataclasses.fields(instance) if each.init}
        parts = parts_of(instance)
        if stores_only and parts.keys() == fields and all(_is_traced(instance, each) for each in parts.values()):
            return torch.export.register_dataclass
    return runtime._register_attributes


def _require_rebuilt(place: str, instance: Any) -> None:
    try:
        leaves, structure = tree_flatten(instance)
        rebuilt = structure.unflatten(leaves)
        names = [getattr(each, "__dict__", {}).keys() for each in (instance, rebuilt)]
        is_whole = tree_flatten(rebuilt)[1] == structure and names[0] == names[1]
        is_whole &= not any(map(torch.is_tensor, tree_leaves(structure.context)))
        cause = "" if is_whole else "an attribute is lost or does not equal its copy"
    except Exception as error:
        raise_shortage(error)
        cause = summary(error)
    if cause:
        raise InputError(f"{place} is a {type(instance).__name__}, which cannot be taken apart and rebuilt: {cause}")
