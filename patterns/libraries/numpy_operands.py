"""The operands of numpy's functions as tensors: their dtypes, and whether a copy may stand for a view."""

from __future__ import annotations

import ast

import numpy

from autofix.analysis.effects import CONTAINER_CHANGES, changed_by
from autofix.patterns.libraries.numpy_receivers import receivers
from autofix.patterns.libraries.numpy_scalars import Scalars
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

_JOINING = {"where", "stack", "cat", "hstack", "vstack", "column_stack", "outer", "matmul", "einsum", "diff"}
_LOOPS = ast.For | ast.While
_FUNCTIONS = ast.FunctionDef | ast.Lambda


class Operands(Scalars):
    def _tensor(self, node: ast.expr, dtype: str | None = None) -> str:
        code = self._code(node)
        if self._is_array(node) or self._facts.is_tensor(node):
            return code if dtype in (None, self._dtype(node)) else f"{atom(code)}.to({dtype})"
        if self.is_numpy(node) and isinstance(node, ast.Call | ast.Subscript) and code.endswith(").item()"):
            scalar = code.removesuffix(".item()")
            return scalar if dtype in (None, self._dtype(node)) else f"{scalar}.to({dtype})"
        if self._facts.is_number(node):
            return f"torch.scalar_tensor({code}, dtype={dtype or self._dtype(node)})"
        return f"torch.tensor({code}, dtype={dtype})"

    def _operand(self, node: ast.expr, dtype: str | None) -> str:
        """Return it as a tensor of the result's dtype. A complex one stays so where that is real, as for `abs`."""
        is_complex = self.is_numpy(node) and "complex" in self._dtype(node)
        return self._tensor(node, None if is_complex and "complex" not in str(dtype) else dtype)

    def _is_numpys(self, function: ast.expr) -> bool:
        found = self._site.resolve(function)
        return isinstance(found, numpy.ufunc) or (
            callable(found) and str(getattr(found, "__module__", "")).startswith("numpy")
        )

    def _widen(self, *operands: ast.expr) -> None:
        """Bring arrays to float64. numpy takes it for integers beside floats, where torch takes float32."""
        for each in (part for operand in operands for part in getattr(operand, "elts", [operand])):
            if self._is_array(each) and self._dtype(each) != "torch.float64":
                self.replace[each] = f"{atom(self._code(each))}.double()"
            elif any(len({item.dtype for item in value.items}) > 1 for value in self._facts.values(each)):
                self.replace[each] = f"[array.double() for array in {self._code(each)}]"

    def _match_scalars(self, dtype: str, *operands: ast.expr) -> None:
        """Bring arrays to the result's dtype. A numpy scalar widens it, and a Python number does not."""
        if any(self._facts.is_a(each, numpy.generic) for each in operands):
            self.replace |= {each: self._tensor(each, dtype) for each in operands if self._is_array(each)}

    def _promote(self, node: ast.Call, name: str, operands: list[ast.expr]) -> None:
        """Give the operands of a function that joins or compares several the dtype that numpy works in."""
        if name in ("searchsorted", "isin"):
            values = [value for each in operands[:2] for value in self._facts.values(each)[:1]]
            kinds = [value.dtype or value.type for value in values if value.is_number or value.type is numpy.ndarray]
            if kinds and numpy.result_type(*kinds) == numpy.float64:
                self._widen(*operands[:2])
        elif name in _JOINING and self.is_numpy(node) and self._dtype(node) == "torch.float64":
            joined = operands[name == "where" :]
            self._widen(*joined, *(each.value for each in node.keywords))
            if name == "where" and all(map(self._facts.is_number, joined)):
                self.replace[joined[0]] = self._tensor(joined[0], "torch.float64")
        elif name == "where" and self._is_array(node):
            self._match_scalars(self._dtype(node), *operands[1:])

    def _require_no_write_through(self, flipped: ast.expr) -> None:
        is_copied = getattr(self._site.parents[flipped], "attr", "") == "copy"
        if not is_copied and self._may_write_after(flipped):
            raise Decline("numpy's `flip` is a view and torch's a copy, and the code writes in place after it")

    def _may_write_after(self, node: ast.expr) -> bool:
        """Tell whether this function may then write in place, or any that it shares an array with."""
        site = self._site
        start = min(each.lineno for each in site.ancestors(node) if each is node or isinstance(each, _LOOPS))
        for write in _writes_in(site):
            is_deferred = any(isinstance(each, _FUNCTIONS) for each in list(site.ancestors(write))[:-1])
            if is_deferred or (write.end_lineno or 0) >= start:
                return True
        return any(map(_writes_in, receivers(site)))


def _writes_in(site: Site) -> list[ast.expr | ast.stmt]:
    stores = (each for each in site.everywhere(ast.Subscript) if isinstance(each.ctx, ast.Store))
    calls = (each for each in site.everywhere(ast.Call) if changed_by(each, site.facts, set()))
    in_place = (each for each in calls if getattr(each.func, "attr", "") not in CONTAINER_CHANGES)
    return [*stores, *in_place, *site.everywhere(ast.AugAssign)]
