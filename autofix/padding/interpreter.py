"""Runs an exported graph on padded tensors, by the table."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from autofix.padding import moves, orders, statistics, table
from autofix.padding.graphs import CannotPad, Node, expression, is_dynamic, new_symbols, operator_name, subgraph
from autofix.padding.loops import Loops, positions
from autofix.padding.needs import meets_padding
from autofix.padding.sizes import Padded, Sizes
from autofix.torch_private import is_unbacked, named_arguments, unreplaced

__all__ = ["Interpreter", "Rows", "orders", "statistics"]  # importing those two adds their rules to the table

_NO_RESULT = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_INDEXING = (moves.lookup, moves.index, moves.put, moves.scatter)


@dataclass(frozen=True)
class Rows:
    """A part of the items of a list that has one for each row."""

    data: torch.Tensor
    shapes: torch.Tensor
    """For each row: the true number of rows, and then the item's true shape."""


class Interpreter:
    def __init__(self, sizes: Sizes, loops: Loops, may_be_idle: bool = False) -> None:
        """`may_be_idle` is for the body of a loop, which also runs past the loop's true end."""
        self._sizes, self._loops, self._may_be_idle = sizes, loops, may_be_idle
        self._taken: list[torch.Tensor] = []
        """The predicates of the branches being run."""
        self._checked: set[sympy.Basic] = set()

    def run(self, graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs))
        for_each_row = _depending_on_the_row(graph)
        self._evaluate(graph, (node for node in graph.graph.nodes if node not in for_each_row), values)
        if for_each_row:
            self._rows(graph, list(for_each_row), values)
        if lost := [node for node in graph.graph.output_node().all_input_nodes if node not in values]:
            raise CannotPad(lost[0], "the loop over the rows changes more than its list")
        results = map_arg(graph.graph.output_node().args[0], values.__getitem__)
        return list(results) if isinstance(results, Sequence) else [results]

    def _evaluate(self, graph: GraphModule, nodes: Iterable[Node], values: dict[Node, Any]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                values[node] = subgraph(graph, node)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    values[node] = self._call(node, args, kwargs)
                except CannotPad as refusal:
                    raise CannotPad(refusal.node or node, str(refusal)) from None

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
        if name == "row_item":
            return args[0]
        control: Any = {"cond": self._branches, "scan": self._scan, "while_loop": self._while}.get(name)
        return self._labelled(node.meta["val"], control(node, *args) if control else self._operate(node, args, kwargs))

    def _operate(self, node: Node, args: Any, kwargs: Any) -> Any:
        name = operator_name(node)
        if not hasattr(node.target, "overloadpacket"):
            raise CannotPad(node, f"`{name}` has no padded form")
        call = table.Call(node, self._sizes, named_arguments(node.target, args, kwargs))
        rule = table.rule_for(node)
        # A branch that is not taken runs too, on indices that may be out of range.
        may_stray = (self._taken or self._may_be_idle) and rule in (*_INDEXING, table.elementwise)
        if not may_stray and not meets_padding(node, self._sizes.read):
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

    def _flag(self, value: Any) -> torch.Tensor:
        if not isinstance(value, Padded):
            return self._sizes.true(sympy.sympify(value))
        return value.data.reshape(()) if value.data.dtype == torch.bool else value.data.reshape(()) != 0

    def _branches(
        self, node: Node, predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any
    ) -> list[Any]:
        """Run both branches, and let `where` keep one."""
        sizes, flag, sides = self._sizes, self._flag(predicate), []
        for branch, taken in ((if_true, flag), (if_false, ~flag)):
            self._taken.append(taken)
            sides.append(self.run(branch, operands))
            self._taken.pop()
        results: list[Any] = []
        for traced, first, second in zip(node.meta["val"], *sides):
            if not isinstance(first, Padded):
                a, b = (sizes.true(sympy.sympify(number)) for number in (first, second))
                sizes.bind(sizes.read(expression(traced)), torch.where(flag, a, b))
                results.append(None)
                continue
            shape = sizes.shape_of(traced)
            for size, a, b in zip(shape, first.shape, second.shape):
                sizes.bind(size, torch.where(flag, sizes.true(a), sizes.true(b)))
            results.append(table.chosen(flag, sizes.fit(first.data, shape), sizes.fit(second.data, shape)))
        return results

    def _in_body(self, sizes: Sizes) -> Interpreter:
        return Interpreter(sizes, self._loops, may_be_idle=True)

    def _require_each(self, flags: torch.Tensor, runs: list[torch.Tensor]) -> None:
        """Require that the checks of each true iteration held."""
        self._require(table.all_of(flags | ~runs[0] if runs else flags))

    def _scan(self, node: Node, body: GraphModule, state: Any, rows: Any, fixed: Any) -> list[torch.Tensor]:
        length = rows[0].shape[0]
        count = self._loops.count(node, self._sizes, length)
        places, *runs = positions(self._sizes, count, length)

        def step(sizes: Sizes, before: list[Any], row: list[Any], fixed: Any) -> list[torch.Tensor]:
            given = [*_like(state, before), *(Padded(data, each.shape[1:]) for data, each in zip(row, rows))]
            results = self._in_body(sizes).run(body, [*given, *fixed])
            after = [sizes.fit(new.data, old.shape) for new, old in zip(results, state)]
            after = [table.chosen(row[-1], new, old) for new, old in zip(after, before)] if runs else after
            return [*after, sizes.all_hold(), *(each.data for each in results[len(state) :])]

        scanned = [self._sizes.take(each.data, 0, places) if runs else each.data for each in rows]
        start = [each.data for each in state]
        results = self._loops.scan(node, _work(body), self._sizes, step, start, scanned + runs, fixed)
        self._require_each(results.pop(len(state)), runs)
        return results

    def _while(self, node: Node, test: GraphModule, body: GraphModule, state: Any, fixed: Any) -> list[torch.Tensor]:
        if not all(isinstance(each, Padded) for each in state):
            raise CannotPad(node, "a loop that carries a Python number has no padded form; carry a tensor")
        most = self._sizes.read(self._sizes.bounds.iterations[node])

        def step(sizes: Sizes, before: list[Any], row: list[Any], fixed: Any) -> list[torch.Tensor]:
            (runs, held, *values), inner = before, self._in_body(sizes)
            results = inner.run(body, [*_like(state, values), *fixed])
            after = [sizes.fit(new.data, old.shape) for new, old in zip(results, state)]
            goes_on = inner._flag(inner.run(test, [*_like(state, after), *fixed])[0])
            held = held & (sizes.all_hold() | ~runs)
            after = [table.chosen(runs, new, old) for new, old in zip(after, values)] if row else after
            return [runs & goes_on & held, held, *after, *row]

        # The test runs again inside the body, where its symbols have other values.
        sizes, first = self._sizes, self._sizes.inside_loop(self._sizes.known())
        tester = self._in_body(first)
        runs = tester._flag(tester.run(test, [*state, *fixed])[0])
        for taken in self._taken:
            runs = runs & taken
        start = [runs, first.all_hold(), *(each.data for each in state)]
        if most.is_infinite:
            results = self._loops.while_true(node, sizes, step, start, fixed)
        else:
            places = torch.arange(self._loops.count(node, sizes, sizes.loosened(most)), device=sizes.device)
            results = self._loops.scan(node, _work(test, body), sizes, step, start, [places], fixed)
        self._require(results[1] & ~results[0])
        return results[2:]

    def _rows(self, graph: GraphModule, nodes: list[Node], values: dict[Node, Any]) -> None:
        """Run the nodes that make one row's item for every row, and put the stacked items among the `values`."""
        row, *rest = nodes
        items = [node for node in rest if operator_name(node) == "row_item"]
        used = list({each: None for node in rest for each in node.all_input_nodes if each in values})
        length = sympy.sympify(map_arg(row.args[0], values.__getitem__))
        places, *runs = positions(self._sizes, self._loops.count(row, self._sizes, length), length)

        def step(sizes: Sizes, before: list[Any], place: list[Any], fixed: Any) -> list[torch.Tensor]:
            own = {**dict(zip(used, fixed)), row: Padded(place[0], [])}
            self._in_body(sizes)._evaluate(graph, rest, own)
            shapes = [torch.stack([place[1], *map(sizes.true, own[item].shape)]) for item in items]
            return [*before, sizes.all_hold(), *(own[item].data for item in items), *shapes]

        rows, fixed = [places, self._sizes.true(length).expand(places.shape)], [values[each] for each in used]
        _, flags, *parts = self._loops.scan(row, len(nodes), self._sizes, step, [places.new_zeros(())], rows, fixed)
        self._require_each(flags, runs)
        values.update(zip(items, map(Rows, parts, parts[len(items) :])))


def _like(values: Sequence[Padded], data: Sequence[torch.Tensor]) -> list[Padded]:
    return [Padded(tensor, value.shape) for value, tensor in zip(values, data)]


def _work(*graphs: GraphModule) -> int:
    return sum(len(each.graph.nodes) for graph in graphs for each in graph.modules() if isinstance(each, GraphModule))


def _depending_on_the_row(graph: GraphModule) -> dict[Node, None]:
    """Return the nodes that make the item of one row, in order. The first is the row's number."""
    found: dict[Node, None] = {}
    for node in (each for each in graph.graph.nodes if each.op == "call_function"):
        if operator_name(node) == "each_row" and found:
            raise CannotPad(node, "a second list with one item for each row has no padded form")
        if operator_name(node) in ("each_row", "row_item") or any(each in found for each in node.all_input_nodes):
            found[node] = None
    return found
