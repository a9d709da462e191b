"""What a loop carries from iteration to iteration, and what it only reads."""

from __future__ import annotations

import ast
import itertools
import math
from typing import Any

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, jumps, maybe_bound_before
from autofix.analysis.names import argument, assigned_values, bound, own_nodes, read, same
from autofix.patterns.failures import may_have_any_length
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops.first_forms import asks_for_type, sees_broadcast
from autofix.patterns.loops.kept_views import holder_of_a_view
from autofix.patterns.loops.tables import table_grown_by
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.variables import Variables


class LoopState:
    def __init__(self, site: Site, loop: ast.For | ast.While) -> None:
        self.variables = Variables(site, loop)
        self._site, self._loop = site, loop
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(loop.body)):
            raise Decline("the loop yields")
        targets = bound(loop.target) if isinstance(loop, ast.For) else []
        effects = effects_of(loop.body, site.facts, self.variables.tensors)
        if effects.grown and any(name in targets for name in effects.grown):
            raise Decline("the loop appends to its own items")
        updated_lists, tables = [], []
        for node in effects.other:
            if name := self.variables.container_assigned_by(node):
                updated_lists.append(name)
            elif name := table_grown_by(node, self.variables):
                tables.append(name)
            else:
                raise Decline(f"the loop changes `{ast.unparse(node)}`, which outlives it")
        self.tables = list(dict.fromkeys(tables))
        self.containers = updated_lists

        liveness = Liveness(site.function)
        returned = read(jumps(loop.body, ast.Return))
        head = liveness.before[loop.body[0]] - set(targets) | liveness.after[loop] | set(returned)
        head |= set(read(loop.orelse)) | (set(read(loop.test)) if isinstance(loop, ast.While) else set())
        self.grown = [name for name in effects.grown if not _is_switched_off(site, loop, name)]
        self.written = [name for name in effects.written if name not in effects.rebound + targets]
        rebound = [name for name in (*targets, *effects.rebound, *updated_lists) if name in head]
        self.carried = list(dict.fromkeys([*self.written, *rebound]))
        known = maybe_bound_before(site.function, loop) | {
            name for name in self.variables.values if name not in bound(site.function.body)
        }
        self.unbound = [name for name in self.carried if name not in known]
        reads_first = liveness.before[loop.body[0]] | set(read(loop.test) if isinstance(loop, ast.While) else ())
        initial = self.variables.values
        self.start_empty = [name for name in self.carried if any(value is None for value in initial.get(name, []))]
        self.peeled = [name for name in self.start_empty if name in reads_first]
        """Those for which the first iteration must run ahead of the operator, since it or the test reads their None.

        After `changes`, also those whose first type or shape it could tell from the later one.
        """
        self.reshaped: set[str] = set()
        """After `changes`: the variables whose first iteration changes more than the type of a single number."""
        self.totals = [name for name in self.carried if self._is_total(name)]
        """Those that start as Python numbers, and that `+=` or its kin makes tensors and then updates in place."""
        for name in (*self.written, *self.totals):
            if holder := holder_of_a_view(site, loop, name, {*self.carried} & reads_first - {name}, self.grown):
                raise Decline(f"`{holder}` keeps a view of `{name}`, to which a later iteration may write")
        self._local = {*targets, *bound(loop.body), *self.carried, *self.grown}

    def _is_total(self, name: str) -> bool:
        facts, body = self._site.facts, self._loop.body
        updates = (x.value for x in own_nodes(body) if isinstance(x, ast.AugAssign) and name in bound(x.target))
        is_number = all(isinstance(value, int | float) for value in self.variables.values.get(name, [None]))
        return (
            is_number and any(map(facts.is_tensor, updates)) and all(map(facts.is_number, assigned_values(body, name)))
        )

    def fixed(self, code: list[ast.AST], skipping: set[str]) -> list[str]:
        """The tensors and data-dependent numbers that `code` only reads."""
        passed = self.variables.tensors | set(self.variables.numbers(code, from_data_only=True))
        return [
            name
            for name in read(code)
            if name in passed and (name not in self._local or name in skipping) and name not in self.carried
        ]

    def _rounds(self) -> list[list[dict[str, Any]]]:
        """The variables at the start of the first few iterations, run by run."""
        runs: dict[Any, list[dict[str, Any]]] = {}
        for case, scope in self._site.scopes_by_case(self._loop.body[0]):
            runs.setdefault(case, []).append(scope)
        return list(runs.values())

    def changes(self) -> tuple[bool, dict[str, tuple[int, int]]]:
        """Return whether the first iteration changes a type, and each resized variable with its growth."""
        needs_settling, steps, retyped = bool(self.unbound), dict[tuple[str, int], set[int]](), set[str]()
        narrowed, widenings = set[str](), dict[tuple[str, int], set[int]]()
        for rounds in self._rounds() if self.carried else []:
            for index, (first, second) in enumerate(zip(rounds, rounds[1:])):
                for name in self.carried:
                    a, b = first.get(name), second.get(name)
                    retyped.update([name] * (_form(a) != _form(b)))
                    if _form(a) != _form(b) and not (_is_scalar(a) and _is_scalar(b)):
                        self.reshaped.add(name)
                    if isinstance(a, int | float) and isinstance(b, torch.Tensor) and not _holds(b.dtype, a):
                        raise Decline(f"`{name}` starts as {a}, which its later dtype cannot hold")
                    narrowed.update([name] * (isinstance(a, int | float) and _is_narrow(b, a)))
                    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.dim() == b.dim():
                        for axis, (old, new) in enumerate(zip(a.shape, b.shape)):
                            changes = widenings if index == 0 and old == 1 != new else steps
                            changes.setdefault((name, axis), set()).add(new - old)
        # A size of 1 that goes on growing at the same pace was not broadcast.
        broadcast = {at[0] for at, each in widenings.items() if min(each) < 0 or each - steps.get(at, set())}
        self.reshaped |= broadcast
        needs_settling |= bool(broadcast)
        resized: dict[str, tuple[int, int]] = {}
        for (name, axis), differences in steps.items():
            if differences - {0}:
                if name in resized:
                    raise Decline(f"`{name}` changes size along several axes")
                resized[name] = axis, max(*differences, 0)
        started = (name for name in self.carried if name not in (*self.start_empty, *self.unbound, *self.peeled))
        self.peeled += [name for name in started if name in narrowed or self._tells_first_form(name, name in retyped)]
        return needs_settling or bool(retyped), resized

    def _tells_first_form(self, name: str, is_retyped: bool) -> bool:
        site, loop = self._site, self._loop
        return (is_retyped and asks_for_type(site, loop, name)) or (
            name in self.reshaped and sees_broadcast(site, loop, name)
        )

    def is_bounded(self, name: str, growth: int) -> bool:
        """Tell whether the code shows that no iteration adds more than that to the variable's size."""
        site, facts = self._site, self._site.facts

        def is_steady(part: ast.expr, axis: ast.expr) -> bool:
            call = site.operation(part, "unsqueeze")
            return bool(call and same(argument(call, 1, "dim"), axis)) or not may_have_any_length(part, site)

        def is_shown(value: ast.expr) -> bool:
            match value:
                case ast.Subscript(ast.Name(owner), index) if owner == name:
                    parts = getattr(index, "elts", [index])
                    return all(not facts.rank(part) or facts.dtype(part) == torch.bool for part in parts)
                case ast.IfExp(test, _, later) if ast.unparse(test) == f"{name} is None":
                    return is_shown(later)  # only the first iteration, which runs ahead, can find None
                case ast.Call(_, [ast.List(parts) | ast.Tuple(parts), *_]) if growth and site.calls(value, *CATS):
                    axis = argument(value, 1, "dim", "axis") or ast.Constant(0)
                    return all(ast.unparse(part) == name or is_steady(part, axis) for part in parts)
            return False

        values = assigned_values(self._loop.body, name)
        return bool(values) and all(map(is_shown, values))


def _is_switched_off(site: Site, loop: ast.For | ast.While, name: str) -> bool:
    """Whether the list grows only under a setting that is off. With it on, export raises and eager mode works."""

    def is_skipped(node: ast.AST) -> bool:
        parent = site.parents[node]
        is_side = isinstance(parent, ast.If) and isinstance(node, ast.stmt) and not site.facts.reached(node)
        return is_side and site.facts.reached(parent.test) and site.facts.is_static(parent.test)

    growths = (statement for statement, _, _ in growths_of(site, name, loop.body))
    return all(
        any(map(is_skipped, itertools.takewhile(lambda n: n is not loop, site.ancestors(each)))) for each in growths
    )


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


def _is_narrow(value: Any, number: float) -> bool:
    """Tell whether arithmetic on the number may wrap around or round otherwise once it is such a tensor."""
    if not isinstance(value, torch.Tensor) or value.element_size() > 2:
        return False
    return number not in (0, 1, math.inf, -math.inf) if value.is_floating_point() else value.dtype != torch.bool


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.dim() == 0)


def _form(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else type(value)
