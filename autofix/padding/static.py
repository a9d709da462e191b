"""The maxima of the input sizes, for a program in which every shape is a constant."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import sympy
from torch.export import ExportedProgram

from autofix import torch_private
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import Shapes
from autofix.padding.graphs import CannotPad, Node, shape_of, user_inputs
from autofix.padding.numbers import ON_ARRAYS, evaluate

LARGEST_GRID = 2_000_000
"""Up to this many combinations of sizes, an expression is evaluated on every one."""


def solved(size: sympy.Expr, actual: Any) -> dict[sympy.Symbol, Any]:
    """Return the value of the symbol in a size of the form `scale * symbol + offset`; nothing for other sizes."""
    if len(size.free_symbols) != 1:
        return {}
    (symbol,) = size.free_symbols
    scale, offset = size.coeff(symbol), size.subs(symbol, 0)
    if size != scale * symbol + offset:
        return {}
    return {symbol: actual if size == symbol else (actual - int(offset)) // int(scale)}


class InputRanges:
    """The least and the most of each size symbol of a program's inputs."""

    def __init__(self, program: ExportedProgram, shapes: Shapes, given: Mapping[str, int]) -> None:
        """`given` holds maxima by the name of a `Dim`, or by a name such as `x.shape[1]`. Others are passed over."""
        self._inputs: list[Node] = user_inputs(program)
        self._shapes = shapes
        self.axes = {
            (leaf, axis): size
            for leaf, node in enumerate(self._inputs)
            for axis, size in enumerate(shape_of(node))
            if size.free_symbols
        }
        self.ranges: dict[sympy.Symbol, tuple[int, float]] = {}
        self.names: dict[str, str] = {}
        """The name of the dimension, for each name that a maximum can be given by."""
        self._dimensions: dict[sympy.Symbol, str] = {}
        for at, size in self.axes.items():
            form = shapes.axes[at]
            dim = shapes.symbols[form.symbol]
            for symbol, least in solved(size, form.at({dim.name: dim.least})).items():
                declared = program.range_constraints.get(symbol)
                most = int(declared.upper) if declared is not None and declared.upper < 2**40 else math.inf
                if declared is not None and declared.lower > 2:  # export itself starts every range at 2
                    least = max(least, int(declared.lower))
                self._narrow(symbol, least, most)
                shown = self._dimensions.setdefault(symbol, dim.name)
                self.names |= dict.fromkeys((dim.name, shapes.axis_name(*at)), shown)
        declared_ranges = dict(self.ranges)
        for at, size in self.axes.items():
            form = shapes.axes[at]
            limits = {shapes.axis_name(*at): given.get(shapes.axis_name(*at))}
            limits[form.symbol] = form.at(given) if form.symbol in given else None
            for name, limit in limits.items():
                for symbol, most in solved(size, limit).items() if limit is not None else ():
                    if not declared_ranges[symbol][0] <= most <= declared_ranges[symbol][1]:
                        raise InputError(f"the maximum {given[name]} lies outside the range that `{name}` may have")
                    self._narrow(symbol, 0, most)

    def _narrow(self, symbol: sympy.Symbol, least: int, most: float) -> None:
        known = self.ranges.get(symbol, (least, most))
        self.ranges[symbol] = max(least, known[0]), min(most, known[1])

    @property
    def dimensions(self) -> dict[str, float]:
        """The maximum of each dimension. Export may give one dimension several symbols."""
        return {name: self.ranges[symbol][1] for symbol, name in self._dimensions.items()}

    def longest(self) -> str:
        """Return the name of the dimension that has the largest maximum, or none."""
        names = [name for name, most in self.dimensions.items() if most == max(self.dimensions.values())]
        if len(names) != 1:
            choice = f"name one, as in --buckets {names[0]}=64,256" if names else "the model has none"
            raise InputError(f"buckets are for one dynamic dimension; {choice}")
        return names[0]

    def require_maxima(self) -> None:
        for name in (self._dimensions[symbol] for symbol, (_, most) in self.ranges.items() if most == math.inf):
            advice = f"give its Dim a max, or bound it with max_sizes={{{name!r}: N}} or --max-size {name}=N"
            raise CannotPad(None, f"the input size `{name}` has no maximum; {advice}")

    @functools.cached_property
    def maxima(self) -> dict[str, list[int]]:
        """The padded shape of each input that has a dynamic axis."""
        leaves = sorted({leaf for leaf, _ in self.axes})
        return {self._shapes.names[leaf]: list(map(self.most, shape_of(self._inputs[leaf]))) for leaf in leaves}

    def fits(self, sample: Sample) -> bool:
        return all(sample.size(*at) <= self.maxima[self._shapes.names[at[0]]][at[1]] for at in self.axes)

    def corners(self, shapes: Shapes) -> Iterator[dict[str, int]]:
        """Yield sizes to try, by the dimensions of `shapes`: each at its maximum, one under, and at half of it."""
        top = {
            form.symbol: (self.most(self.axes[at]) - form.offset) // form.scale
            for at, form in shapes.axes.items()
            if at in self.axes
        }
        usual = {name: min(symbol.example, top.get(name, symbol.example)) for name, symbol in shapes.symbols.items()}
        yield usual | top
        for name, most in top.items():
            yield from (
                usual | {name: size} for size in (most, most - 1, most // 2) if size >= shapes.symbols[name].low
            )

    def _on_grid(self, size: sympy.Basic) -> Any:
        """Return the expression at every combination of its sizes, or None if there are too many."""
        ranges = {symbol: self.ranges[symbol] for symbol in size.free_symbols}
        if math.prod(most - least + 1 for least, most in ranges.values()) > LARGEST_GRID:
            return None
        grid = numpy.ix_(*(numpy.arange(least, int(most) + 1) for least, most in ranges.values()))
        with numpy.errstate(all="ignore"):
            return numpy.asarray(evaluate(size, dict(zip(ranges, grid)), ON_ARRAYS))

    def most(self, size: sympy.Expr) -> int:
        """Return the largest value of an expression over input sizes."""
        if size.is_number:
            return int(size)
        values = self._on_grid(size)
        return int(torch_private.upper_end(size, self.ranges) if values is None else values.max())

    def conditions(self, valid: Sequence[Sample]) -> list[sympy.Basic]:
        """Return the guards of the program that some size in range breaks, but none of the `valid` inputs."""
        guards = torch_private.guards_of([node.meta["val"] for node in self._inputs])
        kept = []
        for guard in dict.fromkeys(each for each in guards if each.free_symbols <= self.ranges.keys()):
            try:
                is_always_true = (values := self._on_grid(guard)) is not None and values.all()
                if not is_always_true and all(evaluate(guard, self._sizes_of(each), ON_ARRAYS) for each in valid):
                    kept.append(guard)
            except CannotPad:
                continue  # it asks about strides
        return kept

    def _sizes_of(self, sample: Sample) -> dict[sympy.Symbol, Any]:
        return {key: value for at, size in self.axes.items() for key, value in solved(size, sample.size(*at)).items()}
