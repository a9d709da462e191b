"""Draws the values of one input tensor, in the manner of the example and at the code's constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from autofix.inputs.choices import Choices
from autofix.inputs.lengths import around, draw_lengths
from autofix.inputs.sample import Trait

Shape = tuple[int, ...]
NON_FINITE = (math.nan, math.inf, -math.inf)
MASK_FILL = 1e30
"""Larger values say nothing of the others, and would overflow when scaled."""


@dataclass
class Draw:
    """What the tensors of one input share while it is drawn."""

    choices: Choices
    shapes: Mapping[int, Shape]
    thresholds: Sequence[float]
    marks: Sequence[int]
    generator: torch.Generator
    traits: set[Trait] = field(default_factory=set)
    padding: list[torch.Tensor] = field(default_factory=list)
    """Masks, true past each row's length, for the tensors whose leading axes they match."""
    mimics: bool = False
    """Whether integers and masks keep the example's entries, for a model that accepts little else."""
    is_silent: bool = False
    """Whether every float is zero."""
    ids: Sequence[int] = ()
    """Integers that the model holds in tensors."""
    sentinels: Sequence[float] = ()
    """Huge floats that the code compares with."""
    borrows: bool = False
    """Whether the tensor being drawn has taken values from the example."""
    _places: dict[tuple[bool, int, int], torch.Tensor] = field(default_factory=dict)

    def resized(self, example: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The example with rows picked, and one column repeated or a run cut out, alike in every tensor."""
        self.borrows = True
        for axis, (old, new) in enumerate(zip(example.shape, shape)):
            key = axis == 0 and len(shape) > 1, old, new
            if key not in self._places:
                self._places[key] = self._kept_places(*key)
            example = example.index_select(axis, self._places[key])
        return example

    def _kept_places(self, is_batch: bool, old: int, new: int) -> torch.Tensor:
        places = torch.arange(new)
        if is_batch:
            return (places + self.choices.integer("mimic row", 0, old - 1)) % old
        last = min(old - 1, new)
        at = last - self.choices.integer("mimic column", 0, last, [0, last])
        return torch.where(places < at, places, (places + old - new).clamp(min=at))

    def uniform(self, shape: Shape) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator)

    def tiled(self, example: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The example's own values, cropped or repeated to the shape."""
        if not example.numel():
            return example.new_zeros(shape)
        self.borrows = True
        for axis, size in enumerate(shape):
            example = example.index_select(axis, torch.arange(size) % example.shape[axis])
        return example.clone()


@dataclass
class Values:
    name: str
    example: torch.Tensor
    styles: list[Callable[[Draw, Shape], torch.Tensor]] = field(default_factory=list)
    """The first is the likeliest to be accepted."""

    def __post_init__(self) -> None:
        self.styles = [self.like_example]

    def draw(self, draw: Draw, shape: Shape) -> torch.Tensor:
        if 0 in shape:
            return self.example.new_empty(shape)
        if draw.mimics and self.example.numel() and not isinstance(self, Floats):
            return draw.resized(self.example, shape).clone()
        return draw.choices.pick(f"{self.name} style", self.styles)(draw, shape).to(self.example.dtype)

    def like_example(self, draw: Draw, shape: Shape) -> torch.Tensor:
        return draw.tiled(self.example, shape)

    def describe(self) -> str | None:
        return None


@dataclass
class Floats(Values):
    def __post_init__(self) -> None:
        finite = self.example[self.example.double().abs() < MASK_FILL].double()
        self.is_positive = bool(finite.numel() and finite.min() >= 0 and finite.max() > 0)
        self.scale = (
            float(finite.abs().max() if self.is_positive else finite.square().mean().sqrt().nan_to_num()) or 1.0
        )
        self.styles = [
            *[self.like_example, self.ordinary, self.ordinary, self.ordinary, self.scaled, self.scaled, self.scaled],
            *[self.shifted, self.near_threshold, self.on_threshold, self.coarse, self.non_finite, self.outlier],
        ]

    def draw(self, draw: Draw, shape: Shape) -> torch.Tensor:
        values = super().draw(draw, shape)
        if draw.is_silent:
            draw.traits.add(Trait.THRESHOLD)
            values = torch.zeros_like(values)
        if self.is_positive and (values < 0).any():
            draw.traits.add(Trait.STRAY)
        for index, padding in enumerate(draw.padding):
            axes = _matching_axes(padding.shape, shape)
            if axes and padding.any() and draw.choices.one_in(f"{self.name} padding {index}", 4):
                layout = [size if axis in axes else 1 for axis, size in enumerate(shape)]
                fill = draw.choices.pick(f"{self.name} padding fill", NON_FINITE)
                values = values.masked_fill(padding.reshape(layout), fill)
                draw.traits.add(Trait.NON_FINITE)
        return values

    def like_example(self, draw: Draw, shape: Shape) -> torch.Tensor:
        values = draw.tiled(self.example, shape)
        # Repeated rows would hide a rewrite that mixes them up.
        repeats = any(size > given for size, given in zip(shape, self.example.shape))
        return values * (1 - 0.2 * draw.uniform(shape)) if repeats else values

    def ordinary(self, draw: Draw, shape: Shape) -> torch.Tensor:
        return self.scale * (draw.uniform(shape) if self.is_positive else torch.randn(shape, generator=draw.generator))

    def scaled(self, draw: Draw, shape: Shape) -> torch.Tensor:
        exponent = draw.choices.integer(f"{self.name} scale", 0, 48, usual=20) / 8
        return self.ordinary(draw, shape) * 10 ** (exponent * draw.choices.pick(f"{self.name} shrink", (1, -1)))

    def shifted(self, draw: Draw, shape: Shape) -> torch.Tensor:
        shift = draw.choices.pick(f"{self.name} shift", (1, -1, 0.3, -0.3, 5, -5, 30, -30))
        return self.ordinary(draw, shape) + shift * self.scale

    def near_threshold(self, draw: Draw, shape: Shape) -> torch.Tensor:
        threshold, spread = self._threshold(draw), draw.choices.pick(f"{self.name} spread", (1, 0.1, 0.01))
        centre = threshold * draw.choices.pick(f"{self.name} centre", (1, 0, 1.1, 0.9, -1.1))
        return centre + torch.randn(shape, generator=draw.generator) * spread * (abs(threshold) or 1)

    def on_threshold(self, draw: Draw, shape: Shape) -> torch.Tensor:
        draw.traits.add(Trait.THRESHOLD)
        constant = draw.choices.pick(f"{self.name} threshold", [*draw.thresholds, *draw.sentinels, *draw.sentinels])
        threshold = torch.tensor(constant, dtype=torch.float64)
        share = draw.choices.pick(f"{self.name} share", (1, 0.3, 0.3))
        rest = self.ordinary(draw, shape).double()
        if draw.choices.one_in(f"{self.name} peak", 2):
            rest = rest.clamp(-threshold.abs(), threshold.abs())
        return torch.where(draw.uniform(shape) <= share, threshold, rest)

    def coarse(self, draw: Draw, shape: Shape) -> torch.Tensor:
        """Halves and quarters, whose sums are exact, or decimals: ties and exact hits are common."""
        draw.traits.add(Trait.THRESHOLD)
        steps = draw.choices.pick(f"{self.name} steps", (1, 2, 4, 10, 100))
        shift = self.scale / 2 if self.is_positive and draw.choices.one_in(f"{self.name} signed", 2) else 0
        return ((self.ordinary(draw, shape) - shift) * steps).round() / steps

    def outlier(self, draw: Draw, shape: Shape) -> torch.Tensor:
        """One value far from the rest, which survives a normalisation."""
        values = self.ordinary(draw, shape).contiguous()
        size = draw.choices.pick(f"{self.name} outlier", (30, 1000) if self.is_positive else (30, -30, 1000, -1000))
        values.view(-1)[torch.randint(values.numel(), (), generator=draw.generator)] = size * self.scale
        return values

    def non_finite(self, draw: Draw, shape: Shape) -> torch.Tensor:
        values = self.ordinary(draw, shape).contiguous()
        draw.traits.add(Trait.NON_FINITE)
        count = 1 if draw.uniform(()) < 0.5 else 2 + values.numel() // 4
        places = torch.randint(values.numel(), (count,), generator=draw.generator)
        values.view(-1)[places] = draw.choices.pick(f"{self.name} fill", NON_FINITE)
        return values

    def _threshold(self, draw: Draw) -> float:
        return draw.choices.pick(f"{self.name} threshold", draw.thresholds)


def _matching_axes(padding: Sequence[int], shape: Shape) -> tuple[int, int] | None:
    """The batch and length axes of a tensor that a (batch, length) mask describes."""
    if len(shape) < 2 or shape[0] != padding[0]:
        return None
    return next(((0, axis) for axis in range(1, len(shape)) if shape[axis] == padding[1]), None)


@dataclass
class Integers(Values):
    ceiling: int = 0
    """The largest value that the model accepted on the example's shapes."""
    fits: tuple[int, int] | None = None
    """An axis that the values seem to be lengths along, or indices into."""
    fits_name: str = ""
    is_lengths: bool = False
    fills_axis: bool = False

    def __post_init__(self) -> None:
        self.lowest, self._high = (int(self.example.min()), int(self.example.max())) if self.example.numel() else (0, 0)
        self.ceiling = min(self.ceiling, torch.iinfo(torch.long).max - 1)  # the value past it is drawn too
        self.styles = [self.like_example, self.in_range, self.in_range, self.at_constants, self.counting, self.negative]
        if self.fits:
            self.styles = [self.fitting] * (10 if self.is_lengths else 3) + self.styles

    def draw(self, draw: Draw, shape: Shape) -> torch.Tensor:
        values = super().draw(draw, shape)
        if not values.numel():
            return values
        if shape and not draw.mimics and draw.choices.one_in(f"{self.name} sorted", 2 if self._order() else 12):
            values = values.sort(descending=self._order() < 0).values
        if values.min() < min(self.lowest, 0):
            draw.traits.add(Trait.STRAY)
        if self.fits and self.is_lengths:
            size = draw.shapes[self.fits[0]][self.fits[1]]
            if values.max() > size or (self.fills_axis and values.max() < size):
                draw.traits.add(Trait.STRAY)
            if values.min() == 0:
                draw.traits.add(Trait.EMPTY)
            draw.padding.append(torch.arange(size) >= values.reshape(-1, 1))
        return values

    def _order(self) -> int:
        steps = self.example.diff() if self.example.dim() and self.example.shape[-1] > 1 else None
        return 0 if steps is None else 1 if (steps >= 0).all() else -1 if (steps <= 0).all() else 0

    def fitting(self, draw: Draw, shape: Shape) -> torch.Tensor:
        assert self.fits is not None
        size, count = draw.shapes[self.fits[0]][self.fits[1]], math.prod(shape)
        if not self.is_lengths:
            return torch.randint(max(size, 1), shape, generator=draw.generator)
        lengths = draw_lengths(draw.choices, self.name, count, size, size, [*draw.marks, size], draw.traits)
        if count and (self.fills_axis or not draw.choices.one_in(f"{self.name} short", 2)):
            lengths[draw.choices.integer(f"{self.name} full row", 0, count - 1)] = size
        return torch.tensor(lengths).reshape(shape)

    def in_range(self, draw: Draw, shape: Shape) -> torch.Tensor:
        low = min(self.lowest, draw.choices.pick(f"{self.name} low", (1, 1, 0)))
        favourites = [self._high, self.ceiling, *around(draw.marks)]
        high = draw.choices.integer(f"{self.name} high", low, self.ceiling, favourites, 4 * self._high + 4)
        values = torch.randint(low, high + 1, shape, generator=draw.generator)
        values.view(-1)[torch.randint(values.numel(), (), generator=draw.generator)] = high
        return values

    def at_constants(self, draw: Draw, shape: Shape) -> torch.Tensor:
        """Values on a constant of the code, or on a multiple of it, give or take one."""
        constant = int(draw.choices.pick(f"{self.name} constant", [*draw.ids, *draw.thresholds]))
        constant = max(min(constant, 2**62), -(2**62))
        most = max(self.ceiling // max(abs(constant), 1), 1) if draw.choices.one_in(f"{self.name} multiples", 2) else 1
        values = constant * torch.randint(1, most + 1, shape, generator=draw.generator)
        if not draw.choices.one_in(f"{self.name} exact", 3):
            values = values + torch.randint(-1, 2, shape, generator=draw.generator)
        values = values.clamp(min(constant, self.lowest, 0), self.ceiling + 1)
        share = draw.choices.pick(f"{self.name} share", (1, 0.3))
        return torch.where(draw.uniform(shape) <= share, values, draw.tiled(self.example, shape).long())

    def counting(self, draw: Draw, shape: Shape) -> torch.Tensor:
        length = shape[-1] if shape else 1
        ends = [0, *(mark - length for mark in around(draw.marks))]
        start = draw.choices.integer(f"{self.name} start", 0, self.ceiling + 1 - length, ends, 2 * self._high + 2)
        return (start + torch.arange(length)).expand(shape or (1,)).reshape(shape).clone()

    def negative(self, draw: Draw, shape: Shape) -> torch.Tensor:
        """Mostly to meet the model's own checks."""
        stray = draw.choices.pick(f"{self.name} stray", (-1, self.ceiling + 1))
        values = draw.tiled(self.example, shape).long()
        if stray > 0 or self.example.dtype != torch.uint8:
            values.view(-1)[-1] = stray
        return values

    def describe(self) -> str:
        if self.is_lengths:
            return (
                f"{self.name} holds lengths that fit in {self.fits_name}" + ", the longest filling it" * self.fills_axis
            )
        if self.fits:
            return f"{self.name} holds indices into {self.fits_name}, or integers up to {self.ceiling}"
        return f"{self.name} holds integers from {min(self.lowest, 0)} to {self.ceiling}"


@dataclass
class Mask(Values):
    """Two values, one of which marks the entries in use."""

    on: float = 1
    off: float = 0

    def __post_init__(self) -> None:
        used = self.example == self.on
        if used.dim() and not _is_prefix(used) and _is_prefix(~used):
            self.on, self.off, used = self.off, self.on, ~used
        self._is_prefix = used.dim() > 0 and _is_prefix(used)
        self.styles = [self.prefix] * 4 * self._is_prefix + [self.like_example, self.scattered, self.scattered]  # type: ignore[assignment]
        self.styles += [self.prefix, self.left_padded] * (used.dim() > 0)
        self.styles += [self.small_integers] * (self.example.dtype != torch.bool and {self.on, self.off} == {0, 1})

    def _filled(self, used: torch.Tensor) -> torch.Tensor:
        return torch.full(used.shape, self.off, dtype=self.example.dtype).masked_fill(used, self.on)

    def prefix(self, draw: Draw, shape: Shape) -> torch.Tensor:
        rows = shape[0] if len(shape) > 1 else 1
        used = torch.ones(shape, dtype=torch.bool)
        for axis in range(len(shape))[1 if len(shape) > 1 else 0 :][-2:]:
            size, name = shape[axis], f"{self.name} axis {axis}"
            lengths = draw_lengths(draw.choices, name, rows, size, size, [*draw.marks, size], draw.traits)
            if not draw.choices.one_in(f"{name} short", 3):
                lengths[draw.choices.integer(f"{name} full row", 0, rows - 1)] = size
            inside = torch.arange(size) < torch.tensor(lengths)[:, None]
            used &= inside.reshape([size if at == axis else rows if at == 0 else 1 for at in range(len(shape))])
        if len(shape) == 2:
            draw.padding.append(~used)
        return self._filled(used)

    def like_example(self, draw: Draw, shape: Shape) -> torch.Tensor:
        mask = draw.tiled(self.example, shape)
        if shape and not _is_prefix(mask == self.on):
            self._mark_stray(draw)
        return mask

    def left_padded(self, draw: Draw, shape: Shape) -> torch.Tensor:
        self._mark_stray(draw)
        return self.prefix(draw, shape).flip(-1)

    def scattered(self, draw: Draw, shape: Shape) -> torch.Tensor:
        self._mark_stray(draw)
        count = math.prod(shape)
        chosen = draw.choices.integer(f"{self.name} count", 0, count, [0, 1, 2, count, *around(draw.marks)])
        return self._filled((torch.randperm(count, generator=draw.generator) < chosen).reshape(shape))

    def small_integers(self, draw: Draw, shape: Shape) -> torch.Tensor:
        """Ids may hold only 0 and 1 by chance."""
        draw.traits.add(Trait.STRAY)
        values = torch.tensor([0, 1, 2, 3])[torch.randperm(4, generator=draw.generator)[:2]]
        return values[torch.randint(2, shape, generator=draw.generator)]

    def _is_binding(self) -> bool:
        """A few flags, or flags that are all set, look like a prefix by chance."""
        looks_padded = self.example.dim() > 1 and bool((self.example == self.off).any())
        return self._is_prefix and (looks_padded or self.example.dtype != torch.bool)

    def _mark_stray(self, draw: Draw) -> None:
        if self._is_binding():
            draw.traits.add(Trait.STRAY)

    def describe(self) -> str:
        return f"{self.name} is a mask" + " that marks a prefix of each row" * self._is_binding()


def _is_prefix(used: torch.Tensor) -> bool:
    return bool(used.numel() and (used.int().diff() <= 0).all() and used.flatten(min(1, used.dim() - 1)).any(-1).all())
