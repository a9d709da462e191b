"""Affine forms over unknowns that have a range and perhaps a known total.

They keep the link between `n` and `n // 32`, which plain intervals lose, and totals give `frames // window + clips`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from sympy import oo

from autofix.torch_private import FloorDiv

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


def at_most(first: sympy.Expr, second: sympy.Expr) -> bool:
    return second == oo or first == -oo or (not (first - second).has(oo, -oo) and bool((second - first).is_nonnegative))


def larger(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
    """At least both. A sum stands in for `Max`, which export could not reason about."""
    if at_most(first, second) or at_most(second, first):
        return second if at_most(first, second) else first
    return sum(term for each in (first, second) for term in sympy.Add.make_args(each) if not term.is_negative)


def tighter(first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
    """One of two upper bounds: the smaller, or else the constant."""
    if at_most(first, second) or at_most(second, first):
        return first if at_most(first, second) else second
    return second if second.is_number else first


def either(forms: Iterable[Affine], total: Any = None) -> Affine:
    forms = list(forms)
    low = -functools.reduce(larger, [-form.low for form in forms])
    return unknown(low, functools.reduce(larger, [form.high for form in forms]), total if at_most(ZERO, low) else None)


def one_of(forms: Sequence[Affine]) -> Affine:
    """Return a form for a choice among these at each element, which keeps the terms that all of them have."""
    shared = {key: n for key, n in forms[0].terms.items() if all(form.terms.get(key) == n for form in forms)}
    rests = [Affine(form.constant, {key: n for key, n in form.terms.items() if key not in shared}) for form in forms]
    return Affine(ZERO, shared) + either(rests) if shared else either(forms)


def lies_within(inner: Affine, outer: Affine) -> bool:
    return at_most(outer.low, inner.low) and at_most(inner.high, outer.high)


def rounded_down(bound: sympy.Expr) -> sympy.Expr:
    """The bound rounded down, with one floor division for its fractional terms."""
    if bound.is_infinite or bound.is_number:
        return bound if bound.is_infinite else sympy.floor(bound)
    terms = sympy.Add.make_args(sympy.expand(bound))
    whole = [term for term in terms if term.as_coeff_Mul()[0].is_integer]
    rest = sympy.Add(*(term for term in terms if term not in whole))
    divisor = sympy.ilcm(1, 1, *(term.as_coeff_Mul()[0].q for term in sympy.Add.make_args(rest)))
    return sympy.Add(*whole) + (FloorDiv(sympy.expand(rest * divisor), divisor) if rest != 0 else 0)
