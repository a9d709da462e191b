"""Which variables are still needed at a statement, and which are sure to be bound there."""

from __future__ import annotations

import ast
from collections.abc import Container, Sequence

from autofix.analysis.closures import closures_by_holder, late_reads
from autofix.analysis.names import Code, bound, declared, loads, own_nodes, parameters

JUMPS = (ast.Break, ast.Continue, ast.Return)


class Liveness:
    def __init__(self, function: ast.FunctionDef, ignore: Container[ast.AST] = ()) -> None:
        """Reads in `ignore` do not count: a rewrite is about to remove them."""
        self._ignore = ignore
        self.before: dict[ast.stmt, set[str]] = {}
        self.after: dict[ast.stmt, set[str]] = {}
        # A nested function may be called at any later time, and sees the variable as it is then.
        self._closures = {
            name: {use.id for each in closures for use in late_reads(each) if use not in ignore}
            for name, closures in closures_by_holder(function).items()
        }
        self._closures |= dict.fromkeys(("locals", "eval"), {*parameters(function), *bound(function.body)})
        self._outer = declared(function.body, ast.Global, ast.Nonlocal)
        self._block(function.body, self._outer, set(), set())

    def _read(self, code: Code) -> set[str]:
        return {name.id for name in loads(code) if name not in self._ignore}

    def _used(self, code: Code) -> set[str]:
        names = self._read(code)
        return names.union(*(self._closures[name] for name in names & self._closures.keys()))

    def _block(self, body: Sequence[ast.stmt], live: set[str], on_break: set[str], on_continue: set[str]) -> set[str]:
        for statement in reversed(body):
            self.after[statement] = live
            live = self.before[statement] = self._statement(statement, live, on_break, on_continue)
        return live

    def _statement(self, node: ast.stmt, live: set[str], on_break: set[str], on_continue: set[str]) -> set[str]:
        match node:
            case ast.Return() | ast.Raise():
                return self._used(node) | self._outer
            case ast.Break():
                return on_break
            case ast.Continue():
                return on_continue
            case ast.If(test, body, orelse):
                sides = [self._block(side, live, on_break, on_continue) for side in (body, orelse)]
                return self._used(test).union(*sides)
            case ast.For() | ast.While():
                head = self._block(node.orelse, live, on_break, on_continue)
                head = head | self._used(node.test) if isinstance(node, ast.While) else head
                target = set(bound(node.target)) if isinstance(node, ast.For) else set()
                while (more := head | (self._block(node.body, head, live, head) - target)) != head:
                    head = more
                return head | self._used(node.iter) if isinstance(node, ast.For) else head
            case ast.With(items, body):
                return (self._block(body, live, on_break, on_continue) - set(bound(items))) | self._used(items)
            case ast.Try() | ast.Match():
                everything = live | self._used(node)
                for part in ast.walk(node):
                    for field in ("body", "orelse", "finalbody") if not isinstance(part, ast.expr) else ():
                        self._block(
                            getattr(part, field, []), everything, on_break | everything, on_continue | everything
                        )
                return everything
            case ast.AnnAssign(value=None):
                return live
        return (live - set(bound(node))) | self._used(node)


def needed_by(body: Sequence[ast.stmt], afterwards: set[str]) -> set[str]:
    """The variables that `body` reads before binding them, or leaves for `afterwards` to read."""
    tail = ast.Return(ast.Tuple([ast.Name(name, ast.Load()) for name in afterwards], ast.Load()))
    function = ast.parse("def f(): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = [*body, tail]
    return Liveness(function).before[function.body[0]]


def always_leaves(body: Sequence[ast.stmt]) -> bool:
    """Whether every path through the block ends in `return`, `raise`, `break` or `continue`."""
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    return isinstance(last, ast.Return | ast.Raise | ast.Break | ast.Continue)


def surely_bound(body: Sequence[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement in body:
        if isinstance(statement, ast.If):
            sides = [surely_bound(side) for side in (statement.body, statement.orelse) if not always_leaves(side)]
            names |= set.intersection(*sides) if sides else set()
        elif isinstance(statement, ast.With):
            names |= set(bound(statement.items)) | surely_bound(statement.body)
        elif not isinstance(statement, ast.For | ast.While | ast.Try | ast.Match):
            names |= set(bound(statement))
    return names


def maybe_bound_before(function: ast.FunctionDef, statement: ast.stmt) -> set[str]:
    """Names that some earlier statement binds, leaving out the other side of each branch that holds `statement`."""
    names, body = set(parameters(function)), function.body
    while True:
        holder = next(each for each in body if any(inner is statement for inner in ast.walk(each)))
        names |= set(bound(body[: body.index(holder)]))
        if holder is statement:
            return names
        names |= set(bound([*getattr(holder, "items", []), *([holder.target] if isinstance(holder, ast.For) else [])]))
        blocks = [
            getattr(part, field, None)
            for part in (holder, *getattr(holder, "handlers", ()), *getattr(holder, "cases", ()))
            for field in ("body", "orelse", "finalbody")
        ]
        body = next(each for each in blocks if each and any(inner is statement for s in each for inner in ast.walk(s)))


def jumps(body: Code, *kinds: type) -> list[ast.stmt]:
    """The `return`, `break` or `continue` statements that leave this block."""
    nodes = list(own_nodes(body))
    inner = {inside for node in nodes if isinstance(node, ast.For | ast.While) for inside in own_nodes(node.body)}
    found = [node for node in nodes if isinstance(node, ast.stmt) and isinstance(node, kinds)]
    return [node for node in found if isinstance(node, ast.Return) or node not in inner]


def drops_errors(attempt: ast.Try) -> bool:
    """Tell whether its `finally` may jump, which ends any error that is on its way."""
    return bool(jumps(attempt.finalbody, *JUMPS))


def carries_on(handler: ast.ExceptHandler) -> bool:
    """Tell whether some path through the handler ends without raising."""
    leaves_early = jumps(handler.body, ast.Return, ast.Break, ast.Continue)
    return bool(leaves_early) or not isinstance(handler.body[-1], ast.Raise)
