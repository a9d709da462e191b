"""Derives, with sympy, the range of each traced size and of the entries of each operator's result."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from sympy import oo

from autofix.padding import trips
from autofix.padding.affine import (
    ONE,
    ZERO,
    Affine,
    Unknown,
    at_most,
    either,
    larger,
    one_of,
    tighter,
    unknown,
)
from autofix.padding.graphs import (
    CannotPad,
    Node,
    expression,
    operator_name,
    shape_of,
)
from autofix.padding.numbers import evaluate
from autofix.torch_private import is_unbacked, named_arguments

_ALONG_AN_AXIS = ("max", "min", "sort", "topk", "cummax", "cummin", "kthvalue", "mode")
_GIVE_INDICES = (*_ALONG_AN_AXIS, "median", "nanmedian", "_unique2", "unique_consecutive")
"""Their later results are indices into their input, or counts of its elements."""


class Ranges:
    def __init__(self) -> None:
        self._symbols: dict[sympy.Symbol, tuple[sympy.Expr, sympy.Expr]] = {}
        self._forms: dict[Node, Affine] = {}
        self._parts: dict[Node, list[Affine]] = {}
        """The forms of the results of a branch or loop."""
        self._numbers: dict[sympy.Symbol, Affine] = {}
        """The form of each number that was read from a tensor."""

    def of(self, size: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        """The least and the most that a traced size can be, over input sizes alone."""
        if not any(map(is_unbacked, size.free_symbols)):
            return size, size
        if size.is_Symbol:
            return self._symbols.get(size, (-oo, oo))
        name, parts = type(size).__name__, [self.of(part) for part in size.args]
        lows, highs = [low for low, _ in parts], [high for _, high in parts]
        if size.is_Add:
            return -oo if -oo in lows else sum(lows), oo if oo in highs else sum(highs)
        if size.is_Mul and size.args[0].is_negative:
            low, high = self.of(-size)
            return -high, -low
        if name in ("Max", "Min"):
            return ZERO if all(at_most(ZERO, low) for low in lows) or (
                name == "Max" and ZERO in lows
            ) else -oo, functools.reduce(larger if name == "Max" else tighter, highs)
        if name in ("Mod", "PythonMod"):
            return ZERO, highs[1] - 1
        if name in ("FloorDiv", "CleanDiv") and size.args[1].is_number:
            return tuple(end if end.is_infinite else type(size)(end, size.args[1]) for end in parts[0])
        if name in ("FloorDiv", "CleanDiv") and at_most(ZERO, lows[0]):  # such as the `-1` of a reshape
            constant = _constant_value(exact) if (exact := self._exactly(size)) is not None else None
            return ZERO, highs[0] if constant is None else constant
        if (size.is_Mul or size.is_Pow) and all(at_most(ZERO, low) for low in lows):
            return size.func(*lows), oo if oo in highs else size.func(*highs)
        return -oo, oo

    def _exactly(self, size: sympy.Expr) -> sympy.Expr | None:
        """Return the size over input sizes, if its numbers only passed through tensors."""
        read = {symbol: self._numbers.get(symbol) for symbol in filter(is_unbacked, size.free_symbols)}
        values = {symbol: form.constant for symbol, form in read.items() if form and not form.terms}
        return size.xreplace(values) if len(values) == len(read) else None

    def most(self, size: sympy.Expr) -> sympy.Expr:
        return self.of(size)[1]

    def _count(self, node: Any) -> sympy.Expr:
        return self.most(sympy.Mul(*shape_of(node)))

    def _form(self, value: Any) -> Affine:
        if isinstance(value, bool | int | float):
            return Affine(sympy.nsimplify(float(value), rational=True)) if abs(value) < 2**62 else unknown()
        if not isinstance(value, torch.fx.Node):
            return unknown()
        size = expression(value)
        if isinstance(size, sympy.Expr):
            return self._number(size)
        return self._forms.get(value) or unknown()

    def _number(self, size: sympy.Expr) -> Affine:
        """Follow sums of numbers back to the tensors that they were read from."""
        (low, high), (factor, rest) = self.of(size), size.as_coeff_Mul()
        if low == high:
            return Affine(low)
        if (exact := self._exactly(size)) is not None:
            return Affine(exact)
        form = self._numbers.get(size)
        if size.is_Add or (size.is_Mul and factor != 1):
            parts = map(self._number, size.args) if size.is_Add else [self._number(rest).times(factor)]
            form = functools.reduce(operator.add, parts)
        if form is None or not (at_most(form.high, high) or at_most(form.high, high + 1)):
            return unknown(low, high)
        return replace(form, least=larger(form.low, low) if at_most(form.low, low) else form.least)

    def _total(self, node: Any) -> sympy.Expr:
        """A bound on the sum of a tensor's elements."""
        form, count = self._form(node), self._count(node)
        least = self.of(sympy.Mul(*shape_of(node)))[0]
        summed = {key: value for key, value in form.terms.items() if value > 0 and key.total is not None}
        rest = Affine(form.constant, {key: value for key, value in form.terms.items() if key not in summed}).high
        if rest == oo or count == oo:
            return oo
        share = rest * (least if rest.is_negative else count) if rest != 0 else ZERO
        return sympy.expand(share + sum(value * key.total for key, value in summed.items()))

    def _operand(self, value: Any, node: Node) -> Affine:
        """Broadcasting repeats elements, so their total no longer holds."""
        form = self._form(value)
        is_broadcast = (
            isinstance(value, torch.fx.Node) and expression(value) is None and shape_of(value) != shape_of(node)
        )
        return either([form]) if is_broadcast and form.terms else form

    def _result(self, node: Node) -> Affine:
        value, name = node.meta.get("val"), operator_name(node)
        if not isinstance(value, torch.Tensor):
            return self._form(node.args[0]) if name in ("max", "min", "sort", "topk", "_unique2") else unknown()
        if node.target is operator.getitem and node.args[0] in self._parts:
            return self._parts[node.args[0]][node.args[1]]
        if node.target is operator.getitem and operator_name(node.args[0]).startswith(("split", "unbind")):
            return either([self._form(node.args[0].args[0])])
        if node.target is operator.getitem and node.args[1] and operator_name(node.args[0]) in _GIVE_INDICES:
            sources = [each for each in node.args[0].all_input_nodes if shape_of(each)][:1]
            dim = _axis_of_indices(node.args[0])
            return unknown(0, self._count(sources[0]) if dim is None else self.most(shape_of(sources[0])[dim]) - 1)
        if value.dtype == torch.bool:
            return unknown(0, 1)
        form = self._arithmetic(name, node) or self._rearranged(name, node) or unknown()
        return unknown() if form.constant.has(sympy.nan) else form

    def _arithmetic(self, name: str, node: Node) -> Affine | None:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and name not in ("_to_copy", "floor_divide"):
            return None
        first, second, third, *_ = (*(self._operand(each, node) for each in node.args), None, None)
        assert first is not None
        if name in ("clone", "_to_copy"):
            is_truncated = node.args[0].meta["val"].is_floating_point() and not node.meta["val"].is_floating_point()
            is_whole = operator_name(node.args[0]) in ("ceil", "floor", "round")
            return first + unknown(-1, 0 if at_most(ZERO, first.low) else 1) if is_truncated and not is_whole else first
        if name in ("ceil", "floor", "round", "neg"):
            slack = {"ceil": unknown(0, 1), "floor": unknown(-1, 0), "round": unknown(-ONE / 2, ONE / 2)}
            return first.times(-ONE) if name == "neg" else first + slack[name]
        if name in ("clamp", "minimum", "maximum"):
            floor, ceiling = (None, second) if name == "minimum" else (second, third)
            low, high, total = first.low, first.high, None
            if floor and floor.low != -oo:
                if at_most(floor.high, first.low):
                    floor = None
                    if not ceiling or ceiling.high == oo:
                        return first
                else:
                    low, high = floor.low, larger(high, floor.high)
            if (
                at_most(ZERO, first.low + 1)
                and (floor is None or floor.number == 0)
                and self._total(node.args[0]) != oo
            ):
                total = self._total(node.args[0]) + (0 if at_most(ZERO, first.low) else self._count(node))
            if ceiling and ceiling.high != oo:
                low, high = -larger(-low, -ceiling.low), tighter(high, ceiling.high)
            return unknown(low, high, total if at_most(ZERO, low) else None)
        if name == "where" and second and third:
            return one_of([second, third])
        return self._binary(name, node, first, second) if second and "alpha" not in node.kwargs else None

    def _binary(self, name: str, node: Node, first: Affine, second: Affine) -> Affine | None:
        if name == "add":
            return first + second
        if name == "sub":
            (a, b), forms = (next(iter(form.terms), None) for form in (first, second)), (first, second)
            if (
                a
                and b
                and a.steps
                and a.steps is b.steps
                and a.shift == b.shift + 1
                and all(list(f.terms.values()) == [1] and f.constant == 0 for f in forms)
            ):
                return Affine(ZERO, {replace(a.steps): ONE})
            return first + second.times(-ONE)
        if name == "mul" and (second.number is not None or first.number is not None):
            return first.times(second.number) if second.number is not None else second.times(first.number)
        if name == "remainder" and at_most(ZERO, second.low):
            return unknown(0, second.high - int(trips.is_whole(node)))
        is_floored = name == "floor_divide" or node.kwargs.get("rounding_mode") == "floor"
        if name in ("div", "floor_divide") and (divisor := second.number) and divisor > 0:
            slack = (1 - divisor) / divisor if divisor.is_integer and not node.meta["val"].is_floating_point() else -1
            rounds = is_floored or node.kwargs.get("rounding_mode")
            quotient = first.times(1 / divisor) + (unknown(slack, 0 if is_floored else -slack) if rounds else Affine())
            return replace(quotient, least=ZERO) if at_most(ZERO, first.low) else quotient
        if not at_most(ZERO, second.low) or oo in (first.high, second.high):
            return None
        if name == "mul" and at_most(ZERO, first.low):
            totals = [
                self._total(each) * other.high
                for each, other in zip(node.args, (second, first))
                if other.high.is_number and isinstance(each, torch.fx.Node) and shape_of(each) == shape_of(node)
            ]
            return unknown(0, first.high * second.high, next(iter(totals), None))
        if (
            is_floored
            and second.low.is_number
            and at_most(ZERO, first.low)
            and not node.meta["val"].is_floating_point()
        ):
            return replace(first.times(1 / sympy.Max(second.low, 1)) + unknown(-first.high, 0), least=ZERO)
        return None

    def _rearranged(self, name: str, node: Node) -> Affine | None:
        first: Any = node.args[0] if node.args else None
        form = self._form(first)
        if name in trips.COPIES and all(size == 1 for size in shape_of(node)) and trips.is_whole(node):
            return form if not any(key.steps for key in form.terms) else either([form])
        if name == "each_row":
            return unknown(0, self._form(first).high - 1)
        if name == "bincount" and trips.is_whole(node):
            return unknown(0, self._count(first), self._count(first))
        if name in ("full", "full_like", "scalar_tensor"):
            return either([self._form(node.args[name != "scalar_tensor"])])
        if name == "arange":
            return either([Affine(), *map(self._form, node.args[:2])])
        if name in ("cat", "constant_pad_nd"):
            parts = first if name == "cat" else [first]
            fill = [] if name == "cat" else [self._form(node.args[2] if len(node.args) > 2 else 0)]
            total = sum(map(self._total, parts)) if all(each.number == 0 for each in fill) else oo
            return either([*map(self._form, parts), *fill], None if total.has(oo) else total)  # type: ignore[union-attr]
        if name in ("index_put", "scatter", "select_scatter", "slice_scatter", "copy") and node.args[3:] != (True,):
            return either([form, self._form(node.args[{"index_put": 2, "scatter": 3}.get(name, 1)])])
        if name in ("sum", "cumsum") and at_most(ZERO, form.low + 1):
            total = self._total(first) + (
                0 if at_most(ZERO, form.low) or name == "sum" and not shape_of(node) else self._count(first)
            )
            steps = (
                Unknown(form.low, form.high, self._total(first) if at_most(ZERO, form.low) else None)
                if name == "cumsum"
                else None
            )
            return unknown(0 if at_most(ZERO, form.low) else -self._count(first), total, steps=steps)
        if name == "sum" and not shape_of(node):
            return unknown(-oo, self._total(first))
        if name in ("nonzero", "repeat_interleave", "argmax", "argmin"):
            return unknown(0, self._count(first))
        if (
            name in ("expand", "index", "index_select", "gather", "max", "min", "amax", "amin", "repeat")
            or node.target is operator.getitem
            and node.args[1] == 0
        ):
            return form if name == "expand" and shape_of(first) == shape_of(node) else either([form])
        if name in ("view", "permute", "unsqueeze", "squeeze", "alias", "slice", "select", "flip"):
            only = next(iter(form.terms), None)
            start = node.args[2] if name == "slice" and len(node.args) > 2 else 0
            if only and only.steps and form == Affine(ZERO, {only: ONE}) and name == "slice" and start in (0, 1, None):
                return Affine(ZERO, {replace(only, shift=only.shift + (start or 0)): ONE})
            total = self._total(first)
            return either([form], None if total.has(oo) else total)
        return None


@functools.lru_cache(maxsize=256)
def _constant_value(size: sympy.Expr) -> sympy.Expr | None:
    """Return the one value that a size has at many input sizes, where sympy cannot cancel it. The program checks it."""
    symbols = sorted(size.free_symbols, key=str)
    points = ({each: 2 + at * (2 * index + 1) % 1009 for index, each in enumerate(symbols)} for at in range(1009))
    try:
        first, *others = {evaluate(size, point) for point in points}
    except (ZeroDivisionError, CannotPad):
        return None
    return None if others else sympy.Integer(first)


def _axis_of_indices(node: Node) -> int | None:
    is_along_one = operator_name(node) in _ALONG_AN_AXIS
    return named_arguments(node.target, node.args, node.kwargs)["dim"] if is_along_one else None
