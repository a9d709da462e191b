"""Derives, with sympy, an upper bound for each data-dependent size from the input shapes.

Each tensor's elements are an affine form over unknowns with a range and a known total. Affine forms keep the link
between `n` and `n // 32`, which plain intervals lose, and totals give `frames // window + clips`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from sympy import oo
from torch.fx import GraphModule

from autofix.padding.graphs import Node, expression, new_symbols, operator_name, shape_of
from autofix.torch_private import FloorDiv, is_unbacked

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


@dataclass(frozen=True, eq=False)
class Unknown:
    low: sympy.Expr = -oo
    high: sympy.Expr = oo
    total: sympy.Expr | None = None
    """A bound on the sum of all elements, which are then not negative."""
    steps: Unknown | None = None
    """For a running sum: what it adds at each element."""
    shift: int = 0
    """For a slice of a running sum: where it starts."""


@dataclass(frozen=True)
class Affine:
    constant: sympy.Expr = ZERO
    terms: Mapping[Unknown, sympy.Expr] = field(default_factory=dict)
    least: sympy.Expr = field(default=-oo, compare=False)
    """A lower bound that the terms alone do not show: `n // 8` is never negative, though `n / 8 - 1` can be."""

    def __add__(self, other: Affine) -> Affine:
        terms = {key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in (*self.terms, *other.terms)}
        kept = {key: value for key, value in terms.items() if value != 0}
        return Affine(self.constant + other.constant, kept, self.low + other.low)

    def times(self, factor: sympy.Expr) -> Affine:
        terms = {key: value * factor for key, value in self.terms.items() if factor != 0}
        return Affine(self.constant * factor, terms, self.least * factor if factor > 0 else -oo)

    @property
    def low(self) -> sympy.Expr:
        return -tighter(self.times(-ONE).high, -self.least)

    @property
    def high(self) -> sympy.Expr:
        parts = [value * (key.high if value > 0 else key.low) for key, value in self.terms.items()]
        return oo if any(part.has(oo, -oo) for part in parts) else sympy.expand(self.constant + sum(parts))

    @property
    def number(self) -> sympy.Expr | None:
        return self.constant if not self.terms and self.constant.is_number and self.constant.is_finite else None


def unknown(low: Any = -oo, high: Any = oo, total: Any = None, **running: Any) -> Affine:
    return Affine(ZERO, {Unknown(sympy.sympify(low), sympy.sympify(high), total, **running): ONE})


def _at_most(first: sympy.Expr, second: sympy.Expr) -> bool:
    return second == oo or first == -oo or (not (first - second).has(oo, -oo) and bool((second - first).is_nonnegative))


def _larger(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
    """At least both. A sum stands in for `Max`, which export could not reason about."""
    if _at_most(first, second) or _at_most(second, first):
        return second if _at_most(first, second) else first
    return sum(term for each in (first, second) for term in sympy.Add.make_args(each) if not term.is_negative)


def tighter(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
    """One of two upper bounds: the smaller, or else the constant."""
    if _at_most(first, second) or _at_most(second, first):
        return first if _at_most(first, second) else second
    return second if second.is_number else first


def _either(forms: Iterable[Affine], total: Any = None) -> Affine:
    forms = list(forms)
    low = -functools.reduce(_larger, [-form.low for form in forms])
    return unknown(
        low, functools.reduce(_larger, [form.high for form in forms]), total if _at_most(ZERO, low) else None
    )


class Bounds:
    def __init__(self, ranges: Mapping[sympy.Symbol, Any], given: Callable[[Node], int | None]) -> None:
        self._declared, self._given = ranges, given
        self._symbols: dict[sympy.Symbol, tuple[sympy.Expr, sympy.Expr]] = {}
        self._forms: dict[Node, Affine] = {}
        self.origins: dict[sympy.Symbol, Node] = {}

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
            return ZERO if all(_at_most(ZERO, low) for low in lows) or (
                name == "Max" and ZERO in lows
            ) else -oo, functools.reduce(_larger if name == "Max" else tighter, highs)
        if name in ("Mod", "PythonMod"):
            return ZERO, highs[1] - 1
        if name in ("FloorDiv", "CleanDiv") and size.args[1].is_number:
            return tuple(end if end.is_infinite else type(size)(end, size.args[1]) for end in parts[0])
        if (size.is_Mul or size.is_Pow) and all(_at_most(ZERO, low) for low in lows):
            return size.func(*lows), oo if oo in highs else size.func(*highs)
        return -oo, oo

    def most(self, size: sympy.Expr) -> sympy.Expr:
        return self.of(size)[1]

    def analyse(self, graph: GraphModule, inputs: Iterable[Affine]) -> list[Affine]:
        self._forms |= zip(graph.graph.find_nodes(op="placeholder"), inputs)
        for node in graph.graph.nodes:
            if node.op == "output":
                return [self._form(each) for each in node.args[0]]
            if node.op == "call_function":
                self._size_results(graph, node)
                self._forms[node] = self._result(node)
        return []

    def _size_results(self, graph: GraphModule, node: Node) -> None:
        name, ranges = operator_name(node), {}
        if name == "cond":
            branches: list[Any] = [getattr(graph, each.target) for each in node.args[1:3]]
            for branch in branches:
                self.analyse(branch, map(self._form, node.args[3]))
            outputs = [branch.graph.output_node().args[0] for branch in branches]
            for value, *sides in zip(node.meta["val"], *outputs):
                for size, *sizes in zip(shape_of(value), *map(shape_of, sides)):
                    ranges[size] = ZERO, _larger(*map(self.most, sizes))
        elif name == "_local_scalar_dense":
            ranges = dict.fromkeys(new_symbols(node), (self._form(node.args[0]).low, self._form(node.args[0]).high))
        elif new_symbols(node) - self._symbols.keys():
            ranges = dict.fromkeys(new_symbols(node), (ZERO, self._largest_result(node)))
        for symbol, (low, high) in ranges.items():
            if symbol.is_Symbol and is_unbacked(symbol) and symbol not in self._symbols:
                declared = self._declared.get(symbol)
                if declared is not None and symbol.is_integer:
                    low = sympy.Integer(declared.lower) if declared.lower >= 0 else low
                    high = (
                        tighter(high, sympy.Integer(declared.upper))
                        if declared.upper < 2**40 and not high.is_finite
                        else high
                    )
                given = self._given(node)
                high = sympy.Integer(given) if given is not None and not (high.is_number and high <= given) else high
                self._symbols[symbol], self.origins[symbol] = (low, _whole(high) if symbol.is_integer else high), node

    def _largest_result(self, node: Node) -> sympy.Expr:
        name, arguments = operator_name(node), node.args
        if name == "repeat_interleave":
            return self._total(arguments[0])
        if name == "slice":
            _, dim, _, stop, *_ = (*arguments, None, None, None)  # type: ignore[misc]
            whole, limit = self.most(shape_of(arguments[0])[dim or 0]), self._form(stop)  # type: ignore[has-type]
            return (
                tighter(limit.high, whole)
                if stop is not None and _at_most(ZERO, limit.low) and limit.high.free_symbols  # type: ignore[has-type]
                else tighter(whole, limit.high)
                if stop is not None and _at_most(ZERO, limit.low)  # type: ignore[has-type]
                else whole
            )
        masks = [each for each in arguments[1] if each is not None] if name == "index" else arguments[:1]
        return self._count(masks[0]) if name in ("nonzero", "index", "masked_select") else oo

    def _count(self, node: Any) -> sympy.Expr:
        return self.most(sympy.Mul(*shape_of(node)))

    def _form(self, value: Any) -> Affine:
        if isinstance(value, bool | int | float):
            return Affine(sympy.nsimplify(float(value), rational=True)) if abs(value) < 2**62 else unknown()
        if not isinstance(value, torch.fx.Node):
            return unknown()
        size = expression(value)
        if isinstance(size, sympy.Expr):
            low, high = self.of(size)
            return Affine(low) if low == high else unknown(low, high)
        return self._forms.get(value) or unknown()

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
        return _either([form]) if is_broadcast and form.terms else form

    def _result(self, node: Node) -> Affine:
        value, name = node.meta.get("val"), operator_name(node)
        if not isinstance(value, torch.Tensor):
            return self._form(node.args[0]) if name in ("max", "min") else unknown()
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
            return (
                first + unknown(-1, 0 if _at_most(ZERO, first.low) else 1) if is_truncated and not is_whole else first
            )
        if name in ("ceil", "floor", "round", "neg"):
            slack = {"ceil": unknown(0, 1), "floor": unknown(-1, 0), "round": unknown(-ONE / 2, ONE / 2)}
            return first.times(-ONE) if name == "neg" else first + slack[name]
        if name in ("clamp", "minimum", "maximum"):
            floor, ceiling = (None, second) if name == "minimum" else (second, third)
            low, high, total = first.low, first.high, None
            if floor and floor.low != -oo:
                if _at_most(floor.high, first.low):
                    floor = None
                    if not ceiling or ceiling.high == oo:
                        return first
                else:
                    low, high = floor.low, _larger(high, floor.high)
            if (
                _at_most(ZERO, first.low + 1)
                and (floor is None or floor.number == 0)
                and self._total(node.args[0]) != oo
            ):
                total = self._total(node.args[0]) + (0 if _at_most(ZERO, first.low) else self._count(node))
            if ceiling and ceiling.high != oo:
                low, high = -_larger(-low, -ceiling.low), tighter(high, ceiling.high)
            return unknown(low, high, total if _at_most(ZERO, low) else None)
        if name == "where" and second and third:
            return _either([second, third])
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
        if name == "remainder" and _at_most(ZERO, second.low):
            return unknown(0, second.high - (not node.meta["val"].is_floating_point()))
        is_floored = name == "floor_divide" or node.kwargs.get("rounding_mode") == "floor"
        if name in ("div", "floor_divide") and (divisor := second.number) and divisor > 0:
            slack = (1 - divisor) / divisor if divisor.is_integer and not node.meta["val"].is_floating_point() else -1
            rounds = is_floored or node.kwargs.get("rounding_mode")
            quotient = first.times(1 / divisor) + (unknown(slack, 0 if is_floored else -slack) if rounds else Affine())
            return replace(quotient, least=ZERO) if _at_most(ZERO, first.low) else quotient
        if not _at_most(ZERO, second.low) or oo in (first.high, second.high):
            return None
        if name == "mul" and _at_most(ZERO, first.low):
            totals = [
                self._total(each) * other.high
                for each, other in zip(node.args, (second, first))
                if other.high.is_number and isinstance(each, torch.fx.Node) and shape_of(each) == shape_of(node)
            ]
            return unknown(0, first.high * second.high, next(iter(totals), None))
        if (
            is_floored
            and second.low.is_number
            and _at_most(ZERO, first.low)
            and not node.meta["val"].is_floating_point()
        ):
            return replace(first.times(1 / sympy.Max(second.low, 1)) + unknown(-first.high, 0), least=ZERO)
        return None

    def _rearranged(self, name: str, node: Node) -> Affine | None:
        first: Any = node.args[0] if node.args else None
        form = self._form(first)
        if name in ("full", "full_like", "scalar_tensor"):
            return _either([self._form(node.args[name != "scalar_tensor"])])
        if name == "arange":
            return _either([Affine(), *map(self._form, node.args[:2])])
        if name in ("cat", "constant_pad_nd"):
            parts = first if name == "cat" else [first]
            fill = [] if name == "cat" else [self._form(node.args[2] if len(node.args) > 2 else 0)]
            total = sum(map(self._total, parts)) if all(each.number == 0 for each in fill) else oo
            return _either([*map(self._form, parts), *fill], None if total.has(oo) else total)  # type: ignore[union-attr]
        if name in ("index_put", "scatter", "select_scatter", "slice_scatter", "copy") and node.args[3:] != (True,):
            return _either([form, self._form(node.args[{"index_put": 2, "scatter": 3}.get(name, 1)])])
        if name in ("sum", "cumsum") and _at_most(ZERO, form.low + 1):
            total = self._total(first) + (
                0 if _at_most(ZERO, form.low) or name == "sum" and not shape_of(node) else self._count(first)
            )
            steps = (
                Unknown(form.low, form.high, self._total(first) if _at_most(ZERO, form.low) else None)
                if name == "cumsum"
                else None
            )
            return unknown(0 if _at_most(ZERO, form.low) else -self._count(first), total, steps=steps)
        if name == "sum" and not shape_of(node):
            return unknown(-oo, self._total(first))
        if name in ("nonzero", "repeat_interleave", "argmax", "argmin"):
            return unknown(0, self._count(first))
        if (
            name in ("expand", "index", "index_select", "gather", "max", "min", "amax", "amin", "repeat")
            or node.target is operator.getitem
            and node.args[1] == 0
        ):
            return form if name == "expand" and shape_of(first) == shape_of(node) else _either([form])
        if name in ("view", "permute", "unsqueeze", "squeeze", "alias", "slice", "select", "flip"):
            only = next(iter(form.terms), None)
            start = node.args[2] if name == "slice" and len(node.args) > 2 else 0
            if only and only.steps and form == Affine(ZERO, {only: ONE}) and name == "slice" and start in (0, 1, None):
                return Affine(ZERO, {replace(only, shift=only.shift + (start or 0)): ONE})
            total = self._total(first)
            return _either([form], None if total.has(oo) else total)
        return None


def _whole(bound: sympy.Expr) -> sympy.Expr:
    """The bound rounded down, with one floor division for its fractional terms."""
    if bound.is_infinite or bound.is_number:
        return bound if bound.is_infinite else sympy.floor(bound)
    terms = sympy.Add.make_args(sympy.expand(bound))
    whole = [term for term in terms if term.as_coeff_Mul()[0].is_integer]
    rest = sympy.Add(*(term for term in terms if term not in whole))
    divisor = sympy.ilcm(1, 1, *(term.as_coeff_Mul()[0].q for term in sympy.Add.make_args(rest)))
    return sympy.Add(*whole) + (FloorDiv(sympy.expand(rest * divisor), divisor) if rest != 0 else 0)
