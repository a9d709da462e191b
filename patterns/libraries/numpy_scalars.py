"""Tells where arithmetic on numpy's scalars differs from that on Python's numbers."""

from __future__ import annotations

import ast
from typing import Any

import numpy
import torch

from autofix.analysis.names import bound, loads, read
from autofix.patterns.libraries import runtime_numbers as numbers
from autofix.rewrite.site import Site, atom

_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)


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

    def _is_safe_divisor(self, node: ast.expr) -> bool:
        """Tell whether it is a constant or a setting, and not 0."""
        is_setting = isinstance(node, ast.Attribute) and self._facts.is_a(node.value, torch.nn.Module)
        is_fixed = is_setting or not self._site.local_names & {*read(node)}
        return is_fixed and self._facts.always(node, lambda value: value.is_number and value.plain != 0)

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
        if self._facts.is_a(node, numpy.bool_):
            return isinstance(node.op, ast.Add | ast.Mult)
        if not self._facts.is_a(node, numpy.float64 | numpy.int64):
            return True
        if isinstance(node.op, ast.Pow) and self._facts.is_a(node, numpy.float64):
            return ast.unparse(node.right) != "2"
        return isinstance(node.op, _DIVISIONS) and not self._is_safe_divisor(node.right)

    def update(self, statement: ast.AugAssign) -> str | None:
        """Return the code for `x /= y` and its kin, if numpy's scalars take part and `y` may be 0."""
        target, value, facts = statement.target, statement.value, self._facts
        if not isinstance(statement.op, _DIVISIONS) or self._is_safe_divisor(value):
            return None
        owner = target.value if isinstance(target, ast.Subscript) and self._is_array(target.value) else target
        uses = [each for each in self._site.everywhere(type(owner)) if ast.unparse(each) == ast.unparse(owner)]
        kinds = {each.type for use in uses for each in facts.values(use)}
        dtypes = {each.dtype for use in uses for each in facts.values(use) if each.type is numpy.ndarray}
        if any(dtype.kind in "iu" for dtype in dtypes):
            return self._whole_update(statement)
        if not kinds or not all(issubclass(kind, int | float | numpy.generic) for kind in kinds):
            return None
        if not self.is_numpy(value) and not any(issubclass(kind, numpy.generic) for kind in kinds):
            return None
        if not isinstance(statement.op, ast.Div) or not isinstance(target, ast.Name):
            self.doubts.append(f"`{ast.unparse(statement)}` raises on a divisor of 0, where numpy carries on")
            return None
        dtype = "torch.float32" if numpy.float32 in kinds and numpy.float64 not in kinds else "torch.float64"
        return f"{target.id} = (torch.scalar_tensor({target.id}, dtype={dtype}) / {atom(self._code(value))}).item()"

    def _whole_update(self, statement: ast.AugAssign) -> str:
        """Return the code for `x //= y` or `x %= y` on an array of integers."""
        helper = numbers._whole_quotient if isinstance(statement.op, ast.FloorDiv) else numbers._whole_remainder
        target, divisor = self._code(statement.target), self._code(statement.value)
        divisor = divisor if self._is_array(statement.value) else f"torch.scalar_tensor({divisor}, dtype=torch.long)"
        place = target if isinstance(statement.target, ast.Subscript) else f"{target}[...]"
        return f"{place} = {self._site.helper(helper)}({target}, {divisor})"
