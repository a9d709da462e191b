"""Evaluates export's size expressions: on traced numbers, on 0-d tensors, and on numpy arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import sympy
import torch

from autofix.padding.graphs import CannotPad

Table = Mapping[str, Callable[..., Any]]


def fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(function, parts)


def safe_divisor(divisor: torch.Tensor) -> torch.Tensor:
    """Padding, and the branch that is not taken, may divide by zero."""
    return torch.where(divisor == 0, torch.ones_like(divisor), divisor)


def floor_divided(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return torch.div(dividend, divisor, rounding_mode="floor")


def _piecewise(*pairs: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return pairs[0][0] if len(pairs) == 1 else torch.where(pairs[0][1], pairs[0][0], _piecewise(*pairs[1:]))


_ON_ANY: dict[str, Callable[..., Any]] = {
    "Add": fold(operator.add), "Mul": fold(operator.mul), "Pow": operator.pow, "PowByNatural": operator.pow,
    "FloatPow": operator.pow, "Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le,
    "GreaterThan": operator.ge, "StrictLessThan": operator.lt, "StrictGreaterThan": operator.gt, "Abs": abs,
    "And": fold(operator.and_), "Or": fold(operator.or_), "FloatTrueDiv": operator.truediv, "Identity": lambda x: x,
}  # fmt: skip
ON_NUMBERS: dict[str, Any] = _ON_ANY | {
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Max": fold(torch.sym_max), "Min": fold(torch.sym_min), "IntTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float, "CeilToInt": math.ceil, "FloorToInt": math.floor, "TruncToInt": math.trunc,
    "RoundToInt": round, "Not": torch.sym_not, "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
}  # fmt: skip
ON_ARRAYS: dict[str, Any] = ON_NUMBERS | {
    "Max": fold(numpy.maximum), "Min": fold(numpy.minimum), "ToFloat": lambda x: x * 1.0, "CeilToInt": numpy.ceil,
    "FloorToInt": numpy.floor, "TruncToInt": numpy.trunc, "RoundToInt": numpy.round, "Not": numpy.logical_not,
    "OpaqueUnaryFn_sqrt": numpy.sqrt,
}  # fmt: skip
ON_TENSORS: dict[str, Any] = _ON_ANY | {
    "Piecewise": _piecewise, "ExprCondPair": lambda value, condition: (value, condition),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divided),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - b * floor_divided(a, b)),
    "Max": fold(torch.maximum), "Min": fold(torch.minimum), "IntTrueDiv": lambda a, b: a.double() / b,
    "ToFloat": torch.Tensor.double, "CeilToInt": lambda x: x.ceil().long(), "FloorToInt": lambda x: x.floor().long(),
    "TruncToInt": torch.Tensor.long, "RoundToInt": lambda x: x.round().long(), "Not": torch.logical_not,
    **{f"OpaqueUnaryFn_{name}": getattr(torch, name) for name in ("sqrt", "log", "log2", "exp", "sin", "cos")},
}  # fmt: skip
DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def function_of(size: sympy.Basic, table: Table) -> Callable[..., Any]:
    if type(size).__name__ not in table:
        raise CannotPad(None, f"the size `{size}` cannot be computed from the inputs")
    return table[type(size).__name__]


def evaluate(size: sympy.Basic, values: Mapping[Any, Any], table: Table = ON_NUMBERS) -> Any:
    if size in values:
        return values[size]
    if isinstance(size, sympy.logic.boolalg.BooleanAtom) or size.is_number:
        return int(size) if size.is_Integer else float(size) if size.is_number else bool(size)
    return function_of(size, table)(*(evaluate(part, values, table) for part in size.args))
