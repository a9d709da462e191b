"""Each data-dependent size as two things: a padded size that follows the inputs, and its true value in a tensor."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from autofix.padding.bounds import Bounds
from autofix.padding.graphs import CannotPad, InputSize, is_dynamic, shape_of
from autofix.padding.numbers import DIVISIONS, ON_TENSORS, evaluate, fold, function_of, safe_divisor
from autofix.padding.static import InputRanges
from autofix.torch_private import surely_equal

UNBOUNDED = "no maximum for this size follows from the input shapes"


@dataclass(frozen=True)
class Padded:
    """The leading block of `data`, of the true `shape`, is the value. The rest may hold anything, NaN included."""

    data: torch.Tensor
    shape: Sequence[sympy.Expr]

    def dynamic_axes(self, among: Iterable[int] | None = None) -> list[int]:
        axes = range(len(self.shape)) if among is None else [axis % len(self.shape) for axis in among if self.shape]
        return [axis for axis in axes if is_dynamic(self.shape[axis])]


class Sizes:
    def __init__(
        self,
        bounds: Bounds,
        inputs: dict[sympy.Basic, Any],
        device: torch.device,
        maxima: Collection[sympy.Symbol],
        static: InputRanges | None = None,
    ) -> None:
        """In bounds, the input sizes in `maxima` give way to their declared maxima.

        With `static` the inputs are padded too, and their sizes are to be bound like any other.
        """
        self.bounds, self._inputs, self.device, self._maxima, self._static = bounds, inputs, device, maxima, static
        self._renamed = {each: InputSize(each.name, **each.assumptions0) for each in (static.ranges if static else ())}
        self._values: dict[sympy.Basic, torch.Tensor] = {}
        self._made: dict[Any, Any] = {}
        """Padded sizes, positions and masks, each of which many operations share."""
        self.holds: list[torch.Tensor] = []
        """Conditions of which each must be true for the result to be right."""

    def read(self, size: Any) -> Any:
        """Return one of export's expressions with the sizes of padded inputs marked as dynamic."""
        if self._renamed and size is not None and size.free_symbols:
            return self._once(("read", size), lambda: size.xreplace(self._renamed))
        return size

    def shape_of(self, traced: Any) -> list[Any]:
        return [self.read(size) for size in shape_of(traced)]

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def number(self, size: sympy.Basic) -> Any:
        """Return an expression over input sizes as a traced number."""
        return evaluate(size, self._inputs)

    def true(self, size: sympy.Basic) -> torch.Tensor:
        """Return any traced number as a 0-d tensor."""
        if size not in self._values:
            if is_dynamic(size) or type(size).__name__ == "ExprCondPair":
                function, parts = function_of(size, ON_TENSORS), list(map(self.true, size.args))
                if type(size).__name__ in DIVISIONS and not size.args[1].is_number:
                    parts[1] = safe_divisor(parts[1])
                self._values[size] = function(*parts)
            else:
                dtype = torch.long if size.is_integer else torch.float64 if isinstance(size, sympy.Expr) else torch.bool
                self._values[size] = torch.full((), self.number(size), dtype=dtype, device=self.device)
        return self._values[size]

    def knows(self, size: sympy.Basic) -> bool:
        return all(symbol in self._values or symbol in self._inputs for symbol in size.free_symbols)

    def bind(self, symbol: sympy.Basic, value: torch.Tensor) -> None:
        if symbol.is_Symbol and is_dynamic(symbol) and symbol not in self._values:
            self._values[symbol] = value.reshape(()).to(torch.long if symbol.is_integer else torch.float64)

    def known(self) -> dict[sympy.Basic, Any]:
        """Return the value of each symbol so far."""
        return self._inputs | {
            size: value for size, value in self._values.items() if size.is_Symbol and is_dynamic(size)
        }

    def inside_loop(self, known: dict[sympy.Basic, Any]) -> Sizes:
        """Return sizes that start from these values and share no tensor with this one's."""
        inner = copy.copy(self)
        inner._inputs = {size: value for size, value in known.items() if not is_dynamic(size)}
        inner._values = {size: value for size, value in known.items() if is_dynamic(size)}
        inner._made, inner.holds = {}, []
        return inner

    def all_hold(self) -> torch.Tensor:
        return fold(operator.and_)(*self.holds) if self.holds else self.true(sympy.true)

    def loosened(self, bound: sympy.Expr) -> sympy.Expr:
        """Return a bound that export can take for at least 2, as it cannot `n - 1`."""
        constant, rest = self.bounds.at_maxima(bound, self._maxima).as_coeff_Add()
        return rest if rest != 0 and constant < 0 and not self._static else constant + rest

    def declared_most(self, size: sympy.Expr) -> int | None:
        return self.bounds.declared_most(self.bounds.most(size))

    def padded(self, size: sympy.Expr) -> Any:
        return self._once(("padded", size), lambda: self._bound(size)) if is_dynamic(size) else self.number(size)

    def _bound(self, size: sympy.Expr) -> Any:
        bound = self.bounds.most(size.xreplace({new: old for old, new in self._renamed.items()}))
        if bound.has(sympy.oo):
            unbounded = [s for s in size.free_symbols if s in self.bounds.origins and self.bounds.most(s).has(sympy.oo)]
            raise CannotPad(self.bounds.origins[min(unbounded, key=str)] if unbounded else None, UNBOUNDED)
        bound = sympy.Integer(self._static.most(bound)) if self._static else self.bounds.at_maxima(bound, self._maxima)
        return max(int(bound), 1) if bound.is_number else self.number(bound)

    def places(self, size: sympy.Expr, axis: int = 0, rank: int = 1) -> torch.Tensor:
        """Return the positions along a padded axis, laid out to broadcast."""
        count = self.padded(size)
        places = self._once(("places", size), lambda: torch.arange(count, device=self.device))
        return places.reshape([count if at == axis else 1 for at in range(rank)]) if rank > 1 else places

    def is_valid(self, shape: Sequence[sympy.Expr], axes: Iterable[int]) -> torch.Tensor:
        def along(axis: int) -> torch.Tensor:
            size, rank = shape[axis], len(shape)
            return self._once(("valid", size, axis, rank), lambda: self.places(size, axis, rank) < self.true(size))

        return fold(operator.and_)(*map(along, axes))

    def filled(self, value: Padded, fill: Any, among: Iterable[int] | None = None) -> torch.Tensor:
        """The data with `fill` in the padding of these axes. No mask is made where they have none."""
        axes = value.dynamic_axes(among)
        if not axes:
            return value.data
        is_valid = self.is_valid(value.shape, axes)
        if value.data.dtype == torch.bool:  # ONNX Runtime has no `where` for flags
            return value.data | ~is_valid if fill else value.data & is_valid
        return torch.where(is_valid, value.data, value.data.new_full((), fill))

    def take(self, data: torch.Tensor, axis: int, places: torch.Tensor) -> torch.Tensor:
        if surely_equal(data.shape[axis], 0):
            return data.new_zeros(
                [places.shape[0] if at == axis % data.dim() else size for at, size in enumerate(data.shape)]
            )
        return data.index_select(axis, self.inside(places, data.shape[axis]))

    def inside(self, places: torch.Tensor, count: Any) -> torch.Tensor:
        if isinstance(count, int):
            return places.clamp(0, max(count - 1, 0))
        return torch.minimum(places.clamp(min=0), torch.full((), count - 1, dtype=places.dtype, device=self.device))

    def fit(self, data: torch.Tensor, shape: Sequence[sympy.Expr | None]) -> torch.Tensor:
        """Cut or extend the padding, so that equal sizes are padded equally. None leaves an axis alone."""
        for axis, size in enumerate(shape):
            if size is None or surely_equal(data.shape[axis], count := self.padded(size)):
                continue
            if isinstance(count, int) and isinstance(data.shape[axis], int) and count < data.shape[axis]:
                data = data.narrow(axis, 0, count)
            else:
                data = self.take(data, axis, self.places(size))
        return data
