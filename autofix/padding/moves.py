"""The rows of the padding table for operations that move elements. Valid ones must end up in the leading block."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from autofix.padding.graphs import is_dynamic, operator_name
from autofix.padding.numbers import floor_divided
from autofix.padding.sizes import Padded, Sizes
from autofix.padding.table import Call, chosen, neutral, product, rule
from autofix.torch_private import surely_equal


def axis_groups(before: Sequence[Any], after: Sequence[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    before, after = ([size for size in shape if size != 1] for shape in (before, after))
    while before and after:
        pairs = sorted(((i, j) for i in range(1, len(before) + 1) for j in range(1, len(after) + 1)), key=sum)
        ends = (pair for pair in pairs if sympy.expand(product(before[: pair[0]]) - product(after[: pair[1]])) == 0)
        i, j = next(ends, (0, 0))
        if not i:  # equal only by a run-time check: peel off what the two share at the end
            shared = 0
            while shared < min(len(before), len(after)) - 1 and before[-1 - shared] == after[-1 - shared]:
                shared += 1
            i, j = len(before) - shared, len(after) - shared
        yield before[:i], after[:j]
        before, after = before[i:], after[j:]
    if before or after:
        yield before, after


def needs_compaction(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return any(map(is_dynamic, [*before[1:], *after[1:]]))


@rule("view", "_unsafe_view", "squeeze")
def reshape(call: Call) -> torch.Tensor:
    if call.dtype != call.first.data.dtype:
        return call.run()
    return reshaped(call.sizes, call.first, call.shape).data


def reshaped(sizes: Sizes, value: Padded, shape: Sequence[Any]) -> Padded:
    """Axes are compacted as they merge, unless only the outermost one is padded."""
    groups = list(axis_groups(value.shape, shape))
    data = value.data.reshape([product([sizes.padded(size) for size in before]) for before, _ in groups])
    for axis, (before, after) in enumerate(groups):
        if not needs_compaction(before, after) or before == after:
            count = product([sizes.padded(size) for size in after])
            data = (
                data
                if surely_equal(data.shape[axis], count)
                else sizes.take(data, axis, torch.arange(count, device=sizes.device))
            )
            continue
        flat: Any = 0
        for place, size in enumerate(after):
            flat = flat * sizes.true(size) + sizes.places(size, place, len(after))
        flat, source, stride = flat.reshape(-1), 0, 1
        for size in reversed(before[1:]):
            outer = torch.div(flat, sizes.true(size).clamp(min=1), rounding_mode="floor")
            source, flat, stride = (
                source + (flat - outer * sizes.true(size)) * stride,
                outer,
                stride * sizes.padded(size),
            )
        data = sizes.take(data, axis, source + flat * stride)
    return Padded(data.reshape([sizes.padded(size) for size in shape]), shape)


@rule("expand")
def expand(call: Call) -> torch.Tensor:
    return call.aligned(call.first, call.shape).expand([call.sizes.padded(size) for size in call.shape])


@rule("repeat")
def repeat(call: Call) -> torch.Tensor:
    sizes, added = call.sizes, len(call.shape) - len(call.first.shape)
    data = call.first.data[(None,) * added]
    for axis, (before, after) in enumerate(zip([*[sympy.Integer(1)] * added, *call.first.shape], call.shape)):
        if before != after:
            places, period = sizes.places(after), sizes.true(before).clamp(min=1)
            data = sizes.take(data, axis, places - period * floor_divided(places, period))
    return data


@rule("flip")
def flip(call: Call) -> torch.Tensor:
    sizes, value = call.sizes, call.first
    padded = value.dynamic_axes(call["dims"])
    others = [dim for dim in call["dims"] if dim % len(value.shape) not in padded]
    data = value.data.flip(others) if others else value.data
    for axis in padded:
        data = sizes.take(data, axis, sizes.true(value.shape[axis] - 1) - sizes.places(value.shape[axis]))
    return data


@rule("split_with_sizes")
def split(call: Call) -> list[torch.Tensor]:
    sizes, value, dim = call.sizes, call.first, call["dim"]
    lengths = list(map(sympy.sympify, call["split_sizes"]))
    if not value.dynamic_axes([dim]) and not any(map(is_dynamic, lengths)):
        return call.run()
    starts = itertools.accumulate(lengths, initial=sympy.Integer(0))
    return [sizes.take(value.data, dim, sizes.true(at) + sizes.places(length)) for at, length in zip(starts, lengths)]


def _from_front(sizes: Sizes, place: torch.Tensor, size: sympy.Expr) -> torch.Tensor:
    """A negative index counts from the true end."""
    return torch.where(place < 0, place + sizes.true(size), place.long())


@rule("select")
def select(call: Call) -> torch.Tensor:
    sizes, value, dim, index = call.sizes, call.first, call["dim"], sympy.sympify(call["index"])
    is_in_front = index.is_number and isinstance(value.data.shape[dim], int) and 0 <= index < value.data.shape[dim]
    if is_in_front or not (is_dynamic(index) or is_dynamic(value.shape[dim])):
        return call.run()
    return sizes.take(value.data, dim, _from_front(sizes, sizes.true(index), value.shape[dim])[None]).squeeze(dim)


def _span(call: Call, size: sympy.Expr) -> tuple[torch.Tensor, torch.Tensor]:
    sizes, whole = call.sizes, call.sizes.true(size)
    ends = [
        default if call[name] is None else sizes.true(sympy.sympify(call[name]))
        for name, default in (("start", whole * 0), ("end", whole))
    ]
    start, end = (torch.minimum(_from_front(sizes, each, size).clamp(min=0), whole) for each in ends)
    step = sizes.true(sympy.sympify(call["step"])).clamp(min=1)
    return start, floor_divided(end - start + step - 1, step).clamp(min=0)


@rule("slice")
def cut(call: Call) -> torch.Tensor:
    sizes, value, dim = call.sizes, call.first, call["dim"]
    # With a size that is no constant, export would guard on whether the view is the whole.
    if value.shape[dim].is_number and not any(isinstance(call[key], sympy.Basic) for key in ("start", "end", "step")):
        return call.run()
    start, length = _span(call, value.shape[dim])
    sizes.bind(call.shape[dim], length)
    if call["start"] in (None, 0) and call["step"] == 1:
        return value.data
    first, count = call["start"] or 0, value.data.shape[dim]
    if all(isinstance(each, int) for each in (first, count, call["step"])) and 0 <= first < count:
        return call.run(end=None)
    return sizes.take(value.data, dim, start + call.plain(call["step"]) * sizes.places(call.shape[dim]))


@rule("slice_scatter")
def paste(call: Call) -> torch.Tensor:
    sizes, dim, rank = call.sizes, call["dim"] % len(call.shape), len(call.shape)
    (start, length), step = _span(call, call.shape[dim]), sympy.sympify(call["step"])
    offsets = sizes.places(call.shape[dim], dim, rank) - start
    places = offsets if step == 1 else floor_divided(offsets, sizes.true(step).clamp(min=1))
    is_written = (places >= 0) & (places < length)
    source = sizes.fit(sizes.take(call["src"].data, dim, places.reshape(-1)), call.shape).to(call.dtype)
    is_written = is_written if step == 1 else is_written & (places * sizes.true(step) == offsets)
    return chosen(is_written, source, call.first.data)


@rule("select_scatter")
def paste_one(call: Call) -> torch.Tensor:
    sizes, dim, rank = call.sizes, call["dim"] % len(call.shape), len(call.shape)
    place = _from_front(sizes, sizes.true(sympy.sympify(call["index"])), call.shape[dim])
    source = sizes.fit(call["src"].data, [*call.shape[:dim], *call.shape[dim + 1 :]]).unsqueeze(dim).to(call.dtype)
    return chosen(sizes.places(call.shape[dim], dim, rank) == place, source, call.first.data)


@rule("masked_scatter")
def paste_flagged(call: Call) -> torch.Tensor:
    sizes, target = call.sizes, call.first
    flags = sizes.filled(Padded(call.aligned(call["mask"], call.shape).expand(target.data.shape), call.shape), False)
    source = reshaped(sizes, call["source"], [sympy.Mul(*call["source"].shape)]).data
    return chosen(
        flags, sizes.take(source, 0, flags.reshape(-1).long().cumsum(0) - 1).reshape(flags.shape), target.data
    )


@rule("cat")
def concatenate(call: Call) -> torch.Tensor:
    sizes, dim = call.sizes, call["dim"] % len(call.shape)
    parts = [part for part in call["tensors"] if len(part.shape) == len(call.shape)]
    others = [None if axis == dim else size for axis, size in enumerate(call.shape)]
    data = torch.cat([sizes.fit(part.data, others) for part in parts], dim)
    places = source = sizes.places(call.shape[dim])
    end: Any = sympy.Integer(0)
    for part in parts[:-1]:
        end += part.shape[dim]
        if is_dynamic(part.shape[dim]):
            source = source + (places >= sizes.true(end)).long() * (
                sizes.padded(part.shape[dim]) - sizes.true(part.shape[dim])
            )
    return data if source is places else sizes.take(data, dim, source)


@rule("constant_pad_nd")
def pad(call: Call) -> torch.Tensor:
    sizes, value, rank = call.sizes, call.first, len(call.shape)
    data = value.data
    for axis, before in zip(reversed(range(rank)), call["pad"][::2]):
        if before == 0 and call.shape[axis] == value.shape[axis]:
            continue
        places = sizes.places(call.shape[axis], axis, rank) - sizes.true(sympy.sympify(before))
        is_inside = (places >= 0) & (places < sizes.true(value.shape[axis]))
        data = chosen(is_inside, sizes.take(data, axis, places.reshape(-1)), data.new_full((), call["value"]))
    return data


def compacted(data: torch.Tensor, flags: torch.Tensor, dim: int) -> torch.Tensor:
    """Move the flagged integers along `dim` to the front, in order. Zeros follow them."""
    count = data.shape[dim]
    slots = torch.where(flags, flags.long().cumsum(dim) - 1, torch.full((), count, device=data.device))
    return torch.zeros_like(_with_spare_row(data, dim)).scatter(dim, slots, data).narrow(dim, 0, count)


def _true_places(sizes: Sizes, mask: Padded, count: sympy.Expr) -> list[torch.Tensor]:
    """`nonzero(as_tuple=True)` by a running count and a scatter, which every back end takes."""
    flags = (sizes.filled(mask, 0) != 0).reshape(-1)
    sizes.bind(count, flags.long().sum())
    flat = sizes.fit(compacted(torch.arange(flags.shape[0], device=sizes.device), flags, 0), [count])
    places: list[torch.Tensor] = []
    for size in reversed(mask.data.shape[1:]):
        outer = torch.div(flat, torch.full((), size, device=sizes.device), rounding_mode="floor")
        flat, places = outer, [flat - outer * size, *places]
    return [flat, *places]


@rule("nonzero")
def nonzero(call: Call) -> torch.Tensor:
    return torch.stack(_true_places(call.sizes, call.first, call.shape[0]), 1)


@rule("repeat_interleave")
def repeated(call: Call) -> torch.Tensor:
    sizes = call.sizes
    counts = sizes.filled(call.first, 0).long()
    sizes.bind(call.shape[0], counts.sum())
    return (sizes.places(call.shape[0], 0, 2) >= counts.cumsum(0)).long().sum(1).to(call.dtype)


@rule("index_select", "gather", "embedding")
def lookup(call: Call) -> torch.Tensor:
    """Indices in the padding may point anywhere, so all are brought in range."""
    name = "indices" if operator_name(call.node) == "embedding" else "index"
    dim = call.arguments.get("dim", 0)
    if operator_name(call.node) == "gather":
        shape = [
            size if is_dynamic(size) and axis != dim % len(call.shape) else None for axis, size in enumerate(call.shape)
        ]
        return call.run(
            self=call.sizes.fit(call.first.data, shape),
            index=call.sizes.inside(call[name].data, call.first.data.shape[dim]),
        )
    return call.run(**{name: call.sizes.inside(call[name].data, call.first.data.shape[dim])})


def _common_shape(indices: Sequence[Padded]) -> list[Any]:
    rank = max(len(index.shape) for index in indices)
    columns = zip(*([sympy.Integer(1)] * (rank - len(index.shape)) + list(index.shape) for index in indices))
    return [next((size for size in column if size != 1), column[0]) for column in columns]


def _positions(call: Call) -> tuple[list[Any], list[Any]]:
    """Integer indices, padded alike and in range, and the shape that they broadcast to."""
    sizes, value = call.sizes, call.first
    shape = _common_shape([index for index in call["indices"] if index])
    return [
        index
        and sizes.inside(_from_front(sizes, call.aligned(index, shape), value.shape[axis]), value.data.shape[axis])
        for axis, index in enumerate(call["indices"])
    ], shape


def _lone_mask(call: Call) -> tuple[int, Padded] | None:
    given = [(axis, index) for axis, index in enumerate(call["indices"]) if index]
    if not any(index.data.dtype == torch.bool for _, index in given):
        return None
    if len(given) > 1:
        raise call.refuse("with a mask beside other indices")
    axis, mask = given[0]
    shape = call.first.shape[axis : axis + len(mask.shape)]
    return axis, Padded(call.sizes.fit(mask.data, shape), shape)


@rule("index")
def index(call: Call) -> torch.Tensor:
    if found := _lone_mask(call):
        return call.run(indices=[None] * found[0] + _true_places(call.sizes, found[1], call.shape[found[0]]))
    return call.run(self=_not_empty(call.first.data), indices=_positions(call)[0])


def _not_empty(data: torch.Tensor) -> torch.Tensor:
    """A branch that is not taken, or padding, may index a tensor that has no elements."""
    if not any(surely_equal(size, 0) for size in data.shape):
        return data
    return data.new_zeros([1 if surely_equal(size, 0) else size for size in data.shape])


def _with_spare_row(data: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.cat([data, data.narrow(axis, 0, 1)], axis)


@rule("index_put")
def put(call: Call) -> torch.Tensor:
    """Writes from the padding go to a spare row, which is then dropped."""
    sizes, target, values = call.sizes, call.first, call["values"]
    if found := _lone_mask(call):
        axis, mask = found
        rest = len(target.shape) - axis - len(mask.shape)
        flags, new = sizes.filled(mask, False), values.data
        if len(values.shape) > rest and values.shape[-rest - 1] != 1:
            at = len(values.shape) - rest - 1
            new = sizes.take(new, at, flags.reshape(-1).long().cumsum(0) - 1).unflatten(at, flags.shape)
        new = target.data + new if call["accumulate"] else new
        return chosen(flags.reshape(*flags.shape, *[1] * rest), new.to(call.dtype), target.data)
    positions, shape = _positions(call)
    indexed = [axis for axis, each in enumerate(positions) if each is not None]
    if indexed != list(range(indexed[0], indexed[-1] + 1)):
        raise call.refuse("with indices that are not next to each other")
    axis, count = indexed[0], target.data.shape[indexed[0]]
    new = call.aligned(values, [*target.shape[:axis], *shape, *target.shape[indexed[-1] + 1 :]])
    if not (padded := [place for place, size in enumerate(shape) if is_dynamic(size)]):
        return call.run(indices=positions, values=new)
    positions[axis] = torch.where(
        sizes.is_valid(shape, padded), positions[axis], torch.full((), count, device=sizes.device)
    )
    return call.run(self=_with_spare_row(target.data, axis), indices=positions, values=new).narrow(axis, 0, count)


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(call: Call) -> torch.Tensor:
    sizes, target, places = call.sizes, call.first, call["index"]
    dim = call["dim"] % len(places.shape)
    count = target.data.shape[dim]
    # Off its own axis, the index may not be longer than the target.
    shape = [own if axis == dim or not is_dynamic(own) else target.shape[axis] for axis, own in enumerate(places.shape)]
    index = sizes.inside(sizes.fit(places.data, shape), count)
    for axis in places.dynamic_axes():
        is_valid = sizes.places(shape[axis], axis, len(shape)) < sizes.true(places.shape[axis])
        index = torch.where(is_valid, index, torch.full((), count, device=sizes.device))
    source = {"src": sizes.fit(call["src"].data, shape)} if "src" in call.arguments else {}
    return call.run(self=_with_spare_row(target.data, dim), index=index, **source).narrow(dim, 0, count)


@rule("argmax", "argmin")
def place_of_extreme(call: Call) -> Any:
    """Without an axis the result counts the true elements, so those move to the front first."""
    if call["dim"] is None and len(call.first.shape) > 1:
        flat = reshaped(call.sizes, call.first, [sympy.Mul(*call.first.shape)])
        place = neutral(Call(call.node, call.sizes, {**call.arguments, "self": flat}))
        return place.reshape([1] * len(call.first.shape)) if call["keepdim"] else place
    return neutral(call)
