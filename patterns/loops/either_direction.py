from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from autofix.analysis.names import argument, bound, own_nodes, read, same
from autofix.patterns.loops.list_orders import in_one_order
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.order import is_repeatable
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class _Choice(NamedTuple):
    test: ast.expr
    if_true: ast.expr
    if_false: ast.expr
    statements: list[ast.stmt]
    """Those that make the choice, unless the loop's own header does."""


class Steps(NamedTuple):
    source: ast.expr
    """The `n` of `range(n)`, or the tensor that is unbound."""
    is_reversed: bool = False
    dim: int | None = None


class EitherDirection(Pattern):
    """A loop over steps that a setting reverses, as in a bidirectional layer, counts up and computes each step.

    The choice may be a conditional expression or an `if`, between `range(n)` or an `unbind` and its reverse. That may
    be written with `reversed`, `[::-1]` or `range(n - 1, -1, -1)`. A list that a setting fills from the front, or turns
    round afterwards, gets one `stack` or `cat` for each order.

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
            first, second = steps_of(site, choice.if_true, earlier), steps_of(site, choice.if_false)
            if first and second and _are_opposite(site, first, second) and _is_setting(site, choice.test):
                yield _counting_up(site, loop, choice, first)
        for blocked, _, _ in blocked_loops(site):
            yield from in_one_order(site, blocked)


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


def steps_of(site: Site, steps: ast.expr, known: Mapping[str, ast.expr] | None = None) -> Steps | None:
    """Return what the expression runs over, if that is `range(n)` or an `unbind`, in one order or the other."""
    match steps:
        case ast.Call(_, [count], []) if site.calls(steps, range) and not isinstance(count, ast.Starred):
            return Steps(count)
        case ast.Call(_, [ast.BinOp(count, ast.Sub(), ast.Constant(1)), *rest]) if site.calls(steps, range):
            return Steps(count, True) if [*map(ast.unparse, rest)] == ["-1", "-1"] else None
        case ast.Call(ast.Attribute(_, "unbind")) if call := site.operation(steps, "unbind"):
            dim = ast.unparse(argument(call, 1, "dim") or ast.Constant(0))
            return Steps(call.args[0], False, int(dim)) if dim.isdigit() else None
        case ast.Call(_, [inner], []) if site.calls(steps, list, tuple, reversed):
            found = steps_of(site, inner, known)
            return found and found._replace(is_reversed=found.is_reversed != site.calls(steps, reversed))
        case ast.Subscript(inner, cut) if ast.unparse(cut) == "::-1" and (found := steps_of(site, inner, known)):
            return found._replace(is_reversed=not found.is_reversed)
        case ast.Name(name) if known and name in known:
            return steps_of(site, known[name])
    return None


def _are_opposite(site: Site, first: Steps, second: Steps) -> bool:
    is_known = any(site.facts.is_a(each.source, int if each.dim is None else torch.Tensor) for each in (first, second))
    is_same = same(first.source, second.source) and first.dim == second.dim and is_repeatable(site, first.source)
    return is_known and is_same and first.is_reversed != second.is_reversed


def _is_setting(site: Site, test: ast.expr) -> bool:
    return site.facts.is_a(test, int) and not site.facts.follows_data(test) and is_repeatable(site, test)


def _counting_up(site: Site, loop: ast.For, choice: _Choice, steps: Steps) -> Edit:
    total, first, stride, place = map(site.fresh, ("count", "first", "stride", "place"))
    target, step = site.code(loop.target), f"{first} + {place} * {stride}"
    start, item = f"{total} = {site.code(steps.source)}", f"{target} = {step}"
    if steps.dim is not None:
        rows, index = site.fresh("rows"), site.fresh("index")
        start = lines(f"{rows} = {site.code(steps.source)}", f"{total} = {rows}.shape[{steps.dim}]")
        item = lines(f"{index} = {step}", f"{target} = {rows}[{':, ' * steps.dim}{index}]")
    orders = ["(0, 1)", f"({total} - 1, -1)"][:: 1 if steps.is_reversed else -1]
    start = lines(start, f"{first}, {stride} = {orders[1]} if {site.atom(choice.test)} else {orders[0]}")
    edit = site.edit("the loop counts up, and computes each step from the direction")
    if choice.statements:
        edit.replace_statements(choice.statements[0], choice.statements[-1], start)
    else:
        edit.insert_before(loop, start)
    return edit.insert_before(loop.body[0], item).replace(loop.target, place).replace(loop.iter, f"range({total})")
