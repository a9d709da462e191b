"""The valid inputs of a model: sizes, the relations between them, and a way to draw from them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autofix.inputs.choices import Choices
from autofix.inputs.constants import Constants
from autofix.inputs.lengths import Packing, around, draw_grid, draw_lengths, fit_total
from autofix.inputs.sample import Sample, Trait
from autofix.inputs.shapes import Linear, Shapes, Symbol
from autofix.inputs.values import Draw, Floats, Integers, Values

VALUE_EDGES = 4
LARGEST_INPUT = 1.6e7
"""Elements, for an input whose sizes were asked for."""


@dataclass(frozen=True)
class Link:
    """A size that follows another. It is exact if the model accepts no value next to it."""

    form: Linear
    exact: bool
    counts: bool = False
    """Whether it is a number in an object that counts the other size. Only the model's own calls may part the two."""

    @property
    def is_equality(self) -> bool:
        return self.exact and (self.form.scale, self.form.offset) == (1, 0)


@dataclass
class InputSpace:
    shapes: Shapes
    constants: Constants
    growth: float
    """How many times the example's elements an input may have."""
    values: dict[int, Values] = field(default_factory=dict)
    packings: list[Packing] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)
    """Sizes that the model accepts only in steps from the example's."""
    is_picky: bool = False
    """Whether the model rejects most drawn integers and masks, so that most inputs mimic the example's."""

    def relations(self) -> list[str]:
        found = [packing.describe(self.shapes) for packing in self.packings]
        for name, link in self.links.items():
            parted = ", or is what the model's own calls have made it" * link.counts
            found.append(f"{name} {'equals' if link.exact else 'is near'} {link.form}{parted}")
        for name, step in self.steps.items():
            rest = self.shapes.symbols[name].example % step
            found.append(f"{name} is {f'{rest} more than ' if rest else ''}a multiple of {step}")
        return found + [text for values in self.values.values() if (text := values.describe())]

    def marks(self) -> list[int]:
        thresholds, settings = self.constants.sizes()
        return thresholds * 3 + settings

    def thresholds(self) -> list[float]:
        return sorted(self.constants.thresholds | {0, 1}, key=lambda number: (abs(number), -number))

    def reach(self, symbol: Symbol) -> int:
        """The largest size worth drawing: the declared maximum, unless that costs too much."""
        affordable = int(symbol.example * self.growth)
        if symbol.high is not None:
            return min(symbol.high, affordable)
        marks = [3 * mark + 1 for mark in self.constants.sizes()[0] if mark < affordable]
        return min(max(8 * symbol.example, 64, *marks), affordable)

    def aligned(self, symbol: Symbol, size: int) -> int:
        """Return the nearest size within the range that is a whole number of steps from the example's."""
        step = self.steps.get(symbol.name, 1)
        size = max(min(size, symbol.high or size), symbol.low)
        size -= (size - symbol.example) % step
        return size + step * (size < symbol.low)

    def free_symbols(self) -> list[Symbol]:
        return [symbol for symbol in self.shapes.symbols.values() if symbol.name not in self.links]

    def equal_pairs(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Return each size with the one that it equals, for the groups of which two are among these names."""
        roots = {name: link.form.symbol for name, link in self.links.items() if link.is_equality}
        counts = Counter(roots.get(name, name) for name in names)
        return [(name, root) for name, root in roots.items() if counts[root] > 1]

    def following(self, sizes: Mapping[str, int], keep: Container[str] = ()) -> dict[str, int]:
        """The sizes, with the linked ones brought into line."""
        result = dict(sizes)
        for name, link in self.links.items():
            if name not in keep:
                result[name] = link.form.at(result)
        return result

    def can_mimic(self) -> bool:
        return any(not isinstance(values, Floats) for values in self.values.values())

    def can_draw(self, sizes: Mapping[str, int], most: float = LARGEST_INPUT) -> bool:
        """Tell whether an input of these sizes is small enough to make."""
        example = self.shapes.example
        tensors = (index for index, leaf in enumerate(example.leaves) if isinstance(leaf, torch.Tensor))
        elements = sum(math.prod(self.shapes.shape(index, sizes)) for index in tensors)
        return elements <= max(most, self.growth * max(example.elements(), 16))

    def draw(self, choices: Choices, fixed: Mapping[str, int] | None = None, mimic: bool = False) -> Sample | None:
        """An input, or None if the choices lead outside `dynamic_shapes`. `fixed` sizes bypass every relation."""
        traits: set[Trait] = set()
        sizes = dict(fixed) if fixed else self._draw_sizes(choices, traits)
        leaves = self.shapes.example.leaves
        driven: set[str] = set(fixed or ())
        for packing in self.packings:
            leaves[packing.leaf] = self._draw_packing(choices, packing, sizes, driven, traits)
        for name, link in self.links.items():
            if not fixed:
                jitter = (
                    0
                    if link.counts
                    else choices.pick(f"{name} jitter", (0, 0, 0, 1, -1) if not link.exact else (0,) * 18 + (1, -1))
                )
                sizes[name] = link.form.at(sizes) + jitter
                traits |= {Trait.STRAY} if jitter and link.exact else set()
        for symbol in self.shapes.symbols.values():
            size = sizes[symbol.name]
            if size < (symbol.least if fixed else symbol.low) or (symbol.high is not None and size > symbol.high):
                return None

        tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        shapes = {index: self.shapes.shape(index, sizes) for index in tensors}
        if any(size < 0 for shape in shapes.values() for size in shape):
            return None
        if not self.can_draw(sizes, LARGEST_INPUT if fixed else 0):
            return None
        generator = torch.Generator().manual_seed(choices.integer("values", 0, 2**16))
        draw = Draw(choices, shapes, self.thresholds(), self.marks(), generator, traits)
        draw.mimics = mimic or (self.is_picky and not choices.one_in("own values", 4))
        draw.is_silent, draw.ids = choices.one_in("silent", 60), sorted(self.constants.ids)
        draw.sentinels = sorted(self.constants.sentinels)
        has_floats, borrowed = False, set()
        # Lengths and masks come first: they say where the floats are padding.
        for index in sorted(self.values, key=lambda index: isinstance(self.values[index], Floats)):
            if Trait.STRAY in traits and not has_floats:
                traits.add(Trait.INVALID)
            has_floats |= isinstance(self.values[index], Floats)
            draw.borrows = False
            leaves[index] = self.values[index].draw(draw, shapes[index])
            if draw.borrows:
                borrowed.add(index)
        if Trait.STRAY in traits and not has_floats:
            traits.add(Trait.INVALID)
        self._repeat_rows(leaves, draw, borrowed)
        for (index, _), form in self.shapes.axes.items():
            if index not in shapes:
                leaves[index] = form.at(sizes)
        sample = self.shapes.example.with_leaves(leaves)
        return replace(sample, traits=frozenset(traits), choices=choices.made, borrowed=frozenset(borrowed))

    def _repeat_rows(self, leaves: list[Any], draw: Draw, borrowed: set[int]) -> None:
        """Now and then give one input some rows of another, or all of them, as a frame that repeats would."""
        floats = [
            index for index, values in self.values.items() if isinstance(values, Floats) and index not in borrowed
        ]
        for first, second in itertools.pairwise(floats):
            a, b = leaves[first], leaves[second]
            if a.dim() and (a.shape, a.dtype) == (b.shape, b.dtype) and draw.choices.one_in(f"{second} repeats", 12):
                share = draw.choices.pick(f"{second} repeated share", (1, 0.3))
                leaves[second] = torch.where(draw.uniform((*a.shape[:-1], 1)) <= share, a, b)
                draw.traits.add(Trait.THRESHOLD)

    def _draw_sizes(self, choices: Choices, traits: set[Trait]) -> dict[str, int]:
        sizes = {name: symbol.example for name, symbol in self.shapes.symbols.items()}
        symbols = self.free_symbols()
        for symbol in symbols:
            usual = max(3 * symbol.example, 12)
            if symbol.high is not None and symbol.high <= 16 * symbol.example:
                usual = symbol.high
            near = [size for size in around(self.marks()) if size <= usual]
            favourites = [symbol.low, symbol.low + 1, symbol.example] * (len(near) // 6 + 1) + near
            size = choices.integer(symbol.name, symbol.low, self.reach(symbol), favourites, usual)
            if symbol.name in self.steps and not choices.one_in(f"{symbol.name} off step", 20):
                size = self.aligned(symbol, size)
            sizes[symbol.name] = size
        if len(symbols) > 1 and choices.one_in("equal sizes", 10):
            first = choices.integer("equal first", 0, len(symbols) - 2)
            sizes[symbols[first + 1].name] = sizes[symbols[first].name]
        for symbol, other in itertools.combinations(symbols, 2):
            is_alike = symbol.example == other.example and not (symbol.declared or other.declared)
            if is_alike and not choices.one_in(f"{other.name} apart from {symbol.name}", 2):
                sizes[other.name] = sizes[symbol.name]
        return self.following(sizes)

    def _draw_packing(
        self, choices: Choices, packing: Packing, sizes: dict[str, int], driven: set[str], traits: set[Trait]
    ) -> torch.Tensor:
        """Draw the lengths first and let the packed axis follow, unless something else has settled it."""
        name, example = self.shapes.names[packing.leaf], self.shapes.example.leaves[packing.leaf]
        count = max(packing.count(self.shapes.shape(packing.leaf, sizes)), 0)
        form = self.shapes.axes.get(packing.axis)
        if form and form.symbol in self.links and self.links[form.symbol].form.offset == 0:
            link = self.links[form.symbol].form
            form = Linear(link.symbol, link.scale * form.scale, form.offset)
        follows = form is not None and form == Linear(form.symbol) and form.symbol not in driven | self.steps.keys()
        total = self.shapes.shape(packing.axis[0], sizes)[packing.axis[1]]
        low, high = total, total
        if follows and form:
            low, high = self.shapes.symbols[form.symbol].low, self.reach(self.shapes.symbols[form.symbol])

        if packing.kind == "grid":
            tensor = draw_grid(choices, name, count, example)
            total = int(tensor.prod(1).sum())
            if not follows:
                tensor = example[torch.arange(count) % len(example)]
                traits |= {Trait.STRAY} if tensor.prod(1).sum() != low else set()
        else:
            longest = max(packing.example_lengths(self.shapes))
            marks = [mark for mark in self.marks() if mark <= high]
            usual = max([2 * longest, *(2 * mark + 1 for mark in marks if mark <= 4 * longest)])
            lengths = fit_total(draw_lengths(choices, name, count, high, usual, marks, traits), low, high, traits)
            total = sum(lengths)
            if lengths and choices.one_in(f"{name} broken", 25):
                lengths[-1] += choices.pick(f"{name} broken by", (-1, 1))
                traits.add(Trait.STRAY)
            tensor = packing.encode(lengths)
        if follows and form:
            sizes[form.symbol] = total
            driven.add(form.symbol)
        return tensor.to(example.dtype)

    def _value_edges(self) -> Iterator[dict[str, int]]:
        """Yield pinned choices that put integers exactly on the largest constants, which are likeliest to be ids."""
        constants = [*sorted(self.constants.ids), *self.thresholds()]
        for values in (each for each in self.values.values() if isinstance(each, Integers) and not each.is_lengths):
            style, name = values.styles.index(values.at_constants), values.name
            fitting = [place for place, number in enumerate(constants) if 2 < number <= values.ceiling]
            for place in sorted(fitting, key=lambda place: -constants[place])[:VALUE_EDGES]:
                yield {f"{name} style": style, f"{name} constant": place, f"{name} exact": 2, f"{name} multiples": 0}

    def edges(self, marks: list[int] | None = None) -> Iterator[dict[str, int]]:
        """Pinned choices that aim at the ends of each range and at each constant, the likeliest to matter first."""
        calm = {f"{values.name} style": 1 for values in self.values.values() if isinstance(values, Floats)}
        calm |= {"equal sizes": 0, "silent": 0} | {f"{name} jitter": 0 for name in self.links}
        symbols = self.free_symbols()
        names = [self.shapes.names[packing.leaf] for packing in self.packings]
        for name in names:
            calm |= {f"{name} broken": 0, f"{name} empty": 0}
        calm |= {f"{b.name} apart from {a.name}": 1 for a, b in itertools.combinations(symbols, 2)}
        smallest = {symbol.name: symbol.low for symbol in symbols}
        small = {symbol.name: min(symbol.example, max(symbol.low, 3)) for symbol in symbols}
        given = {symbol.name: symbol.example for symbol in symbols}

        def all_rows(length: int) -> dict[str, int]:
            return {key: value for name in names for key, value in ((f"{name} cap", length), (f"{name} equal", 5))}

        if marks is None:
            yield calm | smallest | all_rows(1)
            yield calm | {name: size + 1 for name, size in smallest.items()} | all_rows(2)
            for symbol in symbols:
                yield calm | given | {symbol.name: symbol.low}
                yield calm | given | {symbol.name: self.reach(symbol)}
                yield calm | small | {symbol.name: self.reach(symbol)}
            for name in names:
                yield calm | given | {f"{name} empty": 7, f"{name} equal": 0}
                yield calm | smallest | all_rows(2**31)
            yield calm | given | {"silent": 59}
            yield from (calm | sizes | values for values in self._value_edges() for sizes in (smallest, given))
        thresholds = marks or self.constants.sizes()[0]
        for multiple, step in ((1, 0), (1, 1), (1, -1), (2, 0), (2, 1)):
            for size in (multiple * mark + step for mark in thresholds):
                if names:
                    yield calm | smallest | all_rows(size)
                    yield calm | given | {f"{name} cap": size for name in names}
                fitting = [symbol for symbol in symbols if symbol.low <= size <= self.reach(symbol)]
                for symbol in fitting:
                    yield calm | (given if size <= 4 * symbol.example else small) | {symbol.name: size}
                # Tests joined by `and` flip only when the other sizes sit on the constant too.
                on_mark = {symbol.name: size - step for symbol in fitting}
                for symbol in fitting[: len(fitting) if step else 1] if len(fitting) > 1 and multiple == 1 else ():
                    yield calm | given | on_mark | {symbol.name: size}
