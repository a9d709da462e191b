"""Derives, with sympy, an upper bound for each data-dependent size and each loop from the input shapes."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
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
    Unknown,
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
    CannotPad,
    Node,
    expression,
    new_symbols,
    operator_name,
    outlasts_its_line,
    shape_of,
    subgraph,
)
from autofix.padding.later_uses import later_limits
from autofix.padding.numbers import evaluate
from autofix.torch_private import is_unbacked, named_arguments, upper_end

_ALONG_AN_AXIS = ("max", "min", "sort", "topk", "cummax", "cummin", "kthvalue", "mode")
_GIVE_INDICES = (*_ALONG_AN_AXIS, "median", "nanmedian", "_unique2", "unique_consecutive")
"""Their later results are indices into their input, or counts of its elements."""


class Bounds:
    def __init__(self, ranges: Mapping[sympy.Symbol, Any], given: Callable[[Node], int | None]) -> None:
        self._declared, self._given = ranges, given
        self._symbols: dict[sympy.Symbol, tuple[sympy.Expr, sympy.Expr]] = {}
        self._forms: dict[Node, Affine] = {}
        self._parts: dict[Node, list[Affine]] = {}
        """The forms of the results of a branch or loop."""
        self._numbers: dict[sympy.Symbol, Affine] = {}
        """The form of each number that was read from a tensor."""
        self._limits: dict[sympy.Symbol, sympy.Expr] = {}
        """The maxima that follow from later uses."""
        self.origins: dict[sympy.Symbol, Node] = {}
        self.iterations: dict[Node, sympy.Expr] = {}
        """The most that each `while_loop` runs."""

    def of(self, size: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        """The least and the most that a traced size can be, over input sizes alone."""
        if not any(map(is_unbacked, size.free_symbols)):
            return size, size
        if size.is_Symbol:
            return self._symbols.get(size, (-oo, oo))
        name, parts = type(size).__name__, [self.of(part) for part in size.args]
        lows, highs = [low for low, _ in parts], [high for _, high in parts]
        if size.is_Add:
            return -oo if -oo in lows else sum(lows), oo if oo in highs else sum(highs)
        if size.is_Mul and size.args[0].is_negative:
            low, high = self.of(-size)
            return -high, -low
        if name in ("Max", "Min"):
            return ZERO if all(at_most(ZERO, low) for low in lows) or (
                name == "Max" and ZERO in lows
            ) else -oo, functools.reduce(larger if name == "Max" else tighter, highs)
        if name in ("Mod", "PythonMod"):
            return ZERO, highs[1] - 1
        if name in ("FloorDiv", "CleanDiv") and size.args[1].is_number:
            return tuple(end if end.is_infinite else type(size)(end, size.args[1]) for end in parts[0])
        if name in ("FloorDiv", "CleanDiv") and at_most(ZERO, lows[0]):  # such as the `-1` of a reshape
            constant = _constant_value(exact) if (exact := self._exactly(size)) is not None else None
            return ZERO, highs[0] if constant is None else constant
        if (size.is_Mul or size.is_Pow) and all(at_most(ZERO, low) for low in lows):
            return size.func(*lows), oo if oo in highs else size.func(*highs)
        return -oo, oo

    def _exactly(self, size: sympy.Expr) -> sympy.Expr | None:
        """Return the size over input sizes, if its numbers only passed through tensors."""
        read = {symbol: self._numbers.get(symbol) for symbol in filter(is_unbacked, size.free_symbols)}
        values = {symbol: form.constant for symbol, form in read.items() if form and not form.terms}
        return size.xreplace(values) if len(values) == len(read) else None

    def with_slack(self) -> Bounds:
        """Return bounds that export can take for at least 2. It would guard against one such as `n // 8` being 1."""
        loose = copy.copy(self)
        loose._symbols = dict(self._symbols)
        for symbol, (low, high) in self._symbols.items():
            least = high.xreplace(dict.fromkeys(high.free_symbols, sympy.Integer(2)))
            if symbol.is_integer and high.free_symbols and least.is_Integer and least < 2:
                loose._symbols[symbol] = low, high + 2 - least
        return loose if loose._symbols != self._symbols else self

    def most(self, size: sympy.Expr) -> sympy.Expr:
        return self.of(size)[1]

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

    def _count(self, node: Any) -> sympy.Expr:
        return self.most(sympy.Mul(*shape_of(node)))

    def _form(self, value: Any) -> Affine:
        if isinstance(value, bool | int | float):
            return Affine(sympy.nsimplify(float(value), rational=True)) if abs(value) < 2**62 else unknown()
        if not isinstance(value, torch.fx.Node):
            return unknown()
        size = expression(value)
        if isinstance(size, sympy.Expr):
            return self._number(size)
        return self._forms.get(value) or unknown()

    def _number(self, size: sympy.Expr) -> Affine:
        """Follow sums of numbers back to the tensors that they were read from."""
        (low, high), (factor, rest) = self.of(size), size.as_coeff_Mul()
        if low == high:
            return Affine(low)
        if (exact := self._exactly(size)) is not None:
            return Affine(exact)
        form = self._numbers.get(size)
        if size.is_Add or (size.is_Mul and factor != 1):
            parts = map(self._number, size.args) if size.is_Add else [self._number(rest).times(factor)]
            form = functools.reduce(operator.add, parts)
        if form is None or not (at_most(form.high, high) or at_most(form.high, high + 1)):
            return unknown(low, high)
        return replace(form, least=larger(form.low, low) if at_most(form.low, low) else form.least)

    def _total(self, node: Any) -> sympy.Expr:
        """A bound on the sum of a tensor's elements."""
        form, count = self._form(node), self._count(node)
        least = self.of(sympy.Mul(*shape_of(node)))[0]
        summed = {key: value for key, value in form.terms.items() if value > 0 and key.total is not None}
        rest = Affine(form.constant, {key: value for key, value in form.terms.items() if key not in summed}).high
        if rest == oo or count == oo:
            return oo
        share = rest * (least if rest.is_negative else count) if rest != 0 else ZERO
        return sympy.expand(share + sum(value * key.total for key, value in summed.items()))

    def _operand(self, value: Any, node: Node) -> Affine:
        """Broadcasting repeats elements, so their total no longer holds."""
        form = self._form(value)
        is_broadcast = (
            isinstance(value, torch.fx.Node) and expression(value) is None and shape_of(value) != shape_of(node)
        )
        return either([form]) if is_broadcast and form.terms else form

    def _result(self, node: Node) -> Affine:
        value, name = node.meta.get("val"), operator_name(node)
        if not isinstance(value, torch.Tensor):
            return self._form(node.args[0]) if name in ("max", "min", "sort", "topk", "_unique2") else unknown()
        if node.target is operator.getitem and node.args[0] in self._parts:
            return self._parts[node.args[0]][node.args[1]]
        if node.target is operator.getitem and operator_name(node.args[0]).startswith(("split", "unbind")):
            return either([self._form(node.args[0].args[0])])
        if node.target is operator.getitem and node.args[1] and operator_name(node.args[0]) in _GIVE_INDICES:
            sources = [each for each in node.args[0].all_input_nodes if shape_of(each)][:1]
            dim = _axis_of_indices(node.args[0])
            return unknown(0, self._count(sources[0]) if dim is None else self.most(shape_of(sources[0])[dim]) - 1)
        if value.dtype == torch.bool:
            return unknown(0, 1)
        form = self._arithmetic(name, node) or self._rearranged(name, node) or unknown()
        return unknown() if form.constant.has(sympy.nan) else form

    def _arithmetic(self, name: str, node: Node) -> Affine | None:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and name not in ("_to_copy", "floor_divide"):
            return None
        first, second, third, *_ = (*(self._operand(each, node) for each in node.args), None, None)
        assert first is not None
        if name in ("clone", "_to_copy"):
            is_truncated = node.args[0].meta["val"].is_floating_point() and not node.meta["val"].is_floating_point()
            is_whole = operator_name(node.args[0]) in ("ceil", "floor", "round")
            return first + unknown(-1, 0 if at_most(ZERO, first.low) else 1) if is_truncated and not is_whole else first
        if name in ("ceil", "floor", "round", "neg"):
            slack = {"ceil": unknown(0, 1), "floor": unknown(-1, 0), "round": unknown(-ONE / 2, ONE / 2)}
            return first.times(-ONE) if name == "neg" else first + slack[name]
        if name in ("clamp", "minimum", "maximum"):
            floor, ceiling = (None, second) if name == "minimum" else (second, third)
            low, high, total = first.low, first.high, None
            if floor and floor.low != -oo:
                if at_most(floor.high, first.low):
                    floor = None
                    if not ceiling or ceiling.high == oo:
                        return first
                else:
                    low, high = floor.low, larger(high, floor.high)
            if (
                at_most(ZERO, first.low + 1)
                and (floor is None or floor.number == 0)
                and self._total(node.args[0]) != oo
            ):
                total = self._total(node.args[0]) + (0 if at_most(ZERO, first.low) else self._count(node))
            if ceiling and ceiling.high != oo:
                low, high = -larger(-low, -ceiling.low), tighter(high, ceiling.high)
            return unknown(low, high, total if at_most(ZERO, low) else None)
        if name == "where" and second and third:
            return one_of([second, third])
        return self._binary(name, node, first, second) if second and "alpha" not in node.kwargs else None

    def _binary(self, name: str, node: Node, first: Affine, second: Affine) -> Affine | None:
        if name == "add":
            return first + second
        if name == "sub":
            (a, b), forms = (next(iter(form.terms), None) for form in (first, second)), (first, second)
            if (
                a
                and b
                and a.steps
                and a.steps is b.steps
                and a.shift == b.shift + 1
                and all(list(f.terms.values()) == [1] and f.constant == 0 for f in forms)
            ):
                return Affine(ZERO, {replace(a.steps): ONE})
            return first + second.times(-ONE)
        if name == "mul" and (second.number is not None or first.number is not None):
            return first.times(second.number) if second.number is not None else second.times(first.number)
        if name == "remainder" and at_most(ZERO, second.low):
            return unknown(0, second.high - int(trips.is_whole(node)))
        is_floored = name == "floor_divide" or node.kwargs.get("rounding_mode") == "floor"
        if name in ("div", "floor_divide") and (divisor := second.number) and divisor > 0:
            slack = (1 - divisor) / divisor if divisor.is_integer and not node.meta["val"].is_floating_point() else -1
            rounds = is_floored or node.kwargs.get("rounding_mode")
            quotient = first.times(1 / divisor) + (unknown(slack, 0 if is_floored else -slack) if rounds else Affine())
            return replace(quotient, least=ZERO) if at_most(ZERO, first.low) else quotient
        if not at_most(ZERO, second.low) or oo in (first.high, second.high):
            return None
        if name == "mul" and at_most(ZERO, first.low):
            totals = [
                self._total(each) * other.high
                for each, other in zip(node.args, (second, first))
                if other.high.is_number and isinstance(each, torch.fx.Node) and shape_of(each) == shape_of(node)
            ]
            return unknown(0, first.high * second.high, next(iter(totals), None))
        if (
            is_floored
            and second.low.is_number
            and at_most(ZERO, first.low)
            and not node.meta["val"].is_floating_point()
        ):
            return replace(first.times(1 / sympy.Max(second.low, 1)) + unknown(-first.high, 0), least=ZERO)
        return None

    def _rearranged(self, name: str, node: Node) -> Affine | None:
        first: Any = node.args[0] if node.args else None
        form = self._form(first)
        if name in trips.COPIES and all(size == 1 for size in shape_of(node)) and trips.is_whole(node):
            return form if not any(key.steps for key in form.terms) else either([form])
        if name == "each_row":
            return unknown(0, self._form(first).high - 1)
        if name == "bincount" and trips.is_whole(node):
            return unknown(0, self._count(first), self._count(first))
        if name in ("full", "full_like", "scalar_tensor"):
            return either([self._form(node.args[name != "scalar_tensor"])])
        if name == "arange":
            return either([Affine(), *map(self._form, node.args[:2])])
        if name in ("cat", "constant_pad_nd"):
            parts = first if name == "cat" else [first]
            fill = [] if name == "cat" else [self._form(node.args[2] if len(node.args) > 2 else 0)]
            total = sum(map(self._total, parts)) if all(each.number == 0 for each in fill) else oo
            return either([*map(self._form, parts), *fill], None if total.has(oo) else total)  # type: ignore[union-attr]
        if name in ("index_put", "scatter", "select_scatter", "slice_scatter", "copy") and node.args[3:] != (True,):
            return either([form, self._form(node.args[{"index_put": 2, "scatter": 3}.get(name, 1)])])
        if name in ("sum", "cumsum") and at_most(ZERO, form.low + 1):
            total = self._total(first) + (
                0 if at_most(ZERO, form.low) or name == "sum" and not shape_of(node) else self._count(first)
            )
            steps = (
                Unknown(form.low, form.high, self._total(first) if at_most(ZERO, form.low) else None)
                if name == "cumsum"
                else None
            )
            return unknown(0 if at_most(ZERO, form.low) else -self._count(first), total, steps=steps)
        if name == "sum" and not shape_of(node):
            return unknown(-oo, self._total(first))
        if name in ("nonzero", "repeat_interleave", "argmax", "argmin"):
            return unknown(0, self._count(first))
        if (
            name in ("expand", "index", "index_select", "gather", "max", "min", "amax", "amin", "repeat")
            or node.target is operator.getitem
            and node.args[1] == 0
        ):
            return form if name == "expand" and shape_of(first) == shape_of(node) else either([form])
        if name in ("view", "permute", "unsqueeze", "squeeze", "alias", "slice", "select", "flip"):
            only = next(iter(form.terms), None)
            start = node.args[2] if name == "slice" and len(node.args) > 2 else 0
            if only and only.steps and form == Affine(ZERO, {only: ONE}) and name == "slice" and start in (0, 1, None):
                return Affine(ZERO, {replace(only, shift=only.shift + (start or 0)): ONE})
            total = self._total(first)
            return either([form], None if total.has(oo) else total)
        return None


@functools.lru_cache(maxsize=256)
def _constant_value(size: sympy.Expr) -> sympy.Expr | None:
    """Return the one value that a size has at many input sizes, where sympy cannot cancel it. The program checks it."""
    symbols = sorted(size.free_symbols, key=str)
    points = ({each: 2 + at * (2 * index + 1) % 1009 for index, each in enumerate(symbols)} for at in range(1009))
    try:
        first, *others = {evaluate(size, point) for point in points}
    except (ZeroDivisionError, CannotPad):
        return None
    return None if others else sympy.Integer(first)


def _axis_of_indices(node: Node) -> int | None:
    is_along_one = operator_name(node) in _ALONG_AN_AXIS
    return named_arguments(node.target, node.args, node.kwargs)["dim"] if is_along_one else None
