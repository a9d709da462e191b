from __future__ import annotations

import ast
import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch

from autofix.analysis.closures import Closure
from autofix.analysis.managers import may_catch
from autofix.analysis.names import argument, declared, loads, own_nodes, paired, parameters, read
from autofix.patterns.forms import is_tested
from autofix.patterns.loops.lowering import blocked_loops
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines

_COPYING = (len, list, tuple, sum, torch.cat, torch.concat, torch.stack)
"""These read their first argument at once, and do not keep it."""


class _Change(NamedTuple):
    is_at_front: bool
    pushed: ast.expr | None = None


class SlidingList(Pattern):
    """A list or `deque` of the latest items, which a loop pushes to and pops from, is bound anew at each change.

    A loop operator can then carry it, if it has one length after every iteration.

    Why it is right: the function makes the list, and no other variable, closure or iterator ever holds it. So nothing
    can tell a changed list from a new one with the same items.
    """

    name = "sliding-list"
    rank = 107
    examples = (
        Example(
            """
            def forward(self, x):
                recent, total = [x[0], x[0]], x[0]
                for row in x:
                    total = total + recent[0] * recent[1]
                    recent.pop(0)
                    recent.append(row)
                return total
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                rows = [x[0]]
                for row in x:
                    rows.append(row)
                return torch.stack(rows)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            recent, total = [x[0], x[0]], x[0]
            if torch.compiler.is_exporting():

                def step(carried, row_2):
                    (total, recent), (row,) = carried, row_2
                    total = total + recent[0] * recent[1]
                    recent = recent[1:]
                    recent = [*recent, row]
                    return _fresh((total, recent)), ()

                (total, recent), _ = torch._higher_order_ops.scan(step, _fresh((total, recent)), (x,))
            else:
                for row in x:
                    total = total + recent[0] * recent[1]
                    recent = recent[1:]
                    recent = [*recent, row]
            return total
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, _, _ in blocked_loops(site):
            for name in dict.fromkeys(read(loop)):
                start = _start_of(site, name, loop)
                changes = {x: change for x in own_nodes(site.function.body) if (change := _change(x, name))}
                inside = [change for each, change in changes.items() if loop in site.ancestors(each)]
                if start and inside and (_limit(site, start) or not all(each.pushed for each in inside)):
                    _require_unshared(site, name, changes)
                    yield _rebound(site, name, start, changes)


def _start_of(site: Site, name: str, loop: ast.stmt) -> ast.expr | None:
    """Return the new list or deque that is the variable's only value."""
    stores = [each for each in site.everywhere(ast.Name) if each.id == name and not isinstance(each.ctx, ast.Load)]
    siblings = site.siblings(loop)
    for statement in siblings[: siblings.index(loop)]:
        match statement:
            case ast.Assign([target], whole) | ast.AnnAssign(target, _, ast.expr() as whole):
                for value in (value for each, value in paired(target, whole) if [each] == stores):
                    is_list = isinstance(value, ast.List | ast.ListComp | ast.BinOp) and site.facts.is_a(value, list)
                    return value if is_list or site.calls(value, list, collections.deque) else None
    return None


def _limit(site: Site, start: ast.expr) -> ast.expr | None:
    """Return the code of a deque's `maxlen`, or unpacked arguments that may hold one."""
    if not site.calls(start, collections.deque):
        return None
    unpacked = [x for x in start.args if isinstance(x, ast.Starred)] + [x.value for x in start.keywords if not x.arg]
    return argument(start, 1, "maxlen") or next(iter(unpacked), None)


def _change(statement: ast.AST, name: str) -> _Change | None:
    """Return what the statement does, if all that it does is to push or pop one item."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), method), operands, [])) if owner == name:
            if any(isinstance(each, ast.Starred) for each in operands):
                return None
            match method, operands:
                case "append", [item]:
                    return _Change(False, item)
                case ("appendleft", [item]) | ("insert", [ast.Constant(0), item]):
                    return _Change(True, item)
                case ("popleft", []) | ("pop", [ast.Constant(0)]):
                    return _Change(True)
                case "pop", []:
                    return _Change(False)
        case ast.Delete([ast.Subscript(ast.Name(owner), ast.Constant(0))]) if owner == name:
            return _Change(True)
    return None


def _require_unshared(site: Site, name: str, changes: dict[ast.AST, _Change]) -> None:
    closures = [each for each in ast.walk(site.function) if isinstance(each, Closure) and each is not site.function]
    late = read([each for each in closures if not _is_copied(site, each)])
    shared = {*late, *parameters(site.function), *declared(site.function.body, ast.Global, ast.Nonlocal)}
    # A handler could see the error of a `pop` from an empty list, which a slice does not raise.
    is_tried = any(may_catch(x, site.resolve, IndexError) for each in changes for x in site.ancestors(each))
    owners = {loads(each)[0] for each in changes}
    if (
        name in shared
        or is_tried
        or not all(x in owners or _is_read_at_once(site, x, changes) for x in site.reads_of(name))
    ):
        raise Decline(f"other code may hold `{name}`, or see it change")


def _is_copied(site: Site, node: ast.AST) -> bool:
    return site.calls(call := site.parents[node], *_COPYING) and call.args[:1] == [node]


def _is_read_at_once(site: Site, node: ast.expr, changes: dict[ast.AST, _Change]) -> bool:
    match parent := site.parents[node]:
        case ast.Subscript(owner, _, ast.Load()) | ast.Starred(owner):
            return owner is node
        case ast.Call() if site.calls(parent, zip, enumerate, reversed):
            return _is_read_at_once(site, parent, changes)
        case ast.comprehension():
            return isinstance(whole := site.parents[parent], ast.ListComp) or _is_copied(site, whole)
        case ast.For():
            return changes.keys().isdisjoint(ast.walk(parent))
    return _is_copied(site, node) or is_tested(site, node)


def _rebound(site: Site, name: str, start: ast.expr, changes: dict[ast.AST, _Change]) -> Edit:
    edit, limit = site.edit(f"`{name}` is bound anew at each change"), _limit(site, start)
    is_literal = isinstance(limit, ast.Constant) and bool(limit.value)
    length = site.code(limit) if limit and is_literal else site.fresh("length")
    if site.calls(start, collections.deque):
        statement = site.statement_of(start)
        kept = f"{length} = {name}.maxlen" if limit and not is_literal else ""
        edit.replace_statements(statement, statement, lines(site.block([statement]), kept, f"{name} = list({name})"))
    # A `maxlen` may be 0 or None.
    first, last = (f"[:{length}]", f"[-{length}:]" if is_literal else f"[::-1][:{length}][::-1]") if limit else ("", "")
    for change, (is_at_front, pushed) in changes.items():
        if pushed is None:
            items = f"{name}[1:]" if is_at_front else f"{name}[:-1]"
        else:
            items = f"[{site.atom(pushed)}, *{name}]{first}" if is_at_front else f"[*{name}, {site.atom(pushed)}]{last}"
        assert isinstance(change, ast.stmt)
        edit.replace_statements(change, change, f"{name} = {items}")
    return edit
