"""Tells whether a loop's first iteration could notice that a variable already has the type and shape of later ones."""

from __future__ import annotations

import ast
from collections.abc import Iterable

import torch

from autofix.analysis.names import assigned_values, bound, loads, read
from autofix.analysis.purity import is_pointwise
from autofix.rewrite.site import Site

_IGNORE_REPEATS = ("max", "min", "amax", "amin", "any", "all", "float", "double", "clone", "detach")


def asks_for_type(site: Site, loop: ast.For | ast.While, name: str) -> bool:
    """Tell whether the loop tests what kind of number or tensor the variable holds."""
    parents = (site.parents[use] for use in loads(loop) if use.id == name)
    return any(
        site.calls(each, isinstance, type, hasattr, torch.is_tensor, torch.is_floating_point)
        or getattr(each, "attr", "") in ("dtype", "is_floating_point")
        for each in parents
    )


def sees_broadcast(site: Site, loop: ast.For | ast.While, name: str) -> bool:
    """Tell whether an operator that is not pointwise may get the variable before it has met a larger tensor."""
    flow = _Flow(site)
    small = {name}
    # A variable may pass its size to another, which the next iteration reads.
    while (more := small | flow.after(loop.body, small)) != small:
        small = more
    if isinstance(loop, ast.While):
        flow.reaches(loop.test, small)
    return flow.is_seen


class _Flow:
    """Follows the values that are smaller in the original than in the program."""

    def __init__(self, site: Site) -> None:
        self._site, self.is_seen = site, False

    def after(self, body: Iterable[ast.stmt], small: set[str]) -> set[str]:
        for statement in body:
            match statement:
                case ast.If(test, first, second):
                    self.reaches(test, small)
                    small = self.after(first, small) | self.after(second, small)
                case ast.For(_, header, inner, []) if small.isdisjoint(read(header)):
                    while (more := small | self.after(inner, small)) != small:
                        small = more
                case ast.Assign([target]) if all(isinstance(x, ast.Name) for x in getattr(target, "elts", [target])):
                    values = ((name, value) for name in bound(target) for value in assigned_values(statement, name))
                    small = small - {*bound(target)} | {name for name, value in values if self.reaches(value, small)}
                case ast.AugAssign(ast.Name(name), _, value):
                    is_small = self.reaches(value, small) or (name in small and not self._site.facts.rank(value))
                    small = small | {name} if is_small else small - {name}
                case _:
                    self.is_seen |= not small.isdisjoint(read(statement))
        return small

    def reaches(self, node: ast.expr, small: set[str]) -> bool:
        """Tell whether the expression's value is such a one."""
        if small.isdisjoint(read(node)):
            return False
        if isinstance(node, ast.Name):
            return True
        facts, operands = self._site.facts, _pointwise_operands(self._site, node)
        if operands is None:
            # As an operand of a pointwise operator further in, it may have met a larger tensor already.
            parts = (each.value if isinstance(each, ast.keyword) else each for each in ast.iter_child_nodes(node))
            if any(self.reaches(x, small) if isinstance(x, ast.expr) else small & {*read(x)} for x in parts):
                self.is_seen = True
            return False
        reached = [each for each in operands if self.reaches(each, small)]
        shapes = {each.shape for each in facts.values(node)}
        others = ({value.shape for value in facts.values(x)} for x in operands if x not in reached and facts.rank(x))
        return bool(reached) and shapes != {()} and shapes not in others


def _pointwise_operands(site: Site, node: ast.expr) -> list[ast.expr] | None:
    match node:
        case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
            return [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.BoolOp(_, operands):
            return operands
        case ast.Compare(left, _, rights):
            return [left, *rights]
        case ast.Call(_, operands, []) if site.calls(node, min, max, abs):
            return operands
        case ast.Call(ast.Attribute(_, name)) if call := site.operation(node, name):
            if name in _IGNORE_REPEATS or (is_pointwise(name) and name != "equal"):
                return [*call.args, *(each.value for each in call.keywords)]
    return None
