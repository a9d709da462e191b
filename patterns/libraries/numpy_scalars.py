"""Tells where arithmetic on numpy's scalars differs from that on Python's numbers."""

from __future__ import annotations

import ast
import math
from typing import Any

import numpy
import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.names import argument, bound, loads, read, same
from autofix.patterns.forms import may_wrap, shows_dtype
from autofix.patterns.integers.digits import rounds_through_float
from autofix.patterns.integers.kinds import items_of, kinds_of, options_of
from autofix.patterns.integers.magnitudes import SIZE_BITS
from autofix.patterns.libraries import runtime_numbers as numbers
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)
_ITERATING = (list, tuple, set, sorted, reversed, zip, enumerate, map, filter, iter)
_INEXACT = ("sin", "cos", "tan", "tanh", "arctan", "arctan2", "exp", "expm1", "log", "log1p", "log2", "log10", "power")
_ACCUMULATING = ("cumsum", "cumprod", "sum", "nansum", "prod", "mean", "nanmean", "dot", "matmul", "convolve")
_LEAVING_UINT64 = ("diff", "prod", "cumprod", "square", "power", "dot", "matmul", "outer", "einsum", "convolve")
"""These may give a negative number, or one past 2**63."""
_FILLING = ("where", "full_like")
_ROUNDING = (numpy.floor, numpy.ceil, numpy.rint, numpy.round, numpy.around)


def torch_dtype(dtype: Any) -> str:
    return str(torch.from_numpy(numpy.zeros(0, dtype)).dtype)


