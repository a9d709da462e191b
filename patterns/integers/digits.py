"""Tells where code could notice that a Python integer has gone through int64 or float64."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator

import numpy
import torch

from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.integers.magnitudes import bits, shows_wrapping, sources
from autofix.rewrite.site import Site

_FLOAT_BITS, _FLOAT32_BITS, _SMALL_BITS = 53, 24, 32
_MAKERS = (torch.tensor, torch.as_tensor)
_KEEPING = (min, max, abs, int, round, torch.sym_min, torch.sym_max, torch.sym_int)


def _uses(site: Site, node: ast.expr, seen: frozenset[str] = frozenset()) -> Iterator[ast.expr]:
    """Follow a number through variables, and through arithmetic that keeps a large one large. Yield the last forms."""
    match parent := site.parents.get(node):
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            for use in site.reads_of(name) if name not in seen else ():
                yield from _uses(site, use, seen | {name})
            return
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
            goes_on = _is_small(site, right if left is node else left)
        case ast.IfExp(test):
            goes_on = test is not node
        case ast.UnaryOp(op):
            goes_on = isinstance(op, ast.USub)
        case _:
            goes_on = parent is not None and site.calls(parent, *_KEEPING)
    yield from _uses(site, parent, seen) if goes_on and parent else [node]


def is_divided_by(site: Site, number: ast.expr) -> bool:
    """Tell whether it becomes a divisor or a base, where Python raises on 0 and a tensor gives infinity."""
    for use in _uses(site, number):
        match site.parents.get(use):
            case ast.BinOp(_, ast.Div(), operand) | ast.BinOp(operand, ast.Pow(), ast.UnaryOp()) if operand is use:
                return True
    return False


def _is_small(site: Site, node: ast.expr) -> bool:
    return site.facts.is_a(node, int) and bits(site, node) <= _SMALL_BITS


def _is_float(site: Site, node: ast.expr) -> bool:
    return site.facts.always(node, lambda x: x.dtype.is_floating_point if x.is_tensor else issubclass(x.type, float))


def is_float_scale(site: Site, power: ast.BinOp) -> bool:
    """Tell whether this is a power of 2 that Python makes a float of at once. float64 then holds it exactly."""
    match power:
        case ast.BinOp(ast.Constant(2), ast.Pow()) | ast.BinOp(ast.Constant(1), ast.LShift()):
            parent = site.parents.get(power, power)
        case _:
            return False
    if not site.suite.target.keeps_checks:  # ONNX, for one, computes Python's floats in float32
        return False
    if isinstance(parent, ast.BinOp) and parent is not power:
        return kinds_of(site, parent.right if parent.left is power else parent.left) == {float}
    return site.calls(parent, float, torch.sym_float)


def may_pass_int64(site: Site, value: ast.expr, rounding: ast.expr) -> bool:
    """Tell whether rounding this value may give an integer past int64, with which the original carries on."""
    return not _stays_in_int64(site, value) and shows_wrapping(site, rounding)


def _stays_in_int64(site: Site, node: ast.expr) -> bool:
    facts = site.facts

    def is_setting(part: ast.expr, low: float, high: float) -> bool:
        return facts.is_static(part) and facts.always(part, lambda x: x.is_number and low <= abs(x.plain) <= high)

    match node:
        case _ if facts.is_integral(node) or is_setting(node, 0, 2**_SMALL_BITS):
            return True
        case ast.BinOp(left, ast.Div(), right) if facts.is_a(right, int) or is_setting(right, 1, float("inf")):
            return _stays_in_int64(site, left)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
            most = 1 if isinstance(op, ast.Mult) else 2**_SMALL_BITS
            return any(is_setting(a, 0, most) and _stays_in_int64(site, b) for a, b in ((left, right), (right, left)))
    return False


def shows_saturation(site: Site, rounding: ast.expr) -> bool:
    """Tell whether later code could tell an integer past int64 from int64's limit."""
    return not all(_hides_saturation(site, use) for use in _uses(site, rounding))


def _hides_saturation(site: Site, use: ast.expr) -> bool:
    """Tell whether the code only asks if the integer is large, or the original raises here on one past int64."""
    facts = site.facts
    match parent := site.parents[use]:
        case ast.Slice() | ast.Subscript() | ast.If() | ast.While() | ast.IfExp():
            return True
        case ast.Compare(left, _, rights):
            return all(each is use or _is_small(site, each) for each in (left, *rights))
        case ast.keyword():
            parent = site.parents[parent]
    if _is_quotient(site, use):  # it may be within int64 again
        return isinstance(parent, ast.Call) and not shows_wrapping(site, use) and not site.calls(parent, *_MAKERS)
    is_operator = isinstance(parent, ast.BinOp) or (isinstance(parent, ast.Call) and _is_torchs(site, parent))
    is_scalar = is_operator and facts.is_tensor(parent) and not site.calls(parent, *_MAKERS)
    return is_scalar or site.calls(parent, range) or not shows_wrapping(site, use)


