"""`dynamic_shapes` read into symbols and axes, and written back with refinements."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from autofix import torch_private
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.torch_private.specs import (
    NamedAxis,
    check_spec,
    is_auto,
    is_dynamic_hint,
    linear_form,
    map_specs,
    marked_axes,
    upper_bound,
)


@dataclass(frozen=True)
class Symbol:
    name: str
    example: int
    low: int
    high: int | None
    declared: bool
    """False for `Dim.DYNAMIC` and `Dim.AUTO`, which leave ranges and equalities to export."""
    may_be_static: bool = False
    """True for `Dim.AUTO`."""
    may_be_empty: bool = False
    """Whether the range starts at 0. That is torch's default, so ordinary draws start at 1 all the same."""

    @property
    def least(self) -> int:
        return 0 if self.may_be_empty else self.low


@dataclass(frozen=True)
class Linear:
    symbol: str
    scale: int = 1
    offset: int = 0

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.scale * sizes[self.symbol] + self.offset

    def __str__(self) -> str:
        text = self.symbol if self.scale == 1 else f"{self.scale} * {self.symbol}"
        return f"{text} {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else text


@dataclass
class Shapes:
    example: Sample
    names: list[str]
    """The name of each input leaf."""
    symbols: dict[str, Symbol] = field(default_factory=dict)
    axes: dict[tuple[int, int], Linear] = field(default_factory=dict)
    """The dynamic axes, by leaf and axis."""

    def shape(self, leaf: int, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(
            self.axes[leaf, axis].at(sizes) if (leaf, axis) in self.axes else size
            for axis, size in enumerate(self.example.leaves[leaf].shape)
        )

    def ones_of(self, sample: Sample) -> frozenset[str]:
        """Return the dynamic sizes that are 1 in this input."""
        return frozenset(name for name, size in self.sizes_of(sample).items() if size == 1)

    def sizes_of(self, sample: Sample) -> dict[str, int]:
        return {form.symbol: (sample.size(*at) - form.offset) // form.scale for at, form in self.axes.items()}

    def admits(self, sample: Sample) -> bool:
        """Whether the sample has the example's structure, and sizes that `dynamic_shapes` allows."""
        pairs = list(zip(sample.leaves, self.example.leaves))
        if sample.structure != self.example.structure or any(_kind(leaf) != _kind(given) for leaf, given in pairs):
            return False
        sizes = self.sizes_of(sample)
        for index, (leaf, given) in enumerate(pairs):
            if isinstance(leaf, torch.Tensor):
                if tuple(leaf.shape) != self.shape(index, sizes):
                    return False
            elif (index, 0) not in self.axes and isinstance(leaf, int | float | str) and leaf != given:
                return False
        return all(
            s.least <= sizes[s.name] and (s.high is None or sizes[s.name] <= s.high) for s in self.symbols.values()
        )

    def axis_name(self, leaf: int, axis: int) -> str:
        return self.names[leaf] + f".shape[{axis}]" * isinstance(self.example.leaves[leaf], torch.Tensor)


def _kind(leaf: Any) -> Any:
    return (leaf.dtype, leaf.dim()) if isinstance(leaf, torch.Tensor) else type(leaf)


def leaf_names(module: Callable[..., Any], example: Sample) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(module, "forward", module)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    named = [
        (positional[index] if index < len(positional) else f"args[{index}]", value)
        for index, value in enumerate(example.args)
    ]
    return [
        name + torch_private.keystr(path)
        for name, value in [*named, *example.kwargs.items()]
        for path, _ in torch_private.tree_flatten_with_path(value)[0]
    ]


def _entries(entry: Any) -> dict[int, Any]:
    if isinstance(entry, dict):
        return entry
    return dict(enumerate(entry)) if isinstance(entry, tuple | list) else {0: entry}


def read_shapes(module: nn.Module, example: Sample, spec: Any) -> Shapes:
    shapes = Shapes(example, leaf_names(module, example))
    for (leaf, axis), dim in dims_by_axis(module, example, spec).items():
        _add_axis(shapes, leaf, axis, dim)
    return shapes


def _add_axis(shapes: Shapes, leaf: int, axis: int, dim: Any) -> None:
    size, where = shapes.example.size(leaf, axis), shapes.axis_name(leaf, axis)
    if is_dynamic_hint(dim):
        may_be_static, name = is_auto(dim), getattr(dim, "name", where)
        if size < 2 and may_be_static:
            return
        # Axes of one name are equal, unless the example shows that the name was used loosely.
        name = where if name in shapes.symbols and shapes.symbols[name].example != size else name
        symbol = Symbol(name, size, max(dim.min or 1, 1), dim.max, False, may_be_static, dim.min == 0)
        form = Linear(name)
    elif isinstance(dim, Dim):
        root, scale, offset = linear_form(dim)
        form = Linear(root.__name__, scale, offset)
        low, high = max(root.min, 1), upper_bound(root)
        symbol = Symbol(form.symbol, (size - offset) // scale, low, high, True, may_be_empty=root.min == 0)
        known = shapes.symbols.get(form.symbol, symbol)
        if form.at({form.symbol: known.example}) != size:
            raise InputError(f"dynamic_shapes says that {where} is {form}, but it is {size} in the example")
        if symbol.example < root.min or (symbol.high is not None and symbol.example > symbol.high):
            raise InputError(f"{where} is {size} in the example, outside the range of Dim {form.symbol!r}")
    else:
        if isinstance(dim, int) and dim != size:
            raise InputError(f"dynamic_shapes says that {where} is {dim}, but it is {size} in the example")
        return
    if size < 2:
        raise InputError(
            f"{where} is dynamic but {size} in the example, and torch.export fixes sizes 0 and 1. "
            "Give an example in which it is at least 2, or make the axis static if the model takes no other size."
        )
    shapes.symbols[symbol.name] = symbol
    shapes.axes[leaf, axis] = form


@dataclass(frozen=True)
class Refinement:
    """Changes to named dimensions: some become expressions of others, and some get a new range."""

    derived: Mapping[str, Linear] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    unnamed: frozenset[str] = frozenset()
    """Those that become `Dim.DYNAMIC`, with the range that they had."""

    def apply(self, module: nn.Module, example: Sample, spec: Any) -> Any:
        roots = {name: Dim(name, min=low, max=high) for name, (low, high) in self.ranges.items()}

        def refined(dim: Any) -> Any:
            if not isinstance(dim, Dim):
                return dim
            root, scale, offset = linear_form(dim)
            if root.__name__ in self.unnamed:
                high = upper_bound(root)
                return Dim.DYNAMIC(min=max(scale * root.min + offset, 0), max=high and scale * high + offset)
            form = self.derived.get(root.__name__, Linear(root.__name__))
            if form.symbol not in roots:
                return dim
            scale, offset = scale * form.scale, scale * form.offset + offset
            scaled = roots[form.symbol] if scale == 1 else scale * roots[form.symbol]
            return scaled + offset if offset > 0 else scaled - -offset if offset else scaled

        def visit(leaf: int, entry: Any) -> Any:
            if isinstance(entry, dict):
                return {axis: refined(dim) for axis, dim in entry.items()}
            return type(entry)(map(refined, entry)) if isinstance(entry, tuple | list) else entry

        return map_specs(module, example.args, example.kwargs, spec, visit)


def spec_code(spec: Any, suffix: str = "") -> tuple[list[str], str]:
    """Return statements that define the dimensions, and an expression for the spec."""
    definitions: dict[str, str] = {}

    def code(entry: Any) -> str:
        if isinstance(entry, dict):
            return "{" + ", ".join(f"{key!r}: {code(value)}" for key, value in entry.items()) + "}"
        if isinstance(entry, tuple):
            return f"({', '.join(map(code, entry))}{',' * (len(entry) == 1)})"
        if isinstance(entry, list):
            return f"[{', '.join(map(code, entry))}]"
        if isinstance(entry, Dim):
            root, scale, offset = linear_form(entry)
            name, high = root.__name__ + suffix, upper_bound(root)
            bounds = (f", min={root.min}" if root.min else "") + (f", max={high}" if high is not None else "")
            definitions[name] = f'{name} = torch.export.Dim("{root.__name__}"{bounds})'
            return str(Linear(name, scale, offset))
        if entry is None or isinstance(entry, int | str):
            return repr(entry)
        limits = ", ".join(f"{end}={getattr(entry, end)}" for end in ("min", "max") if getattr(entry, end) is not None)
        return f"torch.export.Dim.{entry.type.name}" + (f"({limits})" if limits else "")

    expression = code(spec)
    return list(definitions.values()), expression


def spec_with(module: nn.Module, example: Sample, axes: set[tuple[int, int]]) -> Any:
    """A spec in which exactly these axes are dynamic."""

    def visit(leaf: int, entry: Any) -> Any:
        return {axis: Dim.DYNAMIC for index, axis in sorted(axes) if index == leaf} or None

    return map_specs(module, example.args, example.kwargs, None, visit)


def map_dims(spec: Any, change: Callable[[Any], Any]) -> Any:
    """Return the spec with each dimension changed."""
    return torch_private.tree_map_only(object, change, spec)


def plain_spec(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any) -> Any:
    """Return `dynamic_shapes` as `torch.export.export` takes it, from any of the forms that torch knows."""
    if hasattr(spec, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        return spec.dynamic_shapes(module, args, kwargs)
    if spec:
        is_named = any(isinstance(dim, str) for dim in torch_private.tree_leaves(spec))
        return map_dims(spec, lambda d: NamedAxis(d) if isinstance(d, str) else d) if is_named else spec
    marks = [marked_axes(leaf) or None for leaf in Sample(args, kwargs).leaves]
    return map_specs(module, args, kwargs, None, lambda leaf, _: marks[leaf]) if any(marks) else spec


def with_axis_names(spec: Any) -> Any:
    """Return the spec with its strings back, for `torch.onnx.export`."""
    return map_dims(spec, lambda dim: dim.name if isinstance(dim, NamedAxis) else dim)


def dims_by_axis(module: nn.Module, example: Sample, spec: Any) -> dict[tuple[int, int], Any]:
    """Return the dimension that the spec gives for each axis, by leaf and axis."""
    found, leaves, names = {}, example.leaves, leaf_names(module, example)

    def visit(leaf: int, entry: Any) -> None:
        rank = leaves[leaf].dim() if isinstance(leaves[leaf], torch.Tensor) else 1
        for axis, dim in _entries(entry).items():
            if not -rank <= axis < rank and dim is not None:
                raise InputError(f"dynamic_shapes names axis {axis} of {names[leaf]}, which has {rank} axes")
            if dim is not None:
                found[leaf, axis % rank] = dim

    if spec:
        try:
            check_spec(module, example.args, example.kwargs, spec)
            map_specs(module, example.args, example.kwargs, spec, visit)
        except InputError:
            raise
        except Exception as error:
            cause = str(error).partition("For more information")[0].strip()
            raise InputError(f"dynamic_shapes does not fit the inputs: {cause}") from None
    return found
