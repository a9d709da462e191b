"""Tells where an integer depends on how arithmetic rounds, which differs between torch and Python."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterable, Iterator

import torch

from autofix.patterns.integers.digits import rounded_operand
from autofix.patterns.integers.magnitudes import sources
from autofix.rewrite.site import Site

_CUTTING = (int, round, math.ceil, math.floor, math.trunc, torch.sym_int)
_KEEPING = (min, max, abs, float, torch.sym_min, torch.sym_max, torch.sym_float)


def mixed_precision(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that the program holds one kind of value for all of the options, or nothing.

    Python computes with a number in float64, and torch with a tensor in float32. A cut to an integer shows that, and
    so do a comparison with a number and arithmetic with a large integer.
    """
    facts, parts = site.facts, list(options)
    numbers = [each for each in parts if facts.is_number(each)]
    tensors = [each for each in parts if facts.is_tensor(each) and facts.dtype(each) != torch.float64]
    if not numbers or not tensors:
        return ""
    is_exact = all(_is_exact(site, each) for each in numbers)
    if cut := inexact_cut(site, choice, is_exact) or _compared(site, choice, is_exact):
        return (
            f"`{ast.unparse(cut)}` is computed in float64 from `{ast.unparse(numbers[0])}` and in float32 from "
            f"`{ast.unparse(tensors[0])}`, and the program has only one of the two; make both of them tensors"
        )
    is_float = any(not facts.is_integral(each) and not facts.rank(each) for each in tensors)
    if is_float and (wide := rounded_operand(site, choice, any(map(facts.is_integral, numbers)))):
        return f"`{ast.unparse(wide)}` keeps its last digits beside `{ast.unparse(numbers[0])}`, but not in float32"
    return ""


def _compared(site: Site, node: ast.expr, is_exact: bool) -> ast.expr | None:
    """Return where a rounded result of arithmetic on the value is compared with a Python number."""
    for result, _, is_rounded in _results(site, node, is_exact):
        match parent := site.parents.get(result):
            case ast.Compare(left, _, rights) if is_rounded:
                if any(site.facts.is_number(each) for each in (left, *rights) if each is not result):
                    return parent
    return None


def round_trip(site: Site, node: ast.expr) -> str:
    """Return why the last bit of this power or `math` call matters, or nothing.

    A function that undoes another, as in `exp(log(n))`, lands on a whole number or just beside it. torch and Python
    may round either one differently, and a truncation shows that.
    """
    is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and site.facts.is_number(node)
    if not (is_power or _is_inexact(site, node)) or not (cut := inexact_cut(site, node)) or site.calls(cut, round):
        return ""
    reached = list(ast.iter_child_nodes(node))
    for each in reached:
        if _is_inexact(site, each):
            return (
                f"`{ast.unparse(cut)}` depends on the last bit of `{ast.unparse(each)}`, which torch may round "
                "otherwise; use `round`, or integers"
            )
        is_arithmetic = isinstance(each, ast.BinOp | ast.UnaryOp | ast.IfExp) or site.calls(each, *_KEEPING)
        parts = sources(site, each.id) if isinstance(each, ast.Name) else [*ast.iter_child_nodes(each)] * is_arithmetic
        reached += [part for part in parts if part not in reached]
    return ""


def _is_inexact(site: Site, node: ast.AST) -> bool:
    """Tell whether it is a call of `math` that rounds its result, and that the program computes."""
    if not isinstance(node, ast.Call) or getattr(site.resolve(node.func), "__module__", "") != "math":
        return False
    return not site.calls(node, *_CUTTING, math.isqrt, math.fabs) and not site.facts.is_static(node)


def _is_exact(site: Site, number: ast.expr) -> bool:
    """Tell whether it is an integer, or a constant of so few binary digits that both precisions multiply alike."""
    facts = site.facts
    return facts.is_integral(number) or (
        facts.is_static(number) and facts.always(number, lambda x: x.plain * 256 % 1 == 0)
    )


def inexact_cut(site: Site, node: ast.expr, is_exact: bool = False) -> ast.expr | None:
    """Return where the value, or a rounded result of arithmetic on it, becomes an integer."""
    for result, stays_exact, _ in _results(site, node, is_exact):
        if result is not node and isinstance(result, ast.BinOp) and isinstance(result.op, ast.FloorDiv):
            if not stays_exact:
                return result
        elif not stays_exact and (parent := site.parents.get(result)) and site.calls(parent, *_CUTTING):
            return parent
    return None


def _results(
    site: Site, node: ast.expr, is_exact: bool, is_rounded: bool = False, seen: frozenset[str] = frozenset()
) -> Iterator[tuple[ast.expr, bool, bool]]:
    """Follow the value through variables and arithmetic with Python numbers, up to a `//`.

    Yield each expression on the way, whether both precisions give it alike, and whether an operator has rounded it.
    """
    yield node, is_exact, is_rounded
    match parent := site.parents.get(node):
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name not in seen:
            for use in site.reads_of(name):
                yield from _results(site, use, is_exact, is_rounded, seen | {name})
        case ast.BinOp(left, op, right) if site.facts.is_number(other := right if left is node else left):
            is_exact = is_exact and _is_exact(site, other) and not isinstance(op, ast.Pow)
            results = _results(site, parent, is_exact, not is_exact, seen)
            yield from itertools.islice(results, 1 if isinstance(op, ast.FloorDiv) else None)
        case ast.UnaryOp() | ast.Call() if isinstance(parent, ast.UnaryOp) or site.calls(parent, *_KEEPING):
            yield from _results(site, parent, is_exact, is_rounded, seen)
