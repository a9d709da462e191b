"""Chooses the dtype in which vectors of a loop's numbers give what the original's single numbers give."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Sequence

import torch

from autofix.patterns.integers.digits import needs_digits
from autofix.patterns.integers.kinds import kinds_of
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)


def may_be_float(site: Site, node: ast.expr) -> bool:
    return float in kinds_of(site, node) or getattr(site.facts.dtype(node), "is_floating_point", False)


def common_cast(site: Site, operands: Sequence[ast.expr], divides: bool, chooses: bool) -> tuple[str, list[bool]]:
    """Return the code of a cast to the dtype that the original computes in, and which operands need it.

    That is float64 among Python's numbers if one is a float, and a float tensor's own dtype beside one. An
    integer tensor and a float give torch's default, and an integer wraps to a narrow tensor's dtype, unless the
    code only `chooses` one of the two.
    """
    kinds, dtypes = [kinds_of(site, each) for each in operands], [site.facts.dtype(each) for each in operands]
    has_float = any(may_be_float(site, each) for each in operands)
    if all(each == {torch.Tensor} for each in kinds) and all(dtypes) and len({*dtypes}) > 1:
        dtype = functools.reduce(torch.promote_types, dtypes)  # 0-d tensors promote each other, but not a vector
        return f".to({dtype})", [each != dtype for each in dtypes]
    if (small := [x for x in dtypes if x in _NARROW]) and {int} in kinds and not (chooses or divides or has_float):
        return f".to({small[0]})", [each == {int} for each in kinds]
    if not any(torch.Tensor in each for each in kinds):
        return ".double()", [(divides or has_float) and each != {float} for each in kinds]
    dtype = next((each for each in dtypes if getattr(each, "is_floating_point", False)), None)
    if not dtype and not chooses and any(isinstance(each, torch.dtype) for each in dtypes):
        dtype = "torch.get_default_dtype()"
    return f".to({dtype})", [bool(dtype) and float in each for each in kinds]


def require_one_dtype(
    site: Site, operands: Sequence[ast.expr], varied: Collection[ast.expr], needs_all_digits: bool
) -> None:
    """Decline if an operand has several types, as `rate` in `(1, 0.5)` has, and a cast for one harms another."""
    wholes = [each for each in operands if needs_all_digits and kinds_of(site, each) == {int}]
    for each in operands if varied else ():
        rounds = kinds_of(site, each) == {int, float} and any(needs_digits(site, x) for x in wholes)
        if rounds or (each not in varied and len({value.dtype for value in site.facts.values(each)}) > 1):
            raise Decline(f"`{ast.unparse(each)}` changes its type, and no one dtype suits the arithmetic on it")
