"""Maxima that follow from what a program does with a size after it has made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import sympy
from sympy import oo
from torch.fx import GraphModule

from autofix.padding.graphs import Node, expression, operator_name, shape_of
from autofix.torch_private import is_unbacked


def later_limits(
    graph: GraphModule, most_of: Callable[[sympy.Expr], sympy.Expr]
) -> Iterator[tuple[sympy.Symbol, sympy.Expr]]:
    """Yield the maxima beyond which the model itself would raise: in a check, a broadcast or a lookup."""
    for node in graph.graph.nodes:
        name, pairs = operator_name(node), []
        if name == "_assert_scalar" and isinstance(test := expression(node.args[0]), sympy.Rel):
            sides = [(test.lhs, test.rhs), (test.rhs, test.lhs)]
            pairs = {"==": sides, "<=": sides[:1], "<": sides[:1], "!=": []}.get(test.rel_op, sides[1:])
        elif name == "slice":
            pairs = list(zip(shape_of(node), shape_of(node.args[0])))
        elif name in ("embedding", "index_select", "index"):
            indices = enumerate(node.args[1]) if name == "index" else [(0, node.args[1])]
            indices = [node.args[1:3]] if name == "index_select" else indices
            ranges = [(dim, end) for dim, index in indices if (end := _end_of_range(index)) is not None]
            pairs = [(end, shape_of(node.args[0])[dim]) for dim, end in ranges]
        for size, limit in pairs:
            if (most := most_of(limit)) != oo:
                yield from _solved(size, most)


def _end_of_range(index: Node) -> sympy.Expr | None:
    """Return `n` if the index holds all of `arange(n)`."""
    while index is not None and operator_name(index) in ("view", "unsqueeze", "clone", "_to_copy"):
        index = index.args[0]
    if index is None or operator_name(index) != "arange":
        return None
    return shape_of(index)[0] if len(index.args) == 1 or index.args[::2] in ((0,), (0, 1)) else None


def _solved(size: sympy.Expr, most: sympy.Expr) -> Iterator[tuple[sympy.Symbol, sympy.Expr]]:
    """Yield the maximum that `size <= most` gives a symbol, if `size` rises with just that one."""
    (constant, rest), (factor, term) = size.as_coeff_Add(), size.as_coeff_Mul()
    if size.is_Symbol and is_unbacked(size):
        yield size, most
    elif size.is_Add and constant != 0:
        yield from _solved(rest, most - constant)
    elif size.is_Mul and factor > 1:
        yield from _solved(term, most / factor)
    elif type(size).__name__ == "FloorDiv" and size.args[1].is_number and size.args[1] > 0:
        yield from _solved(size.args[0], sympy.expand((most + 1) * size.args[1] - 1))