def _is_torchs(site: Site, call: ast.Call) -> bool:
    return site.operation(call, getattr(call.func, "attr", "")) is not None


def _is_quotient(site: Site, node: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
    if isinstance(node, ast.Name):
        return node.id not in seen and any(_is_quotient(site, x, seen | {node.id}) for x in sources(site, node.id))
    parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr) and site.facts.is_a(each, int))
    return isinstance(getattr(node, "op", None), ast.FloorDiv) or any(_is_quotient(site, x, seen) for x in parts)


def rounded_option(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that a choice among integers and floats gives a float in a program, or nothing."""
    facts, parts = site.facts, list(options)
    if not any(_is_float(site, each) and not facts.rank(each) for each in parts):
        return ""
    wide = [each for each in parts if facts.is_integral(each) and not facts.rank(each) and needs_digits(site, each)]
    if not wide or all(_forgives_rounding(site, use) for use in _uses(site, choice)):
        return ""
    return f"`{ast.unparse(wide[0])}` becomes a float beside one, and a large integer loses its last digits"


def rounded_operand(site: Site, choice: ast.expr, is_whole: bool) -> ast.expr | None:
    """Return an integer whose digits later code reads, and which a float32 in the place of this number would round.

    Beside an integer tensor, a number that `is_whole` keeps the dtype, and any other gives float32 anyway.
    """
    facts = site.facts
    for use in _uses(site, choice):
        match parent := site.parents[use]:
            case ast.BinOp(left, op, right) if not isinstance(op, ast.Div):
                other = right if left is use else left
                is_kept = facts.is_integral(other) and (is_whole or not facts.is_tensor(other))
                is_wide = is_kept and bits(site, other) > _FLOAT32_BITS and not _is_count(site, other)
                if is_wide and not all(_is_made_float(site, each) for each in _uses(site, parent)):
                    return other
    return None


def _is_made_float(site: Site, use: ast.expr) -> bool:
    """Tell whether the original rounds the value here too, or returns it, where its dtype would show."""
    parent = site.parents[use]
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mod | ast.FloorDiv):
        return False
    return getattr(parent, "attr", "") == "float" or isinstance(parent, ast.Return) or _forgives_rounding(site, use)


def rounds_through_float(site: Site, call: ast.Call) -> bool:
    """Tell whether `math.floor` or `ceil` drops digits that later code reads. It takes only an `int` as it is."""
    if not site.calls(call, math.floor, math.ceil) or not call.args:
        return False
    facts, operand = site.facts, call.args[0]
    is_whole = facts.dtype(operand) == torch.long or facts.is_a(operand, numpy.int64 | numpy.uint64)
    is_wide = is_whole and bits(site, operand) > _FLOAT_BITS and not _is_count(site, operand)
    return is_wide and not all(_forgives_rounding(site, use) for use in _uses(site, call))


def needs_digits(site: Site, number: ast.expr) -> bool:
    """Tell whether a float may be too narrow for this integer."""
    most = _FLOAT32_BITS if site.facts.is_tensor(number) else _FLOAT_BITS
    return bits(site, number) > most and not _is_count(site, number)


def _is_count(site: Site, node: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether it counts the elements of a mask."""
    match node:
        case ast.Name(name) if name not in seen and (given := sources(site, name)):
            return all(_is_count(site, each, seen | {name}) for each in given)
        case ast.Call(ast.Attribute(inner, "item" | "long"), []) | ast.Call(ast.Name("int"), [inner]):
            return _is_count(site, inner, seen)
    call = site.operation(node, "sum", "count_nonzero")
    return call is not None and site.facts.dtype(call.args[0]) == torch.bool


def _forgives_rounding(site: Site, use: ast.expr) -> bool:
    """Tell whether the original makes a float of the number here too, or only asks how large it is."""
    match parent := site.parents[use]:
        case ast.BinOp(left, op, right):
            return isinstance(op, ast.Div) or _is_float(site, right if left is use else left)
        case ast.AugAssign(_, op):
            return isinstance(op, ast.Div | ast.Mult)
        case ast.Compare(left, _, rights):
            return all(each is use or _is_small(site, each) or _is_float(site, each) for each in (left, *rights))
        case ast.Slice():
            return True
        case ast.keyword():
            parent = site.parents[parent]
    return isinstance(parent, ast.Call) and (_is_float(site, parent) or not shows_wrapping(site, use))
