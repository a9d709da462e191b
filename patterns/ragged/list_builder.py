"""Computes a list of numbers as a 1-D tensor, from the expressions and statements that build it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from autofix.analysis.effects import effects_of, list_growth
from autofix.analysis.liveness import always_leaves, jumps, needed_by
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.analysis.purity import viewed
from autofix.patterns.borrowed import require_alike_iterations
from autofix.patterns.devices import some_device
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.inner_loops import may_stay, spelled_items
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.ragged.vectorise import Vectoriser, both
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import call_code, lines


@dataclass(frozen=True)
class Turns:
    """What an inner loop appends, which stays Python's since its items are the same in each outer iteration."""

    clause: str
    item: str
    runs: list[Run]


Run = tuple[str, str] | Turns
"""A value and how many times it is appended, or several such."""


def _are_single(runs: list[Run]) -> bool:
    return all(_are_single(run.runs) if isinstance(run, Turns) else run[1] == "1" for run in runs)


def _arguments(runs: list[Run], has_counts: bool) -> Iterator[str]:
    for run in runs:
        if not isinstance(run, Turns):
            yield f"({run[0]}, {run[1]})" if has_counts else run[0]
        else:
            yield f"*[{run.item} {run.clause} for {run.item} in [{', '.join(_arguments(run.runs, has_counts))}]]"


def _own(tensor: str) -> str:
    """Return the code with a copy if it may be a view. A list shares nothing with the tensor that it was read from."""
    return f"{atom(tensor)}.clone()" if viewed(ast.parse(tensor, mode="eval").body) else tensor


def other_reads(site: Site, statement: ast.stmt) -> list[ast.Name]:
    """Return the variables that the statement reads, other than to add to a list."""
    growths = [growth[0] for node in own_nodes(statement) if (growth := list_growth(node, site.facts))]
    return [name for name in loads(statement) if name not in growths]


