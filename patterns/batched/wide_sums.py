"""Follows sums of Python's integers that may pass int64. In a tensor they wrap around, and in floats they do not."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from autofix.analysis.names import assigned_values, bound, parameters
from autofix.patterns.batched.program import Batched, Level
from autofix.patterns.integers.magnitudes import INT64_BITS, SIZE_BITS, bits, shows_wrapping
from autofix.rewrite.site import atom

if TYPE_CHECKING:
    from autofix.patterns.batched.evaluator import Evaluator

_SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_SMALL_BITS = 56


class WideSums:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._site = evaluator, evaluator.site
        self.estimates: dict[str, str] = {}
        """For the new code of such a sum, the same in floats."""
        self.small: set[str] = set()
        """The new variables of offsets that stay far below int64."""

    def estimate(self, node: ast.expr) -> str:
        """Return the code of the value in floats, or nothing if it cannot have wrapped around."""
        if not self._evaluator.depends(node) or not self._site.facts.is_a(node, int):
            return ""
        if known := self.estimates.get(self._evaluator.number(node)):
            return known
        match node:
            case ast.BinOp(left, op, right) if type(op) in _SIGNS and self._bits(node) > INT64_BITS:
                return f"{atom(self._in_floats(left))} {_SIGNS[type(op)]} {atom(self._in_floats(right))}"
        return ""

    def may_outgrow(self, name: str, step: ast.expr) -> bool:
        """Tell whether a variable that grows by `step` in each iteration may pass int64. A tensor never does."""
        site = self._site
        loop = next(each for each in site.ancestors(step) if isinstance(each, ast.For))
        stores = (x for x in site.everywhere(ast.Name) if x.id == name and bound(x) and loop not in site.ancestors(x))
        starts = [next(iter(assigned_values(site.statement_of(store), name)), None) for store in stores]
        is_small = all(each and self._bits(each) + SIZE_BITS <= _SMALL_BITS for each in (*starts, step))
        return site.facts.is_a(step, int) and not (starts and is_small and name not in parameters(site.function))

    def follow(self, name: str, start: str, step: str, end: str, reach: str) -> None:
        """Note the code of such a variable before and after each step. `reach` is the latter in floats."""
        site, program = self._site, self._evaluator.program
        self.estimates |= {start: f"{reach} - {atom(step)}", end: reach, f"{start} + {atom(step)}": reach}
        if site.suite.target.keeps_checks and any(shows_wrapping(site, each, False) for each in site.reads_of(name)):
            program.add(f"torch._check(({reach}.abs() < 2.0**63).all().long().item() > 0)")
            program.checks.append(reach)
            program.assumptions.append(f"`{name}` stays within int64")

    def _in_floats(self, node: ast.expr) -> str:
        return self.estimate(node) or as_floats(self._evaluator.value(node))

    def _bits(self, node: ast.expr) -> int:
        match node:
            case ast.Name(name) if (held := self._evaluator.names.get(name)) and held.code in self.small:
                return _SMALL_BITS
            case ast.BinOp(left, op, right) if type(op) in _SIGNS:
                sides = self._bits(left), self._bits(right)
                return sum(sides) if isinstance(op, ast.Mult) else max(sides) + 1
        return bits(self._site, node)


def as_floats(number: Batched) -> str:
    return f"{atom(number.code)}.float()" if number.level is Level.EACH else number.code
