from __future__ import annotations

import ast
import math
from collections.abc import Iterator

import torch

from autofix.analysis.names import bound
from autofix.analysis.purity import first_effect
from autofix.patterns.branches.kinds_of_flags import shows_kind_of_flag
from autofix.patterns.branches.predicates import Predicates, blocked_test
from autofix.patterns.forms import is_tested, shared_option, shows_form
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom


class LogicToOperators(Pattern):
    """A flag computed with `and`, `or`, `not`, `in` or `torch.allclose` from tensor values uses `&`, `|` and `~`.

    Python's own operators need the truth value at once. An operand that could raise stays behind its guard.
    `count or 1` becomes a conditional expression, for the branch patterns.

    Why it is right: on flags, `&`, `|` and `~` have the same truth tables, and evaluating an operand has no effect.
    Python gives one of the operands, though. If those are a single flag and a mask, or Python's bool and a tensor,
    and later code could tell which it got, the verdict is `inconclusive`. So it is if that operand or the result is
    later written in place, since the two are one tensor.
    """

    name = "logic-to-operators"
    rank = 320
    examples = (
        Example(
            """
            def forward(self, x):
                is_odd = x.max() > 2 or not x.sum() > 0
                return x * is_odd
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x / (x.sum() or x.max())
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            is_odd = (x.max() > 2) | (~(x.sum() > 0))
            return x * is_odd
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost or blocked_test(site, ast.If, ast.IfExp, ast.While, ast.Assert):
            return
        found = [
            node
            for node in site.nearby(ast.expr)
            if _is_logic(site, node) and (site.frame.within(node) or site.frame.covers(node))
        ]
        outermost = [node for node in found if not any(each in found for each in list(site.ancestors(node))[1:])]
        if not outermost or site.facts.is_static(node := outermost[0]):
            return
        if choice := _choice_of_numbers(site, node):
            yield site.edit(f"`{ast.unparse(node)}` becomes a conditional expression").replace(node, choice)
            return
        if not site.facts.always(node, lambda value: value.type is bool or value.dtype == torch.bool):
            raise Decline(f"`{ast.unparse(node)}` picks a value, not a flag")
        predicate = Predicates(site).of(node)
        code = predicate.as_flag() if site.facts.is_a(node, bool) else predicate.as_tensor()
        edit = site.edit(f"`{ast.unparse(node)}` is computed without Python's truth test")
        edit.doubts += filter(None, [_mixed_operands(site, node), _shared_operand(site, node)])
        yield edit.replace(node, code if isinstance(site.parents[node], ast.stmt) else atom(code))


def _mixed_operands(site: Site, node: ast.expr) -> str:
    """Return why it matters that the program gives one shape and type, whichever operand decides; or nothing."""
    options = [[value for each in parts for value in site.facts.values(each)] for parts in _options(node)]
    if len(options) < 2 or is_tested(site, node):
        return ""
    if any(math.prod(value.shape or ()) != 1 for value in options[-1]) and shows_form(site, node):
        return f"`{ast.unparse(node)}` is a single flag or a mask, and the program always gives the mask's shape"
    if len({any(value.is_tensor for value in each) for each in options}) > 1 and shows_kind_of_flag(site, node):
        return f"`{ast.unparse(node)}` is Python's bool or a tensor, and the program always gives a tensor"
    return ""


def _shared_operand(site: Site, node: ast.expr) -> str:
    """Return why it matters that the program's flag is a new tensor, and Python's one of the operands; or nothing."""
    operands = [parts[0] for parts in _options(node) if len(parts) == 1]
    return shared_option(site, node, operands) if isinstance(node, ast.BoolOp) and not is_tested(site, node) else ""


def _options(node: ast.expr) -> list[list[ast.expr]]:
    """Return, for each value that Python may give, the expressions that settle its shape and type."""
    match node:
        case ast.BoolOp(_, values):
            return [option for each in values for option in _options(each)]
        case ast.Compare(left, [_, _, *_], rights):
            return [[*link] for link in zip([left, *rights], rights)]
    return [[node]]


def _choice_of_numbers(site: Site, node: ast.expr) -> str:
    """Return `count or 1` as a conditional expression, if its first operand can be evaluated twice."""
    match node:
        case ast.BoolOp(ast.Or(), [first, second]) if site.facts.always(node, lambda x: x.type in (int, float)):
            is_repeatable = not bound(first) and not first_effect(first, site.facts.resolve, lambda _: False)
            if is_repeatable and site.facts.is_number(first):
                return f"({site.atom(first)} if {site.atom(first)} != 0 else {site.atom(second)})"
    return ""


def _is_logic(site: Site, node: ast.expr) -> bool:
    match node:
        case ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return True
        case ast.Compare(_, ops):
            return len(ops) > 1 or isinstance(ops[0], ast.In | ast.NotIn)
    return site.calls(node, torch.allclose, torch.equal, any, all)
