"""`dynamic_shapes` for inputs that hold objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import Dim

from autofix.objects.registry import is_object
from autofix.torch_private import children_of


def spelled_out(arguments: Mapping[str, Any], spec: Any, counters: Sequence[tuple[Any, str]] = ()) -> Any:
    """Return the spec with a list of children for each object, which is the one form that torch takes.

    For an object it may hold None, or a dict by attribute or key. The `counters` become dynamic.
    """
    varying = {(id(owner), name) for owner, name in counters}

    def entry_for(value: Any, entry: Any) -> Any:
        children = children_of(value)
        if children is None:
            return entry
        if entry is None or (is_object(value) and isinstance(entry, dict) and entry.keys() <= children.keys()):
            entry = [(entry or {}).get(name) for name in children]
            entry = (
                dict(zip(children, entry)) if type(value) is dict else tuple(entry) if type(value) is tuple else entry
            )
        if not isinstance(entry, dict | list | tuple) or len(entry) != len(children):
            return entry  # torch says what is wrong with it
        if isinstance(entry, dict):
            return {name: entry_for(children.get(name), each) for name, each in entry.items()}
        made = [
            Dim.DYNAMIC if (id(value), name) in varying and _can_vary(child, each) else entry_for(child, each)
            for (name, child), each in zip(children.items(), entry)
        ]
        return tuple(made) if isinstance(entry, tuple) else made

    if not spec and not counters:
        return spec
    return entry_for(dict(arguments) if isinstance(spec, dict | None) else tuple(arguments.values()), spec)


def _can_vary(number: Any, entry: Any) -> bool:
    return entry is None and isinstance(number, int) and number >= 2