class Scalars:
    """The part of the translation that concerns single numbers. `replace` holds the new code so far."""

    def __init__(self, site: Site) -> None:
        self._site, self._facts = site, site.facts
        self.replace: dict[ast.expr, str] = {}
        self.doubts: list[str] = []

    def is_numpy(self, node: ast.AST) -> bool:
        return self._facts.is_a(node, numpy.ndarray | numpy.generic)

    def _is_array(self, node: ast.AST) -> bool:
        return self._facts.is_a(node, numpy.ndarray)

    def _dtype(self, node: ast.AST) -> str:
        kind = self._facts.dtype(node) or self._facts.only(node, lambda value: value.type)
        return str(kind) if isinstance(kind, torch.dtype) else torch_dtype(kind)

    def _code(self, node: ast.expr) -> str:
        named = self._site.resolve(node) if isinstance(node, ast.Attribute) else None
        return (
            torch_dtype(named)
            if isinstance(named, type) and issubclass(named, numpy.generic)
            else self._site.code(node, self.replace)
        )

    def _fits(self, side: ast.expr, dtype: str) -> bool:
        if not self._facts.is_number(side):
            return True
        if dtype == "torch.bool":
            return self._facts.is_a(side, bool | numpy.bool_)
        limits = numpy.iinfo(dtype.removeprefix("torch."))
        return self._is_fixed(side) and self._facts.always(side, lambda x: limits.min <= x.plain <= limits.max)

    def _is_fixed(self, node: ast.expr) -> bool:
        """Tell whether it is a constant or a setting."""
        is_setting = isinstance(node, ast.Attribute) and self._facts.is_a(node.value, torch.nn.Module)
        return is_setting or not self._site.local_names & {*read(node)}

    def _is_safe_divisor(self, node: ast.expr) -> bool:
        return self._is_fixed(node) and self._facts.always(node, lambda value: value.is_number and value.plain != 0)

    def _may_divide_integers_by_0(self, node: ast.BinOp) -> bool:
        is_whole = self.is_numpy(node) and "int" in self._dtype(node)
        return is_whole and not self._is_safe_divisor(node.right) and not self._stays_numpy(node)

    def _stays_numpy(self, node: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
        """Tell whether it is computed from constants and static sizes, which numpy goes on doing."""
        if not self._facts.is_static(node) or any(map(self._is_array, ast.walk(node))):
            return False
        names = {name.id for name in loads(node) if self._facts.is_number(name)} - seen
        assignments = (each for each in self._site.everywhere(ast.Assign) if names & {*bound(each)})
        return all(self._stays_numpy(each.value, seen | names) for each in assignments)

    def _differs_in_python(self, node: ast.BinOp) -> bool:
        """Tell whether Python's numbers would round otherwise than numpy's scalars, not wrap around, or raise."""
        if not self._facts.is_a(node, numpy.generic) or self._stays_numpy(node):
            return False
        if self._is_array(node.left) or self._is_array(node.right):  # one with no axes, which becomes a tensor
            return True
        if self._facts.is_a(node, numpy.bool_):
            return isinstance(node.op, ast.Add | ast.Mult)
        if not self._facts.is_a(node, numpy.float64 | numpy.int64):
            return True
        if isinstance(node.op, ast.Pow) and self._facts.is_a(node, numpy.float64):
            return ast.unparse(node.right) != "2"
        return isinstance(node.op, _DIVISIONS) and not self._is_safe_divisor(node.right)

    def _may_wrap(self, node: ast.expr) -> bool:
        """Tell whether it is a narrow integer, for which `abs(-128)` or `-1` is not what it is in Python."""
        is_narrow = self._facts.is_a(node, numpy.integer) and not self._facts.is_a(node, numpy.int64)
        return is_narrow and not self._stays_numpy(node)

    def is_taken_apart(self, node: ast.expr) -> bool:
        """Tell whether Python iterates over this vector. numpy gives scalars, where a tensor would give views."""
        site = self._site
        if not self._is_array(node) or self._facts.rank(node) != 1:
            return False
        match parent := site.parents[node]:
            case ast.Assign([ast.Tuple() | ast.List()]) | ast.Starred():
                return True
        if getattr(parent, "iter", None) is not node and not site.calls(parent, *_ITERATING):
            return False
        loop = site.statement_of(node)
        if isinstance(loop, ast.For) and {*read(node)} & {*effects_of(loop.body, self._facts, {*read(node)}).written}:
            raise Decline(f"the loop writes to `{ast.unparse(node)}` while it runs over it")
        return True

    def doubt_division(self, code: ast.AST, divisor: ast.expr) -> None:
        if not self._is_safe_divisor(divisor):
            self.doubts.append(f"`{ast.unparse(code)}` raises on a divisor of 0, where numpy carries on")

    def doubt_unsigned(self, node: ast.expr | ast.AugAssign) -> None:
        """Doubt what may wrap an array of uint64 around. numpy sums unsigned integers in it, and torch in int64."""
        match node:
            case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right):
                is_large = isinstance(op, ast.Mult) and not all(self._fits(x, "torch.int32") for x in (left, right))
                is_large |= isinstance(op, ast.Mult) and self._facts.dtype(right) == self._facts.dtype(left) is not None
                wraps = is_large or isinstance(op, ast.Sub | ast.Pow | ast.LShift | ast.MatMult)
            case ast.Call(function, operands):
                name = getattr(self._site.resolve(function), "__name__", getattr(function, "attr", ""))
                is_signed = not all(self._fits(each, "torch.uint32") for each in operands)
                wraps = name in _LEAVING_UINT64 or (name in _FILLING and is_signed)
            case _:
                wraps = isinstance(node, ast.UnaryOp)
        if not wraps:
            return
        result = node.target if isinstance(node, ast.AugAssign) else node
        result = result.value if isinstance(node, ast.AugAssign) and isinstance(result, ast.Subscript) else result
        uses = (each for each in self._site.everywhere(type(result)) if same(each, result))
        values = (
            value for use in uses for value in self._facts.values(use) if value.shape is not None or value.is_number
        )
        # Both have the same bits, so a cast to a signed dtype hides the difference.
        cast = self._site.parents[outer] if isinstance(outer := self._site.parents[node], ast.Attribute) else outer
        is_cast = getattr(outer, "attr", "") == "astype" and self._dtype(cast).startswith("torch.int")
        if not is_cast and any((value.dtype or value.type) == numpy.uint64 for value in values):
            self.doubts.append(f"`{ast.unparse(node)}` may wrap around in uint64, which torch lacks; compute in int64")

    def doubt_choice(self, node: ast.expr) -> None:
        """Doubt arithmetic on what may be a narrow scalar or a wider number. The program computes alike for both."""
        site, facts = self._site, self._facts
        if not facts.is_number(node) or len(options := options_of(site, node)) < 2:
            return
        # An option that no input took is Python's, or `translated` has declined.
        types = {kind for each in options for kind in {value.type for value in facts.values(each)} or {int}}
        sizes = [numpy.dtype(each).itemsize for each in types if issubclass(each, numpy.integer)]
        narrowest = min(sizes, default=8)
        wraps = narrowest < 8 and may_wrap(site, node, 31 - SIZE_BITS if narrowest == 4 else 0)
        parent = site.parents[node]
        is_rounded = bool(types & {numpy.float32, numpy.float16}) and isinstance(parent, ast.BinOp)
        if len(types) > 1 and (wraps or (is_rounded and facts.is_number(parent) and self._cut_to_integer(node))):
            self.doubts.append(
                f"`{ast.unparse(node)}` is a narrow numpy scalar or a wider number, and later arithmetic depends on "
                "which; convert it with `int` or `float`"
            )

    def doubt_python(self, node: ast.expr) -> None:
        """Doubt a builtin or an `in` that is left as it is, unless it means the same for Python's numbers."""
        site, facts = self._site, self._facts
        match node:
            case ast.Call(function) if facts.is_a(node, numpy.generic) and not self._stays_numpy(node):
                is_alike = site.calls(node, abs, min, max, next) or (
                    site.calls(node, sum) and facts.is_a(node, numpy.float64 | numpy.int64)
                )
                differs = not is_alike and getattr(site.resolve(function), "__module__", "") == "builtins"
            case ast.Call(_, operands) if site.calls(node, divmod):
                differs = any(facts.is_a(each, numpy.float32 | numpy.float16) for each in operands)
            case ast.Call(_, [operand]) if self.is_numpy(operand):
                differs = rounds_through_float(site, node) and not self._stays_numpy(operand)
            case ast.Compare(item, [ast.In() | ast.NotIn()]):
                differs = facts.is_a(item, numpy.float32 | numpy.float16)
            case _:
                return
        if differs:
            self.doubts.append(f"`{ast.unparse(node)}` computes otherwise with numpy's scalars than with Python's")

    def doubt_last_bit(self, node: ast.expr) -> None:
        """Doubt a function that numpy and torch round differently, if its result becomes an integer."""
        is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
        is_inexact = is_power or self._site.calls(node, *(getattr(numpy, x) for x in (*_INEXACT, *_ACCUMULATING)))
        match node:
            case ast.Call(ast.Attribute(owner, method)) if method in _ACCUMULATING and self._is_array(owner):
                is_inexact = True
            case ast.BinOp(_, ast.MatMult()):
                is_inexact = True
        exponent = getattr(node, "right", None) or (node.args[-1] if self._site.calls(node, numpy.power) else node)
        if not is_inexact or ast.unparse(exponent) in ("2", "2.0", "0.5") or not self.is_numpy(node):
            return
        is_narrow = self._dtype(node) in ("torch.float32", "torch.float16") and not self._stays_numpy(node)
        if is_narrow and (cut := self._cut_to_integer(node)):
            self.doubts.append(
                f"`{ast.unparse(cut)}` depends on the last bit of `{ast.unparse(node)}`, which numpy and torch round "
                "differently; compute it in float64, or in torch"
            )

    def doubt_dtype(self, node: ast.expr) -> None:
        """Doubt a result whose dtype depends on whether a Python number is an integer or a float."""
        site, facts = self._site, self._facts
        if not isinstance(node, ast.Call | ast.BinOp) or not self.is_numpy(node) or self._stays_numpy(node):
            return
        if isinstance(node, ast.BinOp):
            operands = [node.left, node.right]
        else:
            operands = [*node.args, *(each.value for each in node.keywords)]
            names_type = any(isinstance(site.resolve(each), type | numpy.dtype) for each in (node.func, *node.args))
            if names_type or argument(node, 9, "dtype") or site.calls(node, numpy.searchsorted, numpy.digitize):
                return
        is_whole = "int" in str(facts.dtype(node) or facts.only(node, lambda value: value.type))
        is_made = site.calls(node, numpy.array, numpy.asarray, numpy.full) and shows_dtype(site, node)
        for operand in operands if is_whole or is_made else ():
            kinds = [
                kinds_of(site, each) for each in ([operand] if facts.is_number(operand) else items_of(site, operand))
            ]
            if set().union(*kinds) == {int, float} and (is_whole or {float} not in kinds):
                self.doubts.append(
                    f"the dtype of `{ast.unparse(node)}` depends on whether `{ast.unparse(operand)}` holds integers or "
                    "floats, and the program has one for both; give it a dtype"
                )

    def _cut_to_integer(self, start: ast.expr) -> ast.AST | None:
        site, facts = self._site, self._facts
        reached: list[ast.AST] = [start]
        for node in reached:
            parent = site.parents[node]
            method = getattr(getattr(parent, "func", None), "attr", "")
            is_cast = method in ("astype", "to", "long", "int") or site.calls(parent, numpy.int32, numpy.int64)
            is_whole = facts.always(parent, lambda value: "int" in str(value.dtype or value.type))
            if site.calls(parent, int, round, math.floor, math.ceil, *_ROUNDING) or (is_cast and is_whole):
                return parent
            if method in ("floor", "ceil", "round") or isinstance(getattr(parent, "op", None), ast.FloorDiv):
                return parent
            later: list[ast.AST] = [parent] if isinstance(parent, ast.expr | ast.keyword) and not is_whole else []
            if isinstance(parent, ast.Assign | ast.AugAssign | ast.AnnAssign):
                later += [use for name in bound(parent) for use in site.reads_of(name) if use in site.parents]
            reached += [each for each in later if each not in reached and not isinstance(each, ast.Compare)]
        return None

    def update(self, statement: ast.AugAssign) -> str | None:
        """Return the code for `x += y` and its kin, where Python's numbers would differ from numpy's scalars."""
        target, value, facts = statement.target, statement.value, self._facts
        may_raise = isinstance(statement.op, _DIVISIONS) and not self._is_safe_divisor(value)
        owner = target.value if isinstance(target, ast.Subscript) and self._is_array(target.value) else target
        uses = [each for each in self._site.everywhere(type(owner)) if ast.unparse(each) == ast.unparse(owner)]
        kinds = {each.type for use in uses for each in facts.values(use)}
        dtypes = {each.dtype for use in uses for each in facts.values(use) if each.type is numpy.ndarray}
        if may_raise and any(dtype.kind in "iu" for dtype in dtypes):
            return self._whole_update(statement)
        if not kinds or not all(issubclass(kind, int | float | numpy.generic) for kind in kinds):
            return None
        kinds |= {each.type for each in facts.values(value) if each.is_number}
        if not any(issubclass(kind, numpy.generic) for kind in kinds):
            return None
        dtype = numpy.result_type(*(kind() for kind in kinds), *[1.0] * isinstance(statement.op, ast.Div))
        if may_raise and not (isinstance(statement.op, ast.Div) and isinstance(target, ast.Name)):
            self.doubt_division(statement, value)
        elif may_raise or dtype not in (numpy.float64, numpy.int64):
            old = ast.Name(f"torch.scalar_tensor({self._code(target)}, dtype={torch_dtype(dtype)})")
            new = ast.BinOp(old, statement.op, ast.Name(atom(self._code(value))))
            return f"{self._code(target)} = ({ast.unparse(new)}).item()"
        return None

    def _whole_update(self, statement: ast.AugAssign) -> str:
        """Return the code for `x //= y` or `x %= y` on an array of integers."""
        helper = numbers._whole_quotient if isinstance(statement.op, ast.FloorDiv) else numbers._whole_remainder
        target, divisor = self._code(statement.target), self._code(statement.value)
        divisor = divisor if self._is_array(statement.value) else f"torch.scalar_tensor({divisor}, dtype=torch.long)"
        place = target if isinstance(statement.target, ast.Subscript) else f"{target}[...]"
        return f"{place} = {self._site.helper(helper)}({target}, {divisor})"
