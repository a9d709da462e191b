"""Tells where Python itself may raise on a number, which no operator shows."""

from __future__ import annotations

import ast
import math
from typing import Any

import torch

from autofix.observe.facts import Facts

Errors = tuple[type[Exception], ...]
OF_OPERATORS: Errors = (RuntimeError, IndexError, torch.linalg.LinAlgError)
OF_NUMBERS: Errors = (ZeroDivisionError, OverflowError, ValueError, KeyError, IndexError)
_NEVER_RAISE = (math.isnan, math.isinf, math.isfinite, math.isclose, math.tanh, math.atan, math.atan2, math.fabs)


def validates(node: ast.AST, facts: Facts) -> bool:
    """Tell whether it makes or uses a distribution, which checks values in eager mode and not in a program."""
    base = torch.distributions.Distribution
    match node:
        case ast.Call(ast.Attribute(owner, "log_prob")):
            return facts.is_a(owner, base)
        case ast.Call(callee):
            return isinstance(made := facts.resolve(callee), type) and issubclass(made, base)
    return False


def risk_of(node: ast.AST, facts: Facts, function: Any) -> tuple[Errors, list[ast.expr]]:
    """Return the errors that Python may raise here, and the numbers that decide whether it does."""
    match node:
        case ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), right) if not facts.is_tensor(node):
            return (ZeroDivisionError,), [right]
        case ast.AugAssign(_, ast.Div() | ast.FloorDiv() | ast.Mod(), right) if not facts.is_tensor(right):
            return (ZeroDivisionError,), [right]
        case ast.BinOp(left, ast.Pow(), right) if not facts.is_tensor(node):
            return (ZeroDivisionError, OverflowError), [left, right]
        case ast.BinOp(_, ast.LShift() | ast.RShift(), right) if not facts.is_tensor(node):
            return (ValueError,), [right]
        case ast.Call(ast.Attribute(items, "index"), [item]) if facts.is_a(items, list | tuple):
            return (ValueError,), [items, item]
        case ast.Call(callee, operands):
            found = facts.resolve(callee)
            if validates(node, facts):
                return (ValueError,), []
            if any(found is each for each in (int, round)):
                return (ValueError, OverflowError), [each for each in operands if not facts.is_integral(each)]
            is_math = getattr(found, "__module__", "") == "math" and found not in _NEVER_RAISE
            if is_math or found is divmod or found is pow:
                return (ZeroDivisionError, OverflowError, ValueError), operands
        case ast.Subscript(table, index, ast.Load()) if facts.is_a(table, dict | list | tuple):
            stores = (each for each in ast.walk(function) if isinstance(getattr(each, "ctx", None), ast.Store))
            # In a cache, a miss only costs time.
            if not any(isinstance(each, ast.Subscript) and ast.dump(each.value) == ast.dump(table) for each in stores):
                return (KeyError if facts.is_a(table, dict) else IndexError,), [index]
    return (), []
