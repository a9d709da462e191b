"""Reads and checks `dynamic_shapes`, in the forms that export, Dynamo and the ONNX exporter take."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import dynamic_shapes as shapes_module
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten


def bound_arguments(module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the inputs by the names that `dynamic_shapes` has for them."""
    return dict(shapes_module._combine_args(module, args, kwargs))


def map_specs(module: torch.nn.Module, args: Any, kwargs: Any, spec: Any, visit: Callable[[int, Any], Any]) -> Any:
    """`spec` with `visit(index of the input leaf, its entry)` applied, matched to the inputs as export does it."""
    leaves, structure = tree_flatten((args, kwargs))
    inputs: Any = bound_arguments(module, *tree_unflatten(range(len(leaves)), structure))
    if spec is None:
        return shapes_module._tree_map_with_path(lambda path, index: visit(index, None), inputs)
    if isinstance(spec, tuple | list):
        inputs = type(spec)(inputs.values())
    return shapes_module._tree_map_with_path(
        lambda path, index, entry: visit(index, entry), inputs, spec, tree_name="inputs"
    )


def check_spec(module: torch.nn.Module, args: Any, kwargs: Any, spec: Any) -> None:
    args, kwargs = tree_map_only(int, shapes_module._IntWrapper, (args, kwargs))  # as export does: they may be dynamic
    shapes_module._check_dynamic_shapes(bound_arguments(module, args, kwargs), spec)


def is_dynamic_hint(entry: Any) -> bool:
    return isinstance(entry, shapes_module._DimHint) and entry.type.name != "STATIC"


def is_auto(entry: Any) -> bool:
    return isinstance(entry, shapes_module._DimHint) and entry.type.name == "AUTO"


class NamedAxis(shapes_module._DimHint):
    """`Dim.DYNAMIC` with a name, which is what `torch.onnx.export` makes of a string."""

    def __init__(self, name: str, least: int | None = None, most: int | None = None) -> None:
        super().__init__(shapes_module._DimHintType.DYNAMIC, least, most)
        self.name = name


def marked_axes(tensor: Any) -> dict[int, Any]:
    """Return what `mark_dynamic` and `maybe_mark_dynamic` say about a tensor, as an entry of `dynamic_shapes`."""
    axes = dict.fromkeys(getattr(tensor, "_dynamo_weak_dynamic_indices", ()), torch.export.Dim.AUTO)
    axes |= dict.fromkeys(getattr(tensor, "_dynamo_dynamic_indices", ()), torch.export.Dim.DYNAMIC)
    for each in getattr(tensor, "_dynamo_dynamic_range", ()):
        axes[each.dim] = torch.export.Dim.DYNAMIC(min=each.min, max=each.max)
    return dict(sorted(axes.items()))


def converted_axes(model: Any, args: Any, kwargs: Any, axes: Any, inputs: Any, outputs: Any) -> tuple[Any, Any]:
    """Return the `dynamic_shapes` and the positional inputs that `torch.onnx.export` makes of `dynamic_axes`."""
    module = importlib.import_module("torch.onnx._internal.exporter._dynamic_shapes")
    return module.from_dynamic_axes_to_dynamic_shapes(
        model, args, kwargs, dynamic_axes=axes, input_names=inputs, output_names=set(outputs)
    )[:2]


def linear_form(dim: Any) -> tuple[Any, int, int]:
    """A named dimension as `scale * root + offset`."""
    if not isinstance(dim, shapes_module._DerivedDim):
        return dim, 1, 0
    return dim.root, dim.fn(1) - dim.fn(0), dim.fn(0)


def upper_bound(dim: Any) -> int | None:
    return int(dim.max) if isinstance(dim.max, int | sympy.Integer) and dim.max < 2**62 else None