class Builder:
    """Interprets list expressions, and the statements that grow one list, as runs of repeated values."""

    def __init__(self, site: Site, name: str = "") -> None:
        self._site, self._name = site, name
        self.resolvers: list[Resolver] = []
        self.prelude: list[str] = []
        self.has_loop = False
        self._python_loops = 0

    def expression(self, node: ast.expr) -> str:
        site = self._site
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            self.has_loop = True
            require_alike_iterations(site, node)
            return self._comprehension(node)
        if isinstance(node, ast.Call) and site.calls(node, list, tuple) and node.args:
            return self.expression(node.args[0])
        if site.calls(node, range):
            self._enter(vectoriser := Vectoriser(site), ast.Name("item"), node)
            return vectoriser.rounds
        if isinstance(node, ast.Name) and node.id == self._name:
            return node.id
        if (call := site.operation(node, "tolist")) and site.facts.rank(call.args[0]) == 1:
            dtype = site.facts.dtype(call.args[0])
            if dtype in (torch.long, torch.float64, torch.bool, None):
                return _own(site.code(call.args[0]))
            # A store or a join would wrap or round in a narrow dtype, and Python's numbers do not.
            wide = "torch.float64" if dtype.is_floating_point else "torch.long"
            return f"{site.atom(call.args[0])}.to({wide}, copy=True)"
        vectoriser = Vectoriser(site)
        try:
            runs = self._runs(node, vectoriser, None)
        except Decline:
            if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add):
                raise
            first, second = self.expression(node.left), self.expression(node.right)
            return f"torch.cat([{first}, {second}])"
        return self._once(runs, node)

    def _once(self, runs: list[Run], near: ast.AST) -> str:
        site, like = self._site, some_device(self._site, near)
        match near:
            case ast.List(values) if all(
                isinstance(value, ast.Constant) and type(value.value) is int for value in values
            ):
                return f"torch.tensor({site.code(near)}, device={like}.device)"
            case ast.BinOp(ast.List([value]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([value])):
                if site.facts.is_a(value, int) and site.facts.is_tensor(count):
                    length = f"{site.atom(count)}.clamp(min=0).item()"
                    return f"torch.full(({length},), {site.code(value)}, device={like}.device)"
        return self._call(f"{like}.new_zeros(())", runs)

    def _call(self, rows: str, runs: list[Run]) -> str:
        may_be_none = all(isinstance(run, Turns) for run in runs)
        arguments = [rows, *_arguments(runs, True), *["(0, 0)"] * may_be_none]
        return call_code(self._site.helper(runtime._repeated), arguments, column=32)

    def _runs(self, node: ast.expr, vectoriser: Vectoriser, mask: str | None) -> list[Run]:
        match node:
            case ast.List(values) | ast.Tuple(values):
                return [
                    run
                    for value in values
                    for run in (
                        self._runs(value.value, vectoriser, mask)
                        if isinstance(value, ast.Starred)
                        else [(vectoriser.masked(value, mask), mask or "1")]
                    )
                ]
            case ast.BinOp(ast.List([value]) | ast.Tuple([value]), ast.Mult(), count) | ast.BinOp(
                count, ast.Mult(), ast.List([value]) | ast.Tuple([value])
            ):
                times = vectoriser.masked(count, mask)
                return [(vectoriser.masked(value, mask), f"{atom(times)} * {atom(mask)}" if mask else times)]
            case ast.BinOp(left, ast.Add(), right):
                return self._runs(left, vectoriser, mask) + self._runs(right, vectoriser, mask)
            case ast.IfExp(test, body, orelse):
                sides = [(side, both(mask, vectoriser.test(test, side is orelse, mask))) for side in (body, orelse)]
                return [run for side, where in sides for run in self._runs(side, vectoriser, where)]
            case ast.ListComp(value, [generator]) | ast.GeneratorExp(value, [generator]) if not generator.ifs:
                return self._constant_loop(generator.target, generator.iter, [value], vectoriser, mask)
        raise Decline(f"`{ast.unparse(node)}` is not a list of repeated numbers")

    def _constant_loop(
        self, target: ast.expr, source: ast.expr, values: Sequence[ast.expr], vectoriser: Vectoriser, mask: str | None
    ) -> list[Run]:
        """`[value for _ in range(count)]`."""
        is_constant = len(values) == 1 and not set(bound(target)) & {name.id for name in loads(values)}
        if not (
            is_constant and isinstance(source, ast.Call) and self._site.calls(source, range) and len(source.args) == 1
        ):
            raise Decline(f"the inner loop over `{ast.unparse(source)}` does not append one value each time")
        (count,) = source.args
        times = vectoriser.masked(count, mask)
        is_tensor = vectoriser.is_vector(count) or self._site.facts.is_tensor(count)
        runs = f"{atom(times)} > 0" if is_tensor else f"torch.scalar_tensor({times}) > 0"
        # Unlike `[value] * count`, a loop with no iterations does not compute its value.
        return [(vectoriser.masked(values[0], both(mask, runs)), f"{atom(times)} * {atom(mask)}" if mask else times)]

    def _enter(self, vectoriser: Vectoriser, target: ast.expr, source: ast.expr) -> None:
        """Step into a loop. In an inner `range`, every vector gets one entry for each inner iteration."""
        site = self._site
        if not vectoriser.rounds:
            resolver = Resolver(site, site.statement_of(source))
            if (items := resolver.resolve(source)) is None:
                raise Decline(f"`{ast.unparse(source)}` does not come from a tensor or a range")
            self.resolvers.append(resolver)
            vectoriser.bind(target, items, site.statement_of(source))
            return
        if not (isinstance(source, ast.Call) and site.calls(source, range) and isinstance(target, ast.Name)):
            raise Decline(f"the inner loop over `{ast.unparse(source)}` is not over a range")
        self._named(vectoriser)
        # `range` takes Python's integers, whose difference does not wrap around in a narrow dtype.
        is_narrow = [site.facts.dtype(each) not in (torch.long, None) for each in source.args]
        bounds = [atom(vectoriser.code(each)) + ".long()" * widens for each, widens in zip(source.args, is_narrow)]
        start, stop, step = [*bounds, "1"][:3] if len(bounds) > 1 else ("0", bounds[0], "1")
        is_fixed = site.facts.is_static(source.args[-1]) and vectoriser.is_uniform(source.args[-1])
        if len(bounds) == 3 and not (is_fixed and (site.facts.constant(source.args[2]) or 0) > 0):
            raise Decline("the inner range does not rise by a fixed step")
        span = stop if start == "0" else f"{stop} - {start}"
        counts = span if step == "1" else f"({span} + {step} - 1) // {step}"
        rows, place = site.fresh("row"), site.fresh("place")
        if all(map(vectoriser.is_uniform, source.args)):
            self.prelude.append(f"{rows}, {place} = {site.helper(runtime._grid)}({vectoriser.rounds}, {counts})")
        elif any(map(vectoriser.is_vector, source.args)):
            self.prelude.append(f"{rows}, {place} = {site.helper(runtime._places)}({counts})")
        else:
            raise Decline("the inner range ends at a tensor that does not follow the outer loop")
        vectoriser.repeat(rows)
        first = vectoriser.code(source.args[0]) if start != "0" else ""
        scaled = place if step == "1" else f"{place} * {step}"
        vectoriser.forget([target.id])
        vectoriser.vectors[target.id], vectoriser.rounds = f"{atom(first)} + {scaled}" if first else scaled, place

    def _named(self, vectoriser: Vectoriser) -> str:
        """Return a variable for the vector of the loop's iterations, which the code then reads several times."""
        if not (code := vectoriser.rounds).isidentifier():
            vectoriser.rounds = name = self._site.fresh("outer")
            vectoriser.vectors = {key: name if each == code else each for key, each in vectoriser.vectors.items()}
            self.prelude.append(f"{name} = {code}")
        return vectoriser.rounds

    def take_prelude(self) -> str:
        code = lines(*self.prelude)
        self.prelude.clear()
        return code

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> str:
        vectoriser, mask, last = Vectoriser(self._site), None, node.generators[-1]
        is_spelled = isinstance(last.iter, ast.List | ast.Tuple) and len(node.generators) > 1 and not last.ifs
        is_spelled = is_spelled and isinstance(node.elt, ast.Name) and ast.unparse(last.target) == node.elt.id
        for generator in node.generators[: -1 if is_spelled else None]:
            if mask:
                raise Decline("the comprehension filters between its loops")
            self._enter(vectoriser, generator.target, generator.iter)
            for test in generator.ifs:
                mask = both(mask, vectoriser.test(test, mask=mask))
        if is_spelled:
            return self._each_round(vectoriser, self._runs(last.iter, vectoriser, mask), False)
        runs: list[Run] = [(vectoriser.masked(node.elt, mask), mask or "1")]
        return self._each_round(vectoriser, runs, vectoriser.is_vector(node.elt))

    def table(self, node: ast.ListComp) -> str:
        """Return a list of rows as a matrix. They have one length, or `torch.tensor` would not take them."""
        site, vectoriser, row = self._site, Vectoriser(self._site), node.elt
        require_alike_iterations(site, node)
        for generator in node.generators:
            self._enter(vectoriser, generator.target, generator.iter)
        height = f"{site.helper(runtime._row_count)}({self._named(vectoriser)}.shape[0])"
        match row:
            case _ if not vectoriser.is_vector(row):
                return f"{atom(self.expression(row))}.repeat({height}, 1)"
            case ast.ListComp(item, [inner]) if not inner.ifs:
                self._enter(vectoriser, inner.target, inner.iter)
                flat = self._each_round(vectoriser, [(vectoriser.code(item), "1")], vectoriser.is_vector(item))
            case _:
                flat = self._each_round(vectoriser, self._runs(row, vectoriser, None), False)
        return f"{atom(flat)}.view({height}, -1)"

    def _each_round(self, vectoriser: Vectoriser, runs: list[Run], is_vector: bool) -> str:
        if not _are_single(runs):
            return self._call(vectoriser.rounds, runs)
        values = [*_arguments(runs, False)]
        if len(values) == 1 and is_vector:
            return _own(values[0])
        return call_code(self._site.helper(runtime._in_turn), [vectoriser.rounds, *values], column=32)

    def statement(self, node: ast.stmt) -> str:
        """What one statement appends to the list, as a tensor."""
        site, vectoriser = self._site, Vectoriser(self._site)
        if (growth := list_growth(node, site.facts)) and not growth[2]:
            return self.expression(growth[1])
        # The items are computed ahead of the rest of the statement.
        effects = effects_of([node], site.facts, {use.id for use in loads(node) if site.facts.is_tensor(use)})
        grown = [each.id for each in other_reads(site, node) if each.id in effects.grown]
        if changed := [*effects.written, *grown, *map(ast.unparse, effects.other)]:
            raise Decline(f"`{changed[0]}` changes while the list is built, and an item may depend on it")
        if not isinstance(node, ast.For):
            if jumps(node, ast.Break, ast.Continue):
                raise Decline("the statement may skip the rest of an outer loop's iteration")
            vectoriser.keep(sorted(needed_by([node], set()) & {*bound(node)} - {self._name}))
            return self._once(self._block([node], vectoriser, None), node)
        self.has_loop = True
        require_alike_iterations(site, node)
        while True:
            if node.orelse or jumps(node.body, ast.Break, ast.Return):
                raise Decline("the loop may end early")
            self._enter(vectoriser, node.target, node.iter)
            if site.calls(node.iter, range):
                self._named(vectoriser)
            carried = needed_by(node.body, set()) & set(bound(node.body)) - set(bound(node.target)) - {self._name}
            vectoriser.forget(carried)
            growing = [statement for statement in node.body if self.grows(statement)]
            inner = growing[0]
            is_nested = isinstance(inner, ast.For) and site.calls(inner.iter, range)
            if len(growing) > 1 or not isinstance(inner, ast.For) or not is_nested or jumps(node.body, ast.Continue):
                return self._each_round(vectoriser, self._block(node.body, vectoriser, None), False)
            self._block(node.body[: node.body.index(inner)], vectoriser, None)
            node = inner

    def grows(self, statement: ast.stmt) -> bool:
        growths = (list_growth(node, self._site.facts) for node in own_nodes(statement))
        return any(growth and growth[0].id == self._name for growth in growths)

    def _block(
        self, body: Sequence[ast.stmt], vectoriser: Vectoriser, mask: str | None, skips: list[str] | None = None
    ) -> list[Run]:
        """Return what the statements append. `skips` gets the mask of each `continue` that they reach."""
        runs: list[Run] = []
        skips = [] if skips is None else skips
        # An inner loop that fills the list has no `break`, so its `else` always follows it.
        endings = {each: each.orelse for each in body if isinstance(each, ast.For) and self.grows(each)}
        for statement in (part for each in body for part in (each, *endings.get(each, ()))):  # type: ignore[call-overload]
            growth = list_growth(statement, self._site.facts)
            if growth and growth[0].id == self._name:
                runs += self._runs(ast.List([growth[1]]) if growth[2] else growth[1], vectoriser, mask)
            elif isinstance(statement, ast.Assign) and bound(statement):
                vectoriser.assign(statement.targets, statement.value, mask)
                self._name_results(statement, vectoriser, mask)
            elif isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
                current = ast.copy_location(ast.Name(statement.target.id, ast.Load()), statement.target)
                vectoriser.assign([statement.target], ast.BinOp(current, statement.op, statement.value), mask)
            elif isinstance(statement, ast.If) and (
                self.grows(statement)
                or bound(statement)
                or always_leaves(statement.body)
                or jumps(statement, ast.Continue)
            ):
                tests = [both(mask, vectoriser.test(statement.test, negate, mask)) for negate in (False, True)]
                if isinstance(statement.body[-1], ast.Raise):
                    raise Decline("the loop checks its items")
                earlier = len(skips)
                runs += self._block(statement.body, vectoriser, tests[0], skips)
                runs += self._block(statement.orelse, vectoriser, tests[1], skips)
                for skip in skips[earlier:]:
                    mask = tests[1] if skips[earlier:] == tests[:1] else both(mask, f"~{atom(skip)}")
            elif isinstance(statement, ast.Continue):
                skips += filter(None, [mask])
                break
            elif isinstance(statement, ast.For) and self.grows(statement):
                runs += self._inner_loop(statement, vectoriser, mask)
                vectoriser.forget(name for name in bound([statement.target, *statement.body]) if name != self._name)
            elif self.grows(statement):
                raise Decline(f"the list grows inside `{ast.unparse(statement).splitlines()[0]}`")
            elif jumps(statement, ast.Continue):
                raise Decline(f"the loop skips iterations inside `{ast.unparse(statement).splitlines()[0]}`")
            else:
                vectoriser.forget(bound(statement))
        return runs

    def _name_results(self, statement: ast.Assign, vectoriser: Vectoriser, mask: str | None) -> None:
        """Keep a variable that is read several times, so that its vector is computed once."""
        for name in [] if mask or self._python_loops else bound(statement):
            code = vectoriser.vectors[name]
            if code and not code.isidentifier() and len(self._site.reads_of(name)) > 2:
                vectoriser.vectors[name] = kept = self._site.fresh(name)
                self.prelude.append(f"{kept} = {code}")

    def _inner_loop(self, loop: ast.For, vectoriser: Vectoriser, mask: str | None) -> list[Run]:
        site, names = self._site, bound(loop.target)
        growths = [list_growth(each, site.facts) for each in loop.body]
        values = [each[1] for each in growths if each and each[2]] if len(growths) == 1 else []
        is_counted = site.calls(loop.iter, range) and values and not {*names} & {*read(values)}
        spelled = [] if mask else spelled_items(site, loop.target, loop.iter, vectoriser)
        if is_counted or jumps(loop.body, ast.Break) or not (spelled or may_stay(site, loop, vectoriser)):
            return self._constant_loop(loop.target, loop.iter, values, vectoriser, mask)
        vectoriser.forget(needed_by(loop.body, set()) & set(bound(loop.body)) - {*names, self._name})
        vectoriser.forget(names)
        runs: list[Run] = []
        for item in spelled:
            vectoriser.vectors |= item
            runs += self._block(loop.body, vectoriser, mask)
        if spelled:
            return runs
        clause = f"for {site.code(loop.target)} in {atom(vectoriser.masked(loop.iter, mask))}"
        for name in names:
            del vectoriser.vectors[name]
        vectoriser.keep(name for name in names if name in bound(loop.body))
        self._python_loops += 1
        runs = self._block(loop.body, vectoriser, mask)
        self._python_loops -= 1
        return [Turns(clause, site.fresh("each"), runs)]
