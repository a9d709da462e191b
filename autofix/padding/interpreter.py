"""Runs an exported graph on padded tensors, by the table."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from autofix.padding import moves, table
from autofix.padding.graphs import (
    CannotPad,
    Node,
    expression,
    is_dynamic,
    new_symbols,
    operator_name,
)
from autofix.padding.needs import meets_padding
from autofix.padding.sizes import Padded, Sizes
from autofix.torch_private import is_unbacked, named_arguments, unreplaced

_NO_RESULT = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_INDEXING = (moves.lookup, moves.index, moves.put, moves.scatter)


class Interpreter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._taken: list[torch.Tensor] = []
        """The predicates of the branches being run."""
        self._checked: set[sympy.Basic] = set()

    def run(self, graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs))
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    values[node] = self._call(node, args, kwargs)
                except CannotPad as refusal:
                    raise CannotPad(refusal.node or node, str(refusal)) from None
        return list(map_arg(graph.graph.output_node().args[0], values.__getitem__))  # type: ignore[arg-type]

    def _require(self, flag: torch.Tensor) -> None:
        for taken in self._taken:
            flag = flag | ~taken
        self._sizes.holds.append(flag)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        name, sizes = operator_name(node), self._sizes
        if name == "_local_scalar_dense":
            for symbol in new_symbols(node):
                sizes.bind(symbol, args[0].data)
        elif name == "_assert_scalar":
            # Most back ends drop checks, so a failed one shows in `shapes` instead.
            condition = unreplaced(node.args[0].meta["val"]) if isinstance(node.args[0], torch.fx.Node) else None
            if is_dynamic(condition := sizes.read(condition)) and sizes.knows(condition):
                self._require(sizes.true(condition))
            return None
        elif name == "_assert_async":
            self._require(args[0].data.reshape(()) != 0)
        if name in _NO_RESULT or name == "_assert_async":
            return None
        if (number := expression(node)) is not None:
            return sizes.read(number)
        if node.target is operator.getitem:
            return args[0][args[1]]
        return self._labelled(
            node.meta["val"], self._branches(node, *args) if name == "cond" else self._operate(node, args, kwargs)
        )

    def _operate(self, node: Node, args: Any, kwargs: Any) -> Any:
        name = operator_name(node)
        if not hasattr(node.target, "overloadpacket"):
            raise CannotPad(node, f"`{name}` has no padded form")
        call = table.Call(node, self._sizes, named_arguments(node.target, args, kwargs))
        rule = table.rule_for(node)
        # The side of a branch that is not taken runs too, on indices that may be out of range.
        if not meets_padding(node, self._sizes.read) and not (self._taken and rule in (*_INDEXING, table.elementwise)):
            return call.run()
        if rule is None:
            raise CannotPad(node, f"`{name}` is not in the table of padded operations")
        return rule(call)

    def _labelled(self, traced: Any, data: Any) -> Any:
        if isinstance(traced, tuple | list):
            return [self._labelled(*pair) for pair in zip(traced, data)]
        if not isinstance(traced, torch.Tensor):
            return self._sizes.read(expression(traced))
        shape, sizes = self._sizes.shape_of(traced), self._sizes
        for size in shape:
            if any(map(is_unbacked, size.free_symbols)) and size not in self._checked:
                self._checked |= set() if self._taken else {size}
                self._require(sizes.true(size) <= torch.full((), sizes.padded(size), device=sizes.device))
        return Padded(sizes.fit(data, shape), shape)

    def _branches(
        self, node: Node, predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any
    ) -> list[Any]:
        """Both sides run, and `where` keeps one."""
        sizes = self._sizes
        flag = (
            predicate.data.reshape(()) != 0 if isinstance(predicate, Padded) else sizes.true(sympy.sympify(predicate))
        )
        sides = []
        for branch, taken in ((if_true, flag), (if_false, ~flag)):
            self._taken.append(taken)
            sides.append(self.run(branch, operands))
            self._taken.pop()
        results = []
        for traced, first, second in zip(node.meta["val"], *sides):
            if not isinstance(first, Padded):
                raise CannotPad(node, "a branch that returns a number has no padded form")
            shape = sizes.shape_of(traced)
            for size, a, b in zip(shape, first.shape, second.shape):
                sizes.bind(size, torch.where(flag, sizes.true(a), sizes.true(b)))
            results.append(torch.where(flag, sizes.fit(first.data, shape), sizes.fit(second.data, shape)))
        return results
