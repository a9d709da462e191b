"""Derives, with sympy, an upper bound for each data-dependent size and each loop from the input shapes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from sympy import oo
from torch.fx import GraphModule

from autofix.padding import trips
from autofix.padding.affine import (
    ONE,
    ZERO,
    Affine,
    at_most,
    either,
    larger,
    lies_within,
    one_of,
    rounded_down,
    tighter,
    unknown,
)
from autofix.padding.graphs import (
    Node,
    expression,
    new_symbols,
    operator_name,
    outlasts_its_line,
    shape_of,
    subgraph,
)
from autofix.padding.later_uses import later_limits
from autofix.padding.ranges import Ranges
from autofix.torch_private import is_unbacked, upper_end


class Bounds(Ranges):
    def __init__(self, ranges: Mapping[sympy.Symbol, Any], given: Callable[[Node], int | None]) -> None:
        super().__init__()
        self._declared, self._given = ranges, given
        self._limits: dict[sympy.Symbol, sympy.Expr] = {}
        """The maxima that follow from later uses."""
        self.origins: dict[sympy.Symbol, Node] = {}
        self.iterations: dict[Node, sympy.Expr] = {}
        """The most that each `while_loop` runs."""

    def with_slack(self) -> Bounds:
        """Return bounds that export can take for at least 2. It would guard against one such as `n // 8` being 1."""
        loose = copy.copy(self)
        loose._symbols = dict(self._symbols)
        for symbol, (low, high) in self._symbols.items():
            least = high.xreplace(dict.fromkeys(high.free_symbols, sympy.Integer(2)))
            if symbol.is_integer and high.free_symbols and least.is_Integer and least < 2:
                loose._symbols[symbol] = low, high + 2 - least
        return loose if loose._symbols != self._symbols else self

    def declared_most(self, bound: sympy.Expr) -> int | None:
        """Return the most that an expression over input sizes can be within their declared ranges."""
        ranges = {symbol: self._declared.get(symbol) for symbol in bound.free_symbols}
        if bound.is_infinite or any(each is None or each.upper > 2**40 for each in ranges.values()):
            return None
        return int(upper_end(bound, {symbol: (0, each.upper) for symbol, each in ranges.items() if each is not None}))

    def at_maxima(self, bound: sympy.Expr, maxima: Collection[sympy.Symbol]) -> sympy.Expr:
        """Return a bound without these input sizes. It need not be largest where they are, as `-n % 8` is not."""
        terms = sympy.Add.make_args(bound)
        known = [term for term in terms if term.free_symbols and term.free_symbols <= {*maxima}]
        most = self.declared_most(sympy.Add(*known)) if known else None
        return bound if most is None else sympy.Add(most, *(term for term in terms if term not in known))

    def derive(self, graph: GraphModule, inputs: Sequence[Affine]) -> None:
        """Analyse the whole program, and again for as long as later uses bound sizes that had no bound."""
        self._analyse(graph, inputs)
        while found := {
            s: most for s, most in later_limits(graph, self.most) if self.most(s) == oo and s not in self._limits
        }:
            self._limits |= found
            self._symbols, self._numbers = {}, {}
            self._analyse(graph, inputs)

    def _analyse(self, graph: GraphModule, inputs: Iterable[Affine]) -> list[Affine]:
        self._forms |= zip(graph.graph.find_nodes(op="placeholder"), inputs)
        for node in graph.graph.nodes:
            if node.op == "call_function":
                self._size_results(graph, node)
                self._forms[node] = self._result(node)
        outputs: Any = graph.graph.output_node().args[0]
        return [self._form(each) for each in (outputs if isinstance(outputs, Sequence) else [outputs])]

    def _on_trial(self, graph: GraphModule, inputs: Iterable[Affine], nodes: Sequence[Any] = ()) -> list[Affine]:
        """Return the forms of the outputs or of these nodes, and forget the bounds that this gave."""
        known = dict(self._symbols), dict(self._numbers)
        outputs = self._analyse(graph, inputs)
        forms = list(map(self._form, nodes)) or outputs
        self._symbols, self._numbers = known
        return forms

    def _most_iterations(self, graph: GraphModule, node: Node) -> sympy.Expr:
        test, body = (subgraph(graph, each) for each in node.args[:2])
        start, fixed = (list(map(self._form, each)) for each in node.args[2:4])
        if (given := self._given(node)) is not None:
            return sympy.Integer(given)
        # With a counter as a symbol, the bounds of the sizes that depend on it are in its terms.
        symbolic = [
            Affine(sympy.Dummy(integer=True)) if trips.is_count(each) and not shape_of(each) else None
            for each in (*node.args[2], *node.args[3])
        ]
        before = [form or unknown() for form in symbolic[: len(start)]]
        others = [form or own for form, own in zip(symbolic[len(start) :], fixed)]
        most = oo
        for given_forms in (fixed, others):
            after = self._on_trial(body, before + given_forms)
            for small, large, slack in trips.comparisons(test.graph.output_node().args[0]):
                states = start + fixed, before + given_forms, after + given_forms
                sides = (self._on_trial(test, state, (large, small)) for state in states)
                first, gap, next_gap = (high + low.times(-ONE) + Affine(sympy.Integer(slack)) for high, low in sides)
                if (step := trips.least_step(gap, next_gap)) and first.high != oo:
                    most = tighter(rounded_down((first.high + step - 1) / step), most)
            if most != oo:
                break
        if most == oo:
            intervals = [[trips.interval_of(form) for form in each] for each in (start, fixed)]
            most = oo if (count := trips.most_iterations(test, body, *intervals)) is None else sympy.Integer(count)
        return most

    def _iterated(self, body: GraphModule, carried: Sequence[Node], others: list[Affine], most: Any) -> list[Affine]:
        """Return forms that hold for the state in every iteration, and then for the rows that the body gives."""
        start = [self._form(each) if trips.is_whole(each) else unknown() for each in carried]
        before = [unknown() for _ in start]
        forms, sums = [either([form]) for form in start], set()
        for index, (old, new) in enumerate(zip(before, self._on_trial(body, before + others))):
            step = new + old.times(-ONE)
            if step.high != oo:
                low = start[index].low if at_most(ZERO, step.low) else -oo
                growth = larger(step.high, ZERO)
                forms[index] = unknown(low, start[index].high + (sympy.expand(growth * most) if growth != 0 else 0))
                sums.add(index)
        for widening in range(len(forms) + 2):
            results = self._on_trial(body, forms + others)
            loose = [at for at, form in enumerate(forms) if at not in sums and not lies_within(results[at], form)]
            for at in loose:
                forms[at] = unknown() if widening else either([forms[at], results[at]])
            if not loose:
                break
        return [*forms, *(either([row]) for row in self._analyse(body, forms + others)[len(forms) :])]

    def _size_results(self, graph: GraphModule, node: Node) -> None:
        name, ranges = operator_name(node), {}
        if name == "cond":
            branches = [subgraph(graph, each) for each in node.args[1:3]]
            sides = [self._analyse(branch, map(self._form, node.args[3])) for branch in branches]
            self._parts[node] = list(map(one_of, zip(*sides)))
            outputs = [branch.graph.output_node().args[0] for branch in branches]
            for value, form, *results in zip(node.meta["val"], self._parts[node], *outputs):
                for size, *sizes in zip(shape_of(value), *map(shape_of, results)):
                    ranges[size] = ZERO, larger(*map(self.most, sizes))
                ranges |= {expression(value): (form.low, form.high)} if isinstance(value, torch.SymInt) else {}
        elif name == "while_loop":
            most = self.iterations[node] = self._most_iterations(graph, node)
            fixed = list(map(self._form, node.args[3]))
            self._parts[node] = self._iterated(subgraph(graph, node.args[1]), node.args[2], fixed, most)
            self._analyse(subgraph(graph, node.args[0]), self._parts[node] + fixed)
        elif name == "scan":
            others = [*(either([self._form(each)]) for each in node.args[2]), *map(self._form, node.args[3])]
            most = self.most(shape_of(node.args[2][0])[0])
            self._parts[node] = self._iterated(subgraph(graph, node.args[0]), node.args[1], others, most)
        elif name == "_local_scalar_dense":
            form = self._form(node.args[0])
            ranges = dict.fromkeys(new_symbols(node), (form.low, form.high))
            if not any(key.total is not None or key.steps for key in form.terms) and trips.is_whole(node):
                self._numbers |= {symbol: form for symbol in ranges if symbol not in self._symbols}
        elif new_symbols(node) - self._symbols.keys():
            ranges = dict.fromkeys(new_symbols(node), (ZERO, self._largest_result(node)))
        for symbol, (low, high) in ranges.items():
            if symbol.is_Symbol and is_unbacked(symbol) and symbol not in self._symbols:
                self._symbols[symbol], self.origins[symbol] = self._narrowed(symbol, low, high, node), node

    def _narrowed(self, symbol: sympy.Symbol, low: Any, high: Any, node: Node) -> tuple[sympy.Expr, sympy.Expr]:
        """Return the range that is left by export's own checks, later uses and the maximum that the user gave."""
        if (declared := self._declared.get(symbol)) is not None and symbol.is_integer:
            low = sympy.Integer(declared.lower) if declared.lower >= 0 else low
            high = sympy.Integer(declared.upper) if declared.upper < 2**40 and high == oo else high
        high = self._limits.get(symbol, high)
        given = self._given(node) if high == oo or outlasts_its_line(symbol, node) else None
        high = sympy.Integer(given) if given is not None and not (high.is_number and high <= given) else high
        return low, rounded_down(high) if symbol.is_integer else high

    def _largest_result(self, node: Node) -> sympy.Expr:
        name, arguments = operator_name(node), node.args
        if name == "repeat_interleave":
            return self._total(arguments[0])
        if name == "bincount":
            least = self._form(arguments[2] if len(arguments) > 2 else node.kwargs.get("minlength", 0))
            return larger(self._form(arguments[0]).high + 1, least.high)
        if name == "slice":
            return self._longest_slice(*arguments)
        masks = [each for each in arguments[1] if each is not None] if name == "index" else arguments[:1]
        is_selection = name in ("nonzero", "index", "masked_select", "_unique2", "unique_consecutive")
        most, form = self._count(masks[0]) if is_selection else oo, self._form(masks[0] if masks else None)
        if name == "_unique2" and trips.is_whole(arguments[0]) and (span := form.high - form.low).is_Integer:
            return tighter(most, span + 1)
        return most

    def _longest_slice(self, source: Node, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
        most, first, last = self.most(shape_of(source)[dim]), self._form(start or 0), self._form(stop)
        if stop is None or not at_most(ZERO, last.low):
            return tighter(most, -first.low) if at_most(first.high, -ONE) else most
        span = (last + first.times(-ONE)).high if at_most(ZERO, first.low) else last.high
        span = span if at_most(ZERO, span) else last.high
        return tighter(span, most) if span.free_symbols else tighter(most, span)
