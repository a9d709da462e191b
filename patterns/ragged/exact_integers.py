"""Keeps Python's integers exact in a loop's arithmetic that is done on tensors, or checks that they fit."""

from __future__ import annotations

import ast
from typing import Protocol

import torch

from autofix.patterns.integers.digits import is_float_scale, may_pass_int64, shows_saturation
from autofix.patterns.integers.functions import Magnitudes, Number
from autofix.patterns.integers.magnitudes import INT64_BITS, SIZE_BITS, bits, only_ends_slices, shows_wrapping
from autofix.patterns.ragged import runtime
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

_CHECKED: dict[type, str] = {ast.Add: "torch.add", ast.Sub: "torch.sub", ast.Mult: "torch.mul"}
_SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}


def running_sums(site: Site, call: ast.Call, tensor: str) -> str:
    """Return the code of `accumulate` over the tensor's integers, checked where later code could tell an overflow."""
    whole = parent if site.calls(parent := site.parents[call], list, tuple) else call
    may_wrap = bits(site, call.args[0]) + SIZE_BITS > INT64_BITS and shows_wrapping(site, whole)
    if not may_wrap or not site.suite.target.keeps_checks:
        return f"{atom(tensor)}.cumsum(0)"
    return f"{site.helper(runtime._running_sums, assumes=f'`{ast.unparse(call)}` stays within int64')}({tensor})"


class Vectorised(Protocol):
    guard: str | None

    def code(self, node: ast.expr) -> str: ...
    def kinds(self, node: ast.expr) -> set[type]: ...
    def is_uniform(self, node: ast.expr) -> bool: ...
    def is_vector(self, node: ast.AST) -> bool: ...


