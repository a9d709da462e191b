from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.branches import runtime
from autofix.patterns.branches.predicates import Predicates
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import (
    Arithmetic,
    Case,
    Comparison,
    Trait,
    Value,
    Watched,
    find_rare_outcomes,
    forced,
    no_noise,
    probed,
)

MOST_INPUTS = 48


class OneSidedTest(Pattern):
    """A test of a size whose two branches give the same result always takes one of them under export.

    That covers shortcuts such as skipping a resize to the same size, a causal mask for a single token, or a table
    that is already cached. The branches may differ only in operations that make tables, move values or are linear in
    them. A static size keeps its own branch, and so does eager mode.

    Why it is right: that is not shown. Only the sizes drawn say that the branches agree, so this pattern comes last,
    and its verdict is `inconclusive`.
    """

    name = "one-sided-test"
    rank = LAST_RESORT + 20
    examples = (
        Example(
            """
            def forward(self, x):
                if x.shape[2] == 8:
                    return x
                return F.interpolate(x, size=8, mode="nearest")
            """,
            "torch.randn(1, 2, 5)",
            "({2: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.shape[0] > 8:
                    x = x.clamp(-1e30, 1e30)
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if _taken_as(False, x.shape[2] == 8):
                return x
            return F.interpolate(x, size=8, mode="nearest")
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost or (test := _blocked_size_test(site)) is None:
            return
        find_rare_outcomes(site.suite, [Watched(site.patches, site.outer_key, test, test)])
        sides = _cases_by_outcome(site, test)
        # The rarer side is the likelier shortcut.
        for kept in sorted((True, False), key=lambda outcome: -len(sides[outcome])):
            if sides[not kept] and _is_the_same(site, test, kept, sides[not kept]):
                code = Predicates(site).of(test).code
                edit = site.edit(f"export takes `{ast.unparse(test)}` as {kept}, which gives the same result")
                edit.watched.append(test)
                edit.doubts.append(f"only the sizes drawn show that both branches of `{ast.unparse(test)}` agree")
                yield edit.replace(test, f"{site.helper(runtime._taken_as)}({kept}, {code})")
                return
        raise Decline(f"the sides of `{ast.unparse(test)}` are not shown to give the same result")


def _blocked_size_test(site: Site) -> ast.expr | None:
    """The first comparison of dynamic sizes in the code that export stumbled on."""
    facts = site.facts
    for node in sorted(site.nearby(ast.expr), key=site.source.span):
        is_comparison = isinstance(node, ast.Compare) or site.calls(node, any, all)
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else getattr(node, "args", [node])
        operands = operands if is_comparison else [node]
        parent = site.parents[node]
        is_tested = is_comparison or getattr(parent, "test", None) is node and not facts.is_a(node, bool)
        # A test that a branch operator has taken over was already passed by here.
        is_new = not (isinstance(parent, ast.Call) and ast.unparse(parent.func).startswith(("_taken_as", "_cond")))
        is_blocked = site.frame.covers(node) or site.frame.within(node)
        is_on_sizes = all(facts.always(each, _is_sizes) for each in operands) and not facts.is_static(node)
        if is_tested and is_new and is_blocked and is_on_sizes and not isinstance(parent, ast.Assert | ast.While):
            return node
    return None


def _is_sizes(value: Value) -> bool:
    return issubclass(value.type, int | type(None)) or (bool(value.items) and all(map(_is_sizes, value.items)))


def _cases_by_outcome(site: Site, test: ast.expr) -> dict[bool, list[Case]]:
    seen: set[bool] = set()
    runner = probed(site.suite, site.patches, {site.outer_key: [test]}, lambda node, value: seen.add(bool(value)))
    sides: dict[bool, list[Case]] = {True: [], False: []}
    for case in dict.fromkeys([*site.suite.observed, *site.suite.cases[: 2 * MOST_INPUTS]]):
        seen.clear()
        if not case.sample.traits & {Trait.STRAY, Trait.NON_FINITE}:
            runner(case.sample)
        for outcome in seen:
            sides[outcome].append(case)
    return sides


def _is_the_same(site: Site, test: ast.expr, kept: bool, cases: list[Case]) -> bool:
    suite = site.suite
    free = probed(suite, site.patches, {site.outer_key: [test]}, lambda node, value: None)
    one_sided = forced(suite, site.patches, site.outer_key, test, kept)
    for case in cases[:MOST_INPUTS]:
        before, after = Arithmetic(free.held), Arithmetic(one_sided.held)
        want, got = free(case.sample, before), one_sided(case.sample, after)
        if got.error or before.seen != after.seen or Comparison().difference(got.result, want.result, no_noise):
            return False
    return True
