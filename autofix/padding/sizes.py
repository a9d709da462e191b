"""Each data-dependent size as two things: a padded size that follows the inputs, and its true value in a tensor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from autofix.padding.bounds import Bounds
from autofix.padding.graphs import CannotPad, is_dynamic
from autofix.torch_private import is_unbacked, surely_equal


@dataclass(frozen=True)
class Padded:
    """The leading block of `data`, of the true `shape`, is the value. The rest may hold anything, NaN included."""

    data: torch.Tensor
    shape: Sequence[sympy.Expr]

    def dynamic_axes(self, among: Iterable[int] | None = None) -> list[int]:
        axes = range(len(self.shape)) if among is None else [axis % len(self.shape) for axis in among if self.shape]
        return [axis for axis in axes if is_dynamic(self.shape[axis])]


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(function, parts)


_ON_ANY: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add), "Mul": _fold(operator.mul), "Pow": operator.pow, "PowByNatural": operator.pow,
    "FloatPow": operator.pow, "Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le,
    "GreaterThan": operator.ge, "StrictLessThan": operator.lt, "StrictGreaterThan": operator.gt,
    "And": _fold(operator.and_), "Or": _fold(operator.or_), "FloatTrueDiv": operator.truediv, "Identity": lambda x: x,
}  # fmt: skip
_ON_NUMBERS: dict[str, Any] = _ON_ANY | {
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Max": _fold(torch.sym_max), "Min": _fold(torch.sym_min), "IntTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float, "CeilToInt": math.ceil, "FloorToInt": math.floor, "TruncToInt": math.trunc,
    "RoundToInt": round, "Not": torch.sym_not,
}  # fmt: skip


def safe_divisor(divisor: torch.Tensor) -> torch.Tensor:
    """Padding, and the side of a branch that is not taken, may divide by zero."""
    return torch.where(divisor == 0, torch.ones_like(divisor), divisor)


def _piecewise(*pairs: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return pairs[0][0] if len(pairs) == 1 else torch.where(pairs[0][1], pairs[0][0], _piecewise(*pairs[1:]))


_ON_TENSORS: dict[str, Any] = _ON_ANY | {
    "Piecewise": _piecewise, "ExprCondPair": lambda value, condition: (value, condition),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: torch.div(a, safe_divisor(b), rounding_mode="floor")),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - b * torch.div(a, safe_divisor(b), rounding_mode="floor")),
    "Max": _fold(torch.maximum), "Min": _fold(torch.minimum), "IntTrueDiv": lambda a, b: a.double() / b,
    "ToFloat": torch.Tensor.double, "CeilToInt": lambda x: x.ceil().long(), "FloorToInt": lambda x: x.floor().long(),
    "TruncToInt": torch.Tensor.long, "RoundToInt": lambda x: x.round().long(), "Not": torch.logical_not,
}  # fmt: skip


class Sizes:
    def __init__(
        self, bounds: Bounds, inputs: dict[sympy.Basic, Any], device: torch.device, maxima: dict[Any, Any]
    ) -> None:
        """`maxima` replaces input sizes inside bounds, for where export cannot reason about the tighter ones."""
        self.bounds, self._inputs, self.device, self._maxima = bounds, inputs, device, maxima
        self._values: dict[sympy.Basic, torch.Tensor] = {}
        self.holds: list[torch.Tensor] = []
        """Conditions of which each must be true for the result to be right."""

    def number(self, size: sympy.Basic) -> Any:
        """An expression over input sizes, as a traced number."""
        if size in self._inputs:
            return self._inputs[size]
        if isinstance(size, sympy.logic.boolalg.BooleanAtom) or size.is_number:
            return int(size) if size.is_Integer else float(size) if size.is_number else bool(size)
        return self._apply(_ON_NUMBERS, size, self.number)

    def true(self, size: sympy.Basic) -> torch.Tensor:
        """Any traced number, as a 0-d tensor."""
        if size not in self._values:
            if is_dynamic(size) or type(size).__name__ == "ExprCondPair":
                self._values[size] = self._apply(_ON_TENSORS, size, self.true)
            else:
                dtype = torch.long if size.is_integer else torch.float64 if isinstance(size, sympy.Expr) else torch.bool
                self._values[size] = torch.full((), self.number(size), dtype=dtype, device=self.device)
        return self._values[size]

    def _apply(self, table: dict[str, Callable[..., Any]], size: sympy.Basic, part: Callable[[Any], Any]) -> Any:
        if type(size).__name__ not in table:
            raise CannotPad(None, f"the size `{size}` cannot be computed from the inputs")
        return table[type(size).__name__](*map(part, size.args))

    def knows(self, size: sympy.Basic) -> bool:
        return all(symbol in self._values or symbol in self._inputs for symbol in size.free_symbols)

    def bind(self, symbol: sympy.Basic, value: torch.Tensor) -> None:
        if symbol.is_Symbol and is_unbacked(symbol) and symbol not in self._values:
            self._values[symbol] = value.reshape(()).to(self.device, torch.long if symbol.is_integer else torch.float64)

    def padded(self, size: sympy.Expr) -> Any:
        if not is_dynamic(size):
            return self.number(size)
        bound = self.bounds.most(size)
        if bound.has(sympy.oo):
            unbounded = [s for s in size.free_symbols if s in self.bounds.origins and self.bounds.most(s).has(sympy.oo)]
            raise CannotPad(self.bounds.origins[unbounded[0]] if unbounded else None, UNBOUNDED)
        bound = bound.xreplace(self._maxima)
        return max(int(bound), 1) if bound.is_number else self.number(bound)

    def places(self, size: sympy.Expr, axis: int = 0, rank: int = 1) -> torch.Tensor:
        """The positions along a padded axis, laid out to broadcast."""
        count = self.padded(size)
        return torch.arange(count, device=self.device).reshape([count if at == axis else 1 for at in range(rank)])

    def is_valid(self, shape: Sequence[sympy.Expr], axes: Iterable[int]) -> torch.Tensor:
        return _fold(operator.and_)(
            *(self.places(shape[axis], axis, len(shape)) < self.true(shape[axis]) for axis in axes)
        )

    def filled(self, value: Padded, fill: Any, among: Iterable[int] | None = None) -> torch.Tensor:
        """The data with `fill` in the padding of these axes. No mask is made where they have none."""
        axes = value.dynamic_axes(among)
        return (
            torch.where(self.is_valid(value.shape, axes), value.data, value.data.new_full((), fill))
            if axes
            else value.data
        )

    def take(self, data: torch.Tensor, axis: int, places: torch.Tensor) -> torch.Tensor:
        return data.index_select(axis, self.inside(places, data.shape[axis]))

    def inside(self, places: torch.Tensor, count: Any) -> torch.Tensor:
        last = torch.full((), count - 1, dtype=places.dtype, device=places.device)
        return torch.minimum(places.clamp(min=0), last)

    def fit(self, data: torch.Tensor, shape: Sequence[sympy.Expr | None]) -> torch.Tensor:
        """Cut or extend the padding, so that equal sizes are padded equally. None leaves an axis alone."""
        for axis, size in enumerate(shape):
            if size is not None and not surely_equal(data.shape[axis], self.padded(size)):
                data = self.take(data, axis, self.places(size))
        return data


UNBOUNDED = "no maximum for this size follows from the input shapes"