class ExactIntegers:
    def __init__(self, site: Site, loop: Vectorised, checks_slices: bool = True) -> None:
        self._site, self._facts, self._loop, self._checks_slices = site, site.facts, loop, checks_slices

    def arithmetic(self, node: ast.BinOp) -> str | None:
        """Return the operation's code, unless torch's own operator will do."""
        match node.op:
            case ast.Mod() if self._is_modular(node.left, node.right):
                return self._modulo(node.left, atom(self._loop.code(node.right)))
            case ast.Pow() | ast.LShift() if self._may_outgrow(node):
                return self._power(node)
        return self._checked(node) if type(node.op) in _CHECKED and self._may_wrap(node) else None

    def _is_whole(self, node: ast.BinOp) -> bool:
        return not (self._loop.kinds(node.left) | self._loop.kinds(node.right)) & {float, torch.Tensor}

    def _may_wrap(self, node: ast.expr) -> bool:
        """Tell whether this arithmetic on Python's integers may pass int64, where later code could tell."""
        if not isinstance(node, ast.BinOp) or not self._is_whole(node) or self._loop.is_uniform(node):
            return False
        return bits(self._site, node) > INT64_BITS and shows_wrapping(self._site, node, self._checks_slices)

    def _may_outgrow(self, power: ast.BinOp) -> bool:
        """Tell whether this power or shift of Python's integers needs a check."""
        is_square = isinstance(power.right, ast.Constant) and power.right.value in (0, 1, 2)
        return self._may_wrap(power) if is_square else self._is_whole(power)

    def _checked(self, node: ast.BinOp) -> str:
        first, second = self._loop.code(node.left), self._loop.code(node.right)
        if not self._checks_slices and only_ends_slices(self._site, node):
            return f"{self._site.helper(runtime._clipped)}({_CHECKED[type(node.op)]}, {first}, {second})"
        if self._loop.guard:
            first = f"torch.where({self._loop.guard}, {first}, 0)"
        helper = self._site.helper(runtime._in_int64, assumes=f"`{ast.unparse(node)}` stays within int64")
        return f"{helper}({_CHECKED[type(node.op)]}, {first}, {second})"

    def _power(self, node: ast.BinOp) -> str:
        site, is_shift = self._site, isinstance(node.op, ast.LShift)
        left, exponent = self._loop.code(node.left), self._loop.code(node.right)
        if is_float_scale(site, node):
            return f"2.0 ** {atom(exponent)}.double()"
        if most := self._most_useful_exponent(node):
            exponent = f"{atom(exponent)}.clamp(max={most})"
        if self._loop.guard:
            exponent = f"torch.where({self._loop.guard}, {exponent}, 0)"
        if most and is_shift:  # Python raises on a negative shift
            return f"{atom(left)} << {atom(exponent)}"
        needed = "has no negative exponent" if most else "is a whole number within int64"
        helper = site.helper(runtime._whole_power, assumes=f"`{ast.unparse(node)}` {needed}")
        return f"{helper}(2, {exponent}, {left})" if is_shift else f"{helper}({left}, {exponent})"

    def _most_useful_exponent(self, node: ast.BinOp) -> int | None:
        """For `min(2**count, cap)`, return the largest exponent that int64 holds. Larger ones give the cap too."""
        site, start = self._site, node.left.value if isinstance(node.left, ast.Constant) else None
        if not isinstance(start, int):
            return None
        base, factor = (2, start) if isinstance(node.op, ast.LShift) else (start, 1)
        call = site.parents.get(node)
        if base < 2 or factor < 1 or call is None or not site.calls(call, min):
            return None
        if call.keywords or not self._loop.is_vector(node.right) or self._loop.is_uniform(node.right):
            return None
        most = max((each for each in range(63) if factor * base**each < 2**63), default=0)
        caps = (self._facts.constant(each) for each in call.args if self._facts.is_static(each))
        return most if any(isinstance(cap, int | float) and cap <= factor * base**most for cap in caps) else None

    def _is_modular(self, value: ast.expr, divisor: ast.expr) -> bool:
        """Tell whether these Python integers may pass int64, and the product of two remainders does not."""
        may_wrap = any(isinstance(node, ast.Mult) for node in ast.walk(value)) or self._may_wrap(value)
        is_small = self._facts.always(divisor, lambda each: each.type is int and 0 < each.plain**2 < 2**63)
        return may_wrap and is_small and self._facts.is_a(value, int) and not self._loop.is_vector(divisor)

    def _modulo(self, node: ast.expr, divisor: str) -> str:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right) if self._loop.is_vector(node):
                a, b = (atom(self._modulo(side, divisor)) for side in (left, right))
                return f"({a} {_SIGNS[type(op)]} {b}) % {divisor}"
        return f"{atom(self._loop.code(node))} % {divisor}"

    def suits_tensors(self, call: ast.Call, is_cut_short: bool) -> bool:
        """Tell whether a helper that does arithmetic on integers may be given tensors of them."""
        site, facts, helper = self._site, self._facts, Magnitudes()

        def number(node: ast.expr) -> Number:
            is_setting = not self._loop.is_vector(node) and facts.is_static(node) and facts.is_a(node, int)
            return Number(bits(site, node), facts.constant(node) if is_setting else None)

        keywords = {each.arg: number(each.value) for each in call.keywords}
        result = helper.of_call(facts.resolve(call.func), [*map(number, call.args)], keywords)
        wraps = helper.divides_wrapped or (result.bits > INT64_BITS and shows_wrapping(site, call))
        may_be_skipped = bool(self._loop.guard) or is_cut_short
        return not (wraps and facts.is_a(call, int)) and not (helper.may_divide_by_0 and may_be_skipped)

    def whole(self, call: ast.Call, values: str) -> str:
        """Return the floats that `call` rounds as integers."""
        if not may_pass_int64(self._site, call.args[0], call):
            return f"{values}.long()"
        if shows_saturation(self._site, call):
            raise Decline(f"`{ast.unparse(call)}` may pass int64, and its digits are used")
        return f"{self._site.helper(runtime._saturated)}({values})"
