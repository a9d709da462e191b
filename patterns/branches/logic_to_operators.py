from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import bound
from autofix.analysis.purity import first_effect
from autofix.patterns.branches.predicates import Predicates, blocked_test
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom


class LogicToOperators(Pattern):
    """A flag computed with `and`, `or`, `not`, `in` or `torch.allclose` from tensor values uses `&`, `|` and `~`.

    Python's own operators need the truth value at once. An operand that could raise stays behind its guard.
    `count or 1` becomes a conditional expression, for the branch patterns.

    Why it is right: on flags, `&`, `|` and `~` have the same truth tables, and evaluating an operand has no effect.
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
        yield edit.replace(node, code if isinstance(site.parents[node], ast.stmt) else atom(code))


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
