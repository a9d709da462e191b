"""Collects the numbers that a model compares with or divides by, so that the fuzzer can aim at them."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from autofix.source.files import FunctionId, read_source
from autofix.torch_private import is_batched

FEW = 16
HUGE = 1e30
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}
_THRESHOLD_CALLS = {
    "divmod", "range", "split", "chunk", "unfold", "min", "max", "clamp", "clamp_min", "clamp_max", "clip",
    "div", "remainder", "fmod", "gt", "ge", "lt", "le", "eq", "ne", "topk", "narrow", "full", "view", "reshape",
    "islice", "isin",
}  # fmt: skip


@dataclass
class Constants:
    thresholds: set[float] = field(default_factory=set)
    """Operands of comparisons, divisions, slices and their kin."""
    settings: set[float] = field(default_factory=set)
    """Other numbers held by the modules: kernels, strides, table sizes."""
    ids: set[int] = field(default_factory=set)
    """The entries of small integer buffers and of sets."""

    sentinels: set[float] = field(default_factory=set)
    """Huge floats that the code compares with, such as a no-data value. Values near them would only overflow."""
    indexed: set[str] = field(default_factory=set)
    """The names of the attributes that the code indexes with a computed value."""

    def read_frame(self, key: FunctionId, frame: FrameType) -> None:
        source = read_source(frame.f_code.co_filename)
        assert source is not None
        scopes = (frame.f_locals, frame.f_globals)
        self.indexed.update(_indexed(source.functions[key]))
        for operand in _operands(source.functions[key]):
            self.thresholds.update(_numbers(_value(operand, scopes)))
        for operand in _compared(source.functions[key]):
            self.sentinels.update(each for each in _numbers(_value(operand, scopes), math.inf) if abs(each) >= HUGE)

    def read_module(self, module: nn.Module) -> None:
        for part in module.modules():
            for name, value in vars(part).items():
                if not name.startswith("_"):
                    self.settings.update(_numbers(value))
            for value in (*part._buffers.values(), *vars(part).values()):
                if isinstance(value, torch.Tensor) and value.numel() <= FEW and not value.is_meta:
                    value = set(value.flatten().tolist())
                listed = value if isinstance(value, set | frozenset) else ()
                self.ids.update(each for each in itertools.islice(listed, FEW) if type(each) is int)

    def sizes(self) -> tuple[list[int], list[int]]:
        """The whole numbers among the thresholds, and among the settings."""
        first, second = (
            sorted({int(n) for n in numbers if n == int(n) and 2 <= n < 2**31})
            for numbers in (self.thresholds, self.settings - self.thresholds)
        )
        return first, second


@functools.lru_cache(maxsize=1024)
def _operands(function: ast.FunctionDef) -> list[ast.expr]:
    found: list[ast.expr] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Compare):
            found += [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
            found.append(node.right)
        elif isinstance(node, ast.Slice):
            found += [bound for bound in (node.lower, node.upper, node.step) if bound]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _THRESHOLD_CALLS:
            found += [*node.args, *(keyword.value for keyword in node.keywords)]
    return found


@functools.lru_cache(maxsize=1024)
def _compared(function: ast.FunctionDef) -> list[ast.expr]:
    found: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Compare(left, _, rights):
                found += [left, *rights]
            case ast.Call(ast.Attribute(_, "eq" | "ne" | "lt" | "le" | "gt" | "ge" | "isin" | "isclose"), operands):
                found += operands
    return found


@functools.lru_cache(maxsize=1024)
def _indexed(function: ast.FunctionDef) -> list[str]:
    found: list[str] = []
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ast.Attribute(_, name), ast.Name() | ast.Subscript() | ast.Call() | ast.BinOp()):
                found.append(name)
    return found


def _value(node: ast.expr, scopes: tuple[dict[str, Any], ...]) -> Any:
    """Evaluate names, stored attributes and arithmetic; never a call, which could have effects."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return next((scope[name] for scope in scopes if name in scope), None)
        case (
            ast.Call(ast.Attribute(ast.Attribute() as table, "size" | "numel"))
            | ast.Subscript(ast.Attribute(ast.Attribute() as table, "shape"))
            | ast.Call(ast.Name("len"), [ast.Attribute() as table])
        ):
            return list(getattr(_value(table, scopes), "shape", ()))  # the size of a stored table is a constant too
        case ast.Subscript(owner, ast.Constant(key)) | ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *_]):
            table = _value(owner, scopes)
            return dict.get(table, key) if isinstance(table, dict) else table if type(table) in (list, tuple) else None
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return [_value(item, scopes) for item in items]
        case ast.Attribute(owner, name):
            stored = getattr(holder := _value(owner, scopes), "__dict__", {})
            members = (stored.get(kind, {}) for kind in ("_modules", "_buffers", "_parameters"))
            return next((each[name] for each in (stored, *members, vars(type(holder))) if name in each), None)
        case ast.UnaryOp(ast.USub(), operand):
            return [sign * n for n in _numbers(_value(operand, scopes), math.inf) for sign in (1, -1)]
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            a, b = _value(left, scopes), _value(right, scopes)
            if isinstance(a, int | float) and isinstance(b, int | float):
                try:
                    return _ARITHMETIC[type(op)](a, b)
                except (ArithmeticError, ValueError):
                    return None
            return [a, b]
    return None


def _numbers(value: Any, limit: float = HUGE) -> Iterator[float]:
    if isinstance(value, tuple | list | set | frozenset | dict) and len(value) <= FEW:
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if not isinstance(item, tuple | list | dict):
                yield from _numbers(item, limit)
    elif isinstance(value, torch.Tensor) and value.dim() == 0 and not value.is_complex() and not value.is_meta:
        yield from () if is_batched(value) else _numbers(value.item(), limit)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < limit:
        # A larger integer in a variable is most likely one that the fuzzer drew.
        yield from [value] * (isinstance(value, float) or abs(value) <= 2**32)
