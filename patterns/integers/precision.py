"""Tells where a choice between a tensor and a Python number decides how later arithmetic rounds."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

import torch

from autofix.rewrite.site import Site

_CUTTING = (int, round, math.ceil, math.floor, math.trunc, torch.sym_int)
_KEEPING = (min, max, abs, float, torch.sym_min, torch.sym_max, torch.sym_float)


def mixed_precision(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that the program holds one kind of value for all of the options, or nothing.

    Python computes with a number in float64, and torch with a tensor in float32. Only a cut to an integer shows that.
    """
    facts, parts = site.facts, list(options)
    numbers = [each for each in parts if facts.is_number(each)]
    tensors = [each for each in parts if facts.is_tensor(each) and facts.dtype(each) != torch.float64]
    if not numbers or not tensors:
        return ""
    if cut := inexact_cut(site, choice, all(_is_exact(site, each) for each in numbers)):
        return (
            f"`{ast.unparse(cut)}` is computed in float64 from `{ast.unparse(numbers[0])}` and in float32 from "
            f"`{ast.unparse(tensors[0])}`, and the program has only one of the two; make both of them tensors"
        )
    return ""


def _is_exact(site: Site, number: ast.expr) -> bool:
    """Tell whether it is an integer, or a constant of so few binary digits that both precisions multiply alike."""
    facts = site.facts
    return facts.is_integral(number) or (
        facts.is_static(number) and facts.always(number, lambda x: x.plain * 256 % 1 == 0)
    )


def inexact_cut(
    site: Site, node: ast.expr, is_exact: bool = False, seen: frozenset[str] = frozenset()
) -> ast.expr | None:
    """Follow the value through arithmetic with Python numbers. Return where a rounded result becomes an integer."""
    match parent := site.parents.get(node):
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name not in seen:
            cuts = (inexact_cut(site, use, is_exact, seen | {name}) for use in site.reads_of(name))
            return next(filter(None, cuts), None)
        case ast.BinOp(left, op, right) if site.facts.is_number(other := right if left is node else left):
            is_exact = is_exact and _is_exact(site, other) and not isinstance(op, ast.Pow)
            if isinstance(op, ast.FloorDiv):
                return None if is_exact else parent
            return inexact_cut(site, parent, is_exact, seen)
        case ast.Call() if site.calls(parent, *_CUTTING):
            return None if is_exact else parent
        case ast.UnaryOp() | ast.Call() if isinstance(parent, ast.UnaryOp) or site.calls(parent, *_KEEPING):
            return inexact_cut(site, parent, is_exact, seen)
    return None
