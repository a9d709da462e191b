"""Finds after how many iterations a loop's test is sure to fail: from a comparison in it, or by running intervals."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from sympy import oo
from torch.fx import GraphModule
from torch.fx.node import map_arg

from autofix.padding.affine import ONE, Affine
from autofix.padding.graphs import Node, operator_name, subgraph

MOST_TRIED = 2048
Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)
COPIES = (
    "clone", "view", "alias", "squeeze", "unsqueeze", "detach", "_to_copy", "scalar_tensor", "_local_scalar_dense",
    "lift_fresh_copy",
)  # fmt: skip
"""Operators whose result holds the values of their first operand."""
ANDS = ("and_", "bitwise_and", "logical_and")


def _less(a: Interval, b: Interval) -> Interval:
    return a[1] < b[0], a[0] < b[1]


def _equal(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _negated(a: Interval) -> Interval:
    return _equal(a, (0, 0))


def _truth(a: Interval) -> Interval:
    return _negated(_negated(a))


def _chosen(flag: Interval, a: Interval, b: Interval) -> Interval:
    return a if flag[0] else b if not flag[1] else (min(a[0], b[0]), max(a[1], b[1]))


def _product(a: Interval, b: Interval) -> Interval:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _product,
    "where": _chosen,
    "sym_ite": _chosen,
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: _negated(_less(b, a)),
    "ge": lambda a, b: _negated(_less(a, b)),
    "eq": _equal,
    "ne": lambda a, b: _negated(_equal(a, b)),
    **dict.fromkeys(ANDS, lambda a, b: _chosen(_truth(a), _truth(b), (0, 0))),
    **dict.fromkeys(("or_", "bitwise_or", "logical_or"), lambda a, b: _chosen(_truth(a), (1, 1), _truth(b))),
    "sym_not": _negated,
    "bitwise_not": _negated,
    "logical_not": _negated,
    "where": _chosen,
    "sym_ite": _chosen,
}


def is_flag(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymBool | bool) or getattr(value, "dtype", None) == torch.bool


def is_whole(node: Node) -> bool:
    value = node.meta.get("val")
    is_tensor = isinstance(value, torch.Tensor)
    return not (value.is_floating_point() or value.is_complex()) if is_tensor else isinstance(value, torch.SymInt | int)


def _interval(value: Any) -> Interval:
    return value if isinstance(value, tuple) else (value, value) if isinstance(value, int) else ANY


def _result(graph: GraphModule, node: Node, args: Any) -> Any:
    name = operator_name(node)
    if name == "cond":
        sides = (_run(subgraph(graph, branch), list(map(_interval, args[3]))) for branch in node.args[1:3])
        return [_chosen(_truth(_interval(args[0])), *pair) for pair in zip(*sides)]
    if node.target is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if not is_flag(node) and not is_whole(node):
        return ANY
    if name == "sym_sum":
        return functools.reduce(_ARITHMETIC["add"], map(_interval, args[0]))
    table = _LOGIC if is_flag(node) else _ARITHMETIC
    if name in table and "alpha" not in node.kwargs:
        return table[name](*map(_interval, args))
    value = _interval(args[name in ("full", "full_like")]) if name in (*COPIES, "full", "full_like") else ANY
    return _truth(value) if is_flag(node) else value


def _run(graph: GraphModule, inputs: Sequence[Interval]) -> list[Interval]:
    values: dict[Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs))
    for node in graph.graph.nodes:
        if node.op == "call_function":
            values[node] = _result(graph, node, map_arg(node.args, values.get))
    outputs: Any = graph.graph.output_node().args[0]
    return [_interval(values.get(each, each)) for each in (outputs if isinstance(outputs, Sequence) else [outputs])]


def most_iterations(test: GraphModule, body: GraphModule, state: list[Interval], fixed: list[Interval]) -> int | None:
    """Return None if the test may still hold after MOST_TRIED iterations."""
    for count in range(MOST_TRIED + 1):
        if not _run(test, state + fixed)[0][1]:
            return count
        before, state = state, _run(body, state + fixed)
        if state == before:
            break
    return None


def interval_of(form: Affine) -> Interval:
    return float(form.low) if form.low.is_number else -math.inf, float(form.high) if form.high.is_number else math.inf


def is_count(value: Any) -> bool:
    return isinstance(value, torch.fx.Node) and is_whole(value)


def comparisons(test: Any) -> Iterator[tuple[Any, Any, int]]:
    """Yield `(a, b, slack)` for each `a < b + slack` of integers that holds whenever the test does."""
    test = test[0] if isinstance(test, Sequence) else test
    name = operator_name(test) if isinstance(test, torch.fx.Node) and is_flag(test) else ""
    if name in (*ANDS, *COPIES):
        for operand in test.all_input_nodes:
            yield from comparisons(operand)
    elif name in ("lt", "le", "gt", "ge") and all(isinstance(x, int) or is_count(x) for x in test.args):
        small, large = test.args if name[0] == "l" else test.args[::-1]
        yield small, large, int(name[1] == "e")


def least_step(gap: Affine, next_gap: Affine) -> sympy.Expr | None:
    """Return by how much each iteration closes the gap that a loop's test keeps above 0, unless it closes all of it."""
    closed = (gap + next_gap.times(-ONE)).low
    if type(closed).__name__ == "Min" and not gap.terms:
        closed = sympy.Min(*(each for each in closed.args if sympy.expand(each - gap.constant) != 0))
    return closed if closed.is_number and 1 <= closed < oo else None
