from __future__ import annotations

import ast
import inspect
import random
from collections.abc import Iterator

import numpy
import torch

from autofix.analysis.names import bound
from autofix.analysis.purity import first_effect
from autofix.patterns.branches.kinds_of_flags import shows_kind_of_flag
from autofix.patterns.forms import is_tested
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Decline, Example, Pattern
from autofix.rewrite.site import Site

_DRAWS = (
    torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.bernoulli, torch.normal,
    torch.multinomial, random.random, random.uniform, random.randint, numpy.random.rand, numpy.random.random,
    numpy.random.uniform, numpy.random.randint,
)  # fmt: skip


class StaticFirst(Pattern):
    """In `a and b`, an operand that export knows moves ahead of one that it does not, and often settles the test.

    Only operands that can neither raise nor have an effect move: names, attributes of `self` or of a module, and their
    comparisons. Where the expression's value is kept, its last operand stays last, and only flags trade places.

    Why it is right: the operands that move cannot raise, and neither they nor those that they pass have an effect, so
    their order does not change the outcome. Skipping a random draw changes the distribution of no other.
    """

    name = "static-first"
    rank = 100
    examples = (
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 10 and self.training:
                    x = x / 10
                return self.linear(x)
            """,
            "torch.randn(3, 4)",
        ),
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 2 and x.sum() > 0:
                    x = x / 10
                return x
            """,
            "torch.randn(3, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if self.training and x.abs().max() > 10:
                x = x / 10
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for chain in site.nearby(ast.BoolOp):
            is_test = getattr(site.parents[chain], "test", None) is chain
            candidates = chain.values if is_test else chain.values[:-1]
            first_dynamic = next((value for value in chain.values if not site.facts.is_static(value)), None)
            if is_test and site.is_innermost and site.obstacle.cause is Cause.NEEDS_BOOL:
                first_dynamic = first_dynamic or chain.values[0]  # no input has changed it, yet export does not know it
            later = candidates[candidates.index(first_dynamic) + 1 :] if first_dynamic in candidates else []
            movable = [value for value in later if _is_inert(site, value) and site.facts.is_static(value)]
            if first_dynamic is None or not movable:
                continue
            start = chain.values.index(first_dynamic)
            for passed in chain.values[start : chain.values.index(movable[-1])]:
                if bound(passed) or first_effect(passed, site.facts.resolve, lambda node: _only_draws(site, node)):
                    raise Decline(f"`{ast.unparse(passed)}` may have an effect, and would be skipped")
            # `or` gives its first true operand and `and` its first false one, so only flags are alike.
            swapped = [each for each in chain.values[start : chain.values.index(movable[-1])] if each not in movable]
            swapped += movable * isinstance(chain.op, ast.Or)
            if not _is_only_tested(site, chain) and not _are_alike(site, chain, swapped):
                raise Decline(f"the order decides which operand `{ast.unparse(chain)}` gives")
            order = [*chain.values[:start], *movable, *(v for v in chain.values[start:] if v not in movable)]
            edit = site.edit(f"`{ast.unparse(movable[0])}` is tested before `{ast.unparse(first_dynamic)}`")
            for old, new in zip(chain.values, order):
                if old is not new:
                    edit.replace(old, site.atom(new) if isinstance(new, ast.BoolOp | ast.IfExp) else site.code(new))
            yield edit


def _is_only_tested(site: Site, node: ast.expr) -> bool:
    parent = site.parents[node]
    if isinstance(parent, ast.BoolOp):
        return _is_only_tested(site, parent)
    return is_tested(site, node) or isinstance(parent, ast.comprehension) or site.calls(parent, bool)


def _are_alike(site: Site, chain: ast.BoolOp, operands: list[ast.expr]) -> bool:
    """Tell whether they are flags, and no later code could tell a tensor among them from Python's bool."""
    is_shown = any(map(site.facts.is_tensor, operands)) and shows_kind_of_flag(site, chain)
    return all(_is_flag(site, each) for each in operands) and not is_shown


def _is_flag(site: Site, node: ast.expr) -> bool:
    is_test = isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)
    return is_test or site.facts.always(node, lambda value: value.type is bool or value.dtype == torch.bool)


def _only_draws(site: Site, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or any(each.arg in ("out", None) for each in node.keywords):
        return False
    return any(site.facts.resolve(node.func) is each for each in _DRAWS)


def _is_inert(site: Site, node: ast.expr) -> bool:
    match node:
        case ast.Name() | ast.Constant():
            return True
        case ast.Attribute(owner):
            is_setting = inspect.ismodule(module := site.resolve(owner)) and hasattr(module, node.attr)
            return is_setting or (_is_inert(site, owner) and ast.unparse(owner).split(".")[0] == "self")
        case ast.UnaryOp(ast.Not(), operand):
            return _is_inert(site, operand)
        case ast.Compare(left, [operator], [right]):
            takes_anything = isinstance(operator, ast.Is | ast.IsNot | ast.Eq | ast.NotEq)
            are_numbers = site.facts.is_number(left) and site.facts.is_number(right)
            return (takes_anything or are_numbers) and _is_inert(site, left) and _is_inert(site, right)
    return False
