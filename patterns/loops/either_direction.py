from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from autofix.analysis.effects import list_growth
from autofix.analysis.names import assigned_values, bound, loads, own_nodes, read, same
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.order import is_repeatable
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines


class _Choice(NamedTuple):
    test: ast.expr
    if_true: ast.expr
    if_false: ast.expr
    statements: list[ast.stmt]
    """Those that make the choice, unless the loop's own header does."""


class EitherDirection(Pattern):
    """A loop over steps that a setting reverses, as in a bidirectional layer, counts up and computes each step.

    The choice may be a conditional expression or an `if`, between `range(n)` and its reverse. That may be written with
    `reversed`, `[::-1]` or `range(n - 1, -1, -1)`. A list that is then turned round under a test gets one `stack` or
    `cat` for each order.

    Why it is right: item `i` of the reversed steps is step `n - 1 - i`. The setting and `n` are read once, where
    the original reads them. Nothing but the join reads the list in its new order.
    """

    name = "either-direction"
    rank = 104
    examples = (
        Example(
            """
            def forward(self, x):
                state = x[0]
                for t in reversed(range(x.shape[0])) if self.backwards else range(x.shape[0]):
                    state = torch.tanh(state + x[t])
                return state
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="backwards=True",
        ),
        Example(
            """
            def forward(self, x):
                state = x[0]
                for t in range(1, x.shape[0]) if self.skips else range(x.shape[0]):
                    state = torch.tanh(state + x[t])
                return state
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="skips=True",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            state = x[0]
            count = x.shape[0]
            first, stride = (count - 1, -1) if self.backwards else (0, 1)
            if torch.compiler.is_exporting():
                place = torch.arange(count, device=x.device)
                t = first + (place * stride)
                x_rows = x[t]

                def step(carried, row):
                    (state,), (x_row,) = carried, row
                    state = torch.tanh(state + x_row)
                    return (state,), ()

                (state,), _ = torch._higher_order_ops.scan(step, _fresh((state,)), (x_rows,))
            else:
                for place in range(count):
                    t = first + place * stride
                    state = torch.tanh(state + x[t])
            return state
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop in (each for each in own_nodes(site.function.body) if isinstance(each, ast.For)):
            choice = _choice_of(site, loop)
            if not choice or not (site.statement is loop or any(map(site.frame.within, choice.statements))):
                continue
            earlier = {ast.unparse(loop.iter): choice.if_false} if len(choice.statements) == 2 else {}
            first, second = counted(site, choice.if_true, earlier), counted(site, choice.if_false)
            if not first or not second or not same(first[0], second[0]) or first[1] == second[1]:
                continue
            facts = site.facts
            is_setting = facts.is_a(choice.test, int) and not facts.follows_data(choice.test)
            is_number = facts.is_a(first[0], int) or facts.is_a(second[0], int)
            if is_setting and is_number and all(is_repeatable(site, each) for each in (first[0], choice.test)):
                yield _counting_up(site, loop, choice, *first)
        for blocked, _, _ in blocked_loops(site):
            grown = (growth[0].id for each in own_nodes(blocked.body) if (growth := list_growth(each, site.facts)))
            yield from filter(None, (_joined_either_way(site, blocked, name) for name in dict.fromkeys(grown)))


def _choice_of(site: Site, loop: ast.For) -> _Choice | None:
    if isinstance(steps := loop.iter, ast.IfExp):
        return _Choice(steps.test, steps.body, steps.orelse, [])
    if not isinstance(steps, ast.Name):
        return None
    siblings = site.siblings(loop)
    made = [each for each in siblings[: siblings.index(loop)] if steps.id in bound(each)]
    # An iterator that another reader shares would be spent, and `steps` itself goes away.
    uses = (each for each in site.everywhere(ast.Name) if each.id == steps.id and each is not steps)
    if not all(set(site.ancestors(use)) & {*made} for use in uses):
        return None

    def given(block: list[ast.stmt]) -> ast.expr | None:
        match block:
            case [ast.Assign([ast.Name(steps.id)], value)]:
                return value
        return None

    match made:
        case [ast.Assign([ast.Name()], ast.IfExp(test, first, second))]:
            return _Choice(test, first, second, made)
        case [ast.If(test, body, orelse)] if (if_true := given(body)) and (if_false := given(orelse)):
            return _Choice(test, if_true, if_false, made)
        case [ast.Assign([ast.Name()], second) as start, ast.If(test, body, []) as change] if if_true := given(body):
            # The variables of `n` must be the same at both statements.
            between = siblings[siblings.index(start) + 1 : siblings.index(change)]
            return None if between or steps.id in read(test) else _Choice(test, if_true, second, made)
    return None


def counted(site: Site, steps: ast.expr, known: Mapping[str, ast.expr] | None = None) -> tuple[ast.expr, bool] | None:
    """Return the `n` of steps that are `range(n)` in some order, and whether that is the reverse."""
    match steps:
        case ast.Call(_, [count], []) if site.calls(steps, range) and not isinstance(count, ast.Starred):
            return count, False
        case ast.Call(_, [ast.BinOp(count, ast.Sub(), ast.Constant(1)), *rest]) if site.calls(steps, range):
            return (count, True) if [*map(ast.unparse, rest)] == ["-1", "-1"] else None
        case ast.Call(_, [inner], []) if site.calls(steps, list, tuple, reversed):
            found = counted(site, inner, known)
            return found and (found[0], found[1] != site.calls(steps, reversed))
        case ast.Subscript(inner, cut) if ast.unparse(cut) == "::-1" and (found := counted(site, inner, known)):
            return found[0], not found[1]
        case ast.Name(name) if known and name in known:
            return counted(site, known[name])
    return None


def _counting_up(site: Site, loop: ast.For, choice: _Choice, count: ast.expr, is_reversed: bool) -> Edit:
    total, first, stride, place = map(site.fresh, ("count", "first", "stride", "place"))
    orders = ["(0, 1)", f"({total} - 1, -1)"]
    start = lines(
        f"{total} = {site.code(count)}",
        f"{first}, {stride} = {orders[is_reversed]} if {site.atom(choice.test)} else {orders[not is_reversed]}",
    )
    edit = site.edit("the loop counts up, and computes each step from the direction")
    if choice.statements:
        edit.replace_statements(choice.statements[0], choice.statements[-1], start)
    else:
        edit.insert_before(loop, start)
    edit.insert_before(loop.body[0], f"{site.code(loop.target)} = {first} + {place} * {stride}")
    return edit.replace(loop.target, place).replace(loop.iter, f"range({total})")


def _joined_either_way(site: Site, loop: ast.For | ast.While, name: str) -> Edit | None:
    """Move the choice of a list's order outside its one `stack` or `cat`."""
    later = [use for use in site.reads_of(name) if extent(use)[0] > extent(loop)[1]]
    joins = (x for x in site.everywhere(ast.Call) if site.calls(x, torch.stack, *CATS) and x.args)
    if not later or not (join := next((x for x in joins if later[-1] in ast.walk(x.args[0])), None)):
        return None
    edit, backwards = site.edit(f"`{name}` is joined once for each order"), (f"{name}[::-1]", f"list(reversed({name}))")

    def either(test: str, *orders: str) -> Edit:
        first, second = (site.code(join, {join.args[0]: each}) for each in orders)
        code = f"{first} if {test} else {second}"
        return edit.replace(join, code if isinstance(site.parents[join], ast.Assign | ast.Return) else f"({code})")

    if isinstance(choice := join.args[0], ast.IfExp):
        orders = [ast.unparse(choice.body), ast.unparse(choice.orelse)]
        return either(site.atom(choice.test), *orders) if {*orders} <= {name, *backwards} else None
    siblings = site.siblings(statement := site.statement_of(join))
    match siblings[: siblings.index(statement)][-1:]:
        case [ast.If(test, [turn], []) as change] if loop in siblings and site.facts.is_a(test, int):
            is_turn = ast.unparse(turn) in (f"{name}.reverse()", *(f"{name} = {each}" for each in backwards))
            is_only = choice is later[-1] and len(later) == 2 and site.runs_once(join)
            if is_turn and is_only and _is_only_grown(site, loop, name):
                flag = site.fresh("is_turned")
                edit.replace_statements(change, change, f"{flag} = {site.code(test)}")
                return either(flag, backwards[0], name)
    return None


def _is_only_grown(site: Site, loop: ast.For | ast.While, name: str) -> bool:
    """Tell whether the list starts empty in the loop's block, and nothing but its variable holds it at the end."""
    siblings = site.siblings(loop)
    starts = [each for each in siblings[: siblings.index(loop)] if name in bound(each)]
    is_own = starts and isinstance(starts[-1], ast.Assign) and len(starts[-1].targets) == 1
    growing = {loads(each)[0] for each, _, _ in growths_of(site, name, loop.body)}
    is_new = is_own and [*map(ast.unparse, assigned_values(starts[-1], name))] == ["[]"]
    return bool(is_new) and all(x in growing or extent(x)[0] > extent(loop)[1] for x in site.reads_of(name))
