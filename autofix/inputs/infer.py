"""Guesses relations from the example, and keeps those that the original model bears out."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping

import torch

from autofix.inputs.choices import Choices, RandomChoices
from autofix.inputs.constants import Constants
from autofix.inputs.lengths import find_packing
from autofix.inputs.sample import Sample, Trait
from autofix.inputs.shapes import Linear, Shapes, Symbol
from autofix.inputs.space import InputSpace, Link
from autofix.inputs.values import Floats, Integers, Mask, Values

Accepts = Callable[[Sample], bool]
LARGEST_INTEGER = 2**53
MASK_FILL = -1e4


def infer_space(
    shapes: Shapes,
    constants: Constants,
    growth: float,
    accepts: Accepts,
    is_cheap: Accepts,
    is_frugal: bool,
    state: int = 0,
) -> InputSpace:
    """`is_cheap` accepts only inputs that cost about as much as the example. `is_frugal` saves runs.

    The last `state` leaves are a model's state, whose integers look like lengths or masks only by chance.
    """
    space = InputSpace(shapes, constants, growth)
    for index, leaf in enumerate(shapes.example.leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        name = shapes.names[index]
        is_state = index >= len(shapes.names) - state
        if mask := _as_mask(name, leaf) if leaf.dtype == torch.bool or not is_state else None:
            space.values[index] = mask
        elif leaf.is_floating_point():
            space.values[index] = Floats(name, leaf)
        elif leaf.is_complex() or not leaf.numel():
            space.values[index] = Values(name, leaf)
        elif is_state:
            space.values[index] = Integers(name, leaf, ceiling=_as_integers(shapes, index, accepts, is_cheap).ceiling)
        elif (packing := find_packing(shapes, index)) and _is_packed(shapes, packing.axis, index, accepts):
            space.packings.append(packing)
        else:
            space.values[index] = _as_integers(shapes, index, accepts, is_cheap)
    _SizeProbe(space, accepts, is_frugal).infer()
    return space


def _is_packed(shapes: Shapes, axis: tuple[int, int], leaf: int, accepts: Accepts) -> bool:
    """Ids and labels add up to some axis by chance. Lengths that the model does not enforce count if it is dynamic."""
    tensor = shapes.example.leaves[leaf]
    enforced = not accepts(_with_leaf(shapes, leaf, tensor + 1))
    owner = shapes.example.leaves[axis[0]]
    is_batched_with = axis[1] > 0 and owner.shape[0] == tensor.shape[0] and tensor.dim() == 1
    return enforced or ((axis in shapes.axes or not shapes.axes) and not is_batched_with)


def _with_leaf(shapes: Shapes, index: int, tensor: torch.Tensor) -> Sample:
    leaves = shapes.example.leaves
    leaves[index] = tensor
    return shapes.example.with_leaves(leaves)


def _as_mask(name: str, tensor: torch.Tensor) -> Mask | None:
    if tensor.dtype == torch.bool:
        return Mask(name, tensor, on=True, off=False)
    if tensor.is_complex() or tensor.numel() < 2:
        return None
    distinct = tensor.unique().tolist()
    if distinct == [0, 1] and (tensor.dim() > 1 or tensor.is_floating_point()):
        return Mask(name, tensor)
    if distinct == [1] and tensor.dim() == 2 and not tensor.is_floating_point():
        return Mask(name, tensor)
    if len(distinct) == 2 and distinct[0] <= MASK_FILL and distinct[1] == 0:
        return Mask(name, tensor, on=0, off=distinct[0])
    return None


def _as_integers(shapes: Shapes, index: int, accepts: Accepts, is_cheap: Accepts) -> Integers:
    tensor = shapes.example.leaves[index]
    highest = int(tensor.max())

    def with_highest(value: int) -> Sample:
        return _with_leaf(shapes, index, tensor.masked_fill(tensor == highest, value))

    limit = min(LARGEST_INTEGER, torch.iinfo(tensor.dtype).max - 1)
    ceiling = _largest(lambda value: is_cheap(with_highest(value)), highest, max(limit, highest))
    axes = [at for at in _other_axes(shapes, index) if shapes.example.size(*at) >= highest]
    batch = shapes.axes.get((index, 0))

    def is_length_axis(at: tuple[int, int]) -> bool:
        other = shapes.example.leaves[at[0]]
        rows = [
            axis
            for axis in range(other.dim())
            if axis != at[1]
            and tensor.dim() == 1
            and other.shape[axis] == tensor.shape[0]
            and (shapes.axes.get((at[0], axis)) is None) == (batch is None)
        ]
        return int(tensor.min()) >= 0 and (at in shapes.axes or not shapes.axes) and bool(rows or tensor.dim() == 0)

    def closeness(at: tuple[int, int]) -> tuple[bool, int]:
        return shapes.example.size(*at) - ceiling not in (0, 1), shapes.example.size(*at)

    indexed = [at for at in axes if at in shapes.axes and shapes.example.size(*at) == ceiling + 1]
    lengths = sorted(filter(is_length_axis, axes), key=closeness)
    fits = next(iter(indexed + lengths), None)
    is_lengths = bool(lengths) and not indexed
    fills_axis = False
    if fits and is_lengths and shapes.example.size(*fits) == highest > 2:
        fills_axis = not accepts(_with_leaf(shapes, index, tensor.clamp(max=highest - 1)))
    return Integers(
        shapes.names[index],
        tensor,
        ceiling=ceiling,
        fits=fits,
        fits_name=shapes.axis_name(*fits) if fits else "",
        is_lengths=is_lengths,
        fills_axis=fills_axis,
    )


def _other_axes(shapes: Shapes, index: int) -> list[tuple[int, int]]:
    tensors = [(at, leaf) for at, leaf in enumerate(shapes.example.leaves) if isinstance(leaf, torch.Tensor)]
    return [(at, axis) for at, leaf in tensors if at != index for axis in range(leaf.dim())]


def _largest(holds: Callable[[int], bool], good: int, limit: int) -> int:
    """Grow step by step, because a value far too large may be costly to try."""
    bad = None
    while bad is None and good < limit:
        trial = min(max(good, 1) * (2 if good < 4096 else 8), limit)
        good, bad = (trial, None) if holds(trial) else (good, trial)
    while bad is not None and bad - good > max(1, good >> 16):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


class _SizeProbe:
    """Finds the sizes that the model does not let vary alone, and what they follow."""

    def __init__(self, space: InputSpace, accepts: Accepts, is_frugal: bool) -> None:
        self._space, self._accepts, self._is_frugal = space, accepts, is_frugal
        self._example = {name: symbol.example for name, symbol in space.shapes.symbols.items()}

    def infer(self) -> None:
        self._tie_masks()
        self._tie_counters()
        # A grid settles its own sizes, and cannot be drawn to fit given ones.
        grids = [packing for packing in self._space.packings if packing.kind == "grid"]
        forms = (self._space.shapes.axes.get(at) for grid in grids for at in (grid.axis, (grid.leaf, 0)))
        settled = {form.symbol for form in forms if form}
        stuck = [
            each for each in self._space.free_symbols() if each.name not in settled and not self._moves_alone(each)
        ]
        stuck.sort(key=lambda symbol: symbol.example)
        for count in range(2, len(stuck) + 1):
            for group in self._groups(stuck, count):
                if all(symbol in stuck for symbol in group) and self._link(group[0], group[1:]):
                    stuck = [symbol for symbol in stuck if symbol not in group]
        for symbol in stuck:
            if (step := self._step(symbol, {}) or 1) > 1:
                self._space.steps[symbol.name] = step

    def _tie_masks(self) -> None:
        """A mask has the size of what it masks, even where the model is too lenient to insist."""
        shapes = self._space.shapes
        loose = [(at, shapes.symbols[form.symbol]) for at, form in shapes.axes.items()]
        loose = [(at, symbol) for at, symbol in loose if not symbol.declared]
        is_mask = {at: isinstance(self._space.values.get(at[0]), Mask) for at, _ in loose}

        def from_end(at: tuple[int, int]) -> int:
            return int(shapes.example.leaves[at[0]].dim() - at[1])

        for at, symbol in loose:
            equal = [(other, s) for other, s in loose if s.example == symbol.example and not is_mask[other]]
            equal = [(other, s) for other, s in equal if (other[1] == 0) == (at[1] == 0)]
            if is_mask[at] and equal and all(s.name != symbol.name for _, s in equal):
                _, masked = min(equal, key=lambda pair: (abs(pair[0][0] - at[0]), from_end(pair[0]) != from_end(at)))  # noqa: B023
                self._space.links[symbol.name] = Link(Linear(masked.name), exact=True)

    def _tie_counters(self) -> None:
        """A cache may count its own length. A model need not notice where the two disagree, and then has no meaning."""
        shapes = self._space.shapes
        owners = [name.rpartition(".")[0] for name in shapes.names]
        numbers = {at: form for at, form in shapes.axes.items() if isinstance(shapes.example.leaves[at[0]], int)}
        for at, form in numbers.items():
            own = (other for other in shapes.axes if owners[other[0]] == owners[at[0]] != "" and other not in numbers)
            if equal := [other for other in own if shapes.example.size(*other) == shapes.example.size(*at)]:
                self._space.links[form.symbol] = Link(shapes.axes[equal[-1]], exact=True, counts=True)

    def _groups(self, stuck: list[Symbol], count: int) -> Iterable[tuple[Symbol, ...]]:
        """Sizes that are equal in the example first, since they are the likeliest to belong together."""
        equal = [
            group
            for _, same in itertools.groupby(stuck, lambda symbol: symbol.example)
            for group in itertools.islice(itertools.combinations(list(same), count), 40)
        ]
        mixed = [group for group in itertools.islice(itertools.combinations(stuck, count), 30) if group not in equal]
        return equal + mixed

    def _runs_at(self, sizes: Mapping[str, int]) -> bool:
        return runs_at(self._space, self._accepts, self._space.following(self._example | dict(sizes), keep=sizes))

    def _moves_alone(self, symbol: Symbol) -> bool:
        # Size 1 proves nothing: it broadcasts.
        trials = [symbol.example + step for step in (1, 2, 5, -1, -2, -5)]
        trials = [size for size in trials if max(symbol.low, 2) <= size <= (symbol.high or size)]
        # A model that takes both sizes next to the example's has no step. Larger ones cost more to try.
        nearest = [size for size in (symbol.example - 1, symbol.example + 1) if size in trials]
        if self._is_frugal and nearest and all(self._runs_at({symbol.name: size}) for size in nearest):
            return True
        needed = math.ceil(len(trials) * 2 / 3)
        accepted = (size for size in sorted(trials) if self._runs_at({symbol.name: size}))
        return len(list(itertools.islice(accepted, needed))) == needed

    def _link(self, base: Symbol, others: tuple[Symbol, ...]) -> bool:
        options = []
        for other in others:
            scales = {max(other.example // base.example, 1), max(round(other.example / base.example), 1), 1}
            forms = [Linear(base.name, scale, other.example - scale * base.example) for scale in scales]
            options.append(sorted(forms, key=lambda form: abs(form.offset)))
        for forms_tried in itertools.islice(itertools.product(*options), 6):
            links = {other.name: form for other, form in zip(others, forms_tried)}
            if not (step := self._step(base, links)):
                continue
            # A multiple that suits each size alone is no link.
            moved = next(size for size in (base.example + step, base.example - step) if self._holds(base, size, links))
            if self._runs_at({base.name: moved}):
                continue
            for name, form in links.items():
                slack = any(
                    self._runs_at({name: self._example[name] + d}) for d in (1, -1) if self._example[name] + d > 1
                )
                self._space.links = {name: Link(form, exact=not slack), **self._space.links}
            if step > 1:
                self._space.steps[base.name] = step
            return True
        return False

    def _holds(self, base: Symbol, size: int, links: Mapping[str, Linear]) -> bool:
        sizes = {base.name: size}
        return size > 1 and self._runs_at(sizes | {name: form.at(sizes) for name, form in links.items()})

    def _step(self, base: Symbol, links: Mapping[str, Linear]) -> int | None:
        """The smallest step by which the size can move, twice, with the linked sizes following."""
        divisors = [n for n in range(1, base.example + 1) if base.example % n == 0]
        marks = [mark for mark in self._space.constants.sizes()[0] if mark <= base.example]
        for step in sorted({*divisors, *([] if links else [2, 3, 4, *marks])}):
            near = [size for size in (base.example + step, base.example - step) if self._holds(base, size, links)]
            if len(near) == 2 or (near and self._holds(base, 2 * near[0] - base.example, links)):
                return step
        return None


def runs_at(space: InputSpace, accepts: Accepts, sizes: Mapping[str, int], attempts: int = 2) -> bool:
    """Whether the model accepts these sizes, with the plainest values or with a few others."""
    calm = {f"{values.name} style": 0 for values in space.values.values() if not isinstance(values, Floats)}
    calm |= {f"{space.shapes.names[each.leaf]} {key}": 0 for each in space.packings for key in ("broken", "empty")}
    drawn = (space.draw(RandomChoices(random.Random(n), calm) if n else Choices(), sizes) for n in range(attempts))
    ends = (0, LARGEST_INTEGER) if space.can_mimic() else ()
    mimics = (space.draw(Choices({"mimic column": end}), sizes, mimic=True) for end in ends)
    samples = filter(None, itertools.chain(drawn, mimics))
    return any(Trait.STRAY not in sample.traits and accepts(sample) for sample in samples)
