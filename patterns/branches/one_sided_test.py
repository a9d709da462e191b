from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from autofix.inputs.sample import Trait
from autofix.observe.facts import Value
from autofix.observe.probes import forced, probed
from autofix.patterns.branches import runtime
from autofix.patterns.branches.predicates import Predicates
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.torch_private import TorchDispatchMode, tree_leaves
from autofix.verification.compare import Comparison, no_noise
from autofix.verification.coverage import Watched, find_rare_outcomes
from autofix.verification.suite import Case

MOST_INPUTS = 48
# What these do to a value does not depend on the value, so agreement on random values shows agreement on all.
_VALUE_BLIND = {
    "view", "_unsafe_view", "reshape", "slice", "select", "permute", "transpose", "t", "unsqueeze", "squeeze", "expand",
    "alias", "detach", "clone", "_to_copy", "copy", "cat", "stack", "split", "split_with_sizes", "unbind", "flip",
    "roll", "repeat", "index", "index_select", "index_put", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d",
    "replication_pad1d", "replication_pad2d", "masked_fill", "fill", "zero", "zeros", "ones", "full", "empty", "arange",
    "new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like", "full_like", "empty_like",
    "scalar_tensor", "lift_fresh", "upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d",
    "upsample_nearest1d", "upsample_nearest2d", "as_strided", "unfold", "mean", "sum", "add",
}  # fmt: skip


class OneSidedTest(Pattern):
    """A test of a size whose two sides give the same result always takes one of them under export.

    That covers shortcuts such as skipping a resize to the same size, a causal mask for a single token, or a table
    that is already cached. The sides may differ only in operations that make tables, move values or are linear in
    them, and the model's result must have been the same on the inputs that take the other side. A static size keeps
    its own side, and so does eager mode.
    """

    name = "one-sided-test"
    rank = 310
    examples = (
        Example(
            """
            def forward(self, x):
                if x.shape[2] == 8:
                    return x
                return F.interpolate(x, size=8, mode="linear")
            """,
            "torch.randn(1, 2, 5)",
            "({2: n},)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                x = x[:, :, : lengths.max().item()]
                return F.scaled_dot_product_attention(x, x, x, is_causal=True if x.shape[2] > 1 else False)
            """,
            "torch.randn(3, 2, 6, 4), torch.tensor([6, 2, 4])",
            "({0: n, 2: m}, {0: n})",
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
            return F.interpolate(x, size=8, mode="linear")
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
                if _changes_state(site, sides[kept][:1]):
                    edit.assumptions.append(
                        "the exported program keeps no cache between calls; it equals a fresh module's first call"
                    )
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


def _changes_state(site: Site, cases: list[Case]) -> bool:
    run = site.suite.reference.run
    return any(run(case.sample) and run.changed for case in cases)


def _is_the_same(site: Site, test: ast.expr, kept: bool, cases: list[Case]) -> bool:
    suite = site.suite
    free = probed(suite, site.patches, {site.outer_key: [test]}, lambda node, value: None)
    one_sided = forced(suite, site.patches, site.outer_key, test, kept)
    for case in cases[:MOST_INPUTS]:
        before, after = _Operations(free.held), _Operations(one_sided.held)
        want, got = free(case.sample, before), one_sided(case.sample, after)
        if got.error or before.seen != after.seen or Comparison().difference(got.result, want.result, no_noise):
            return False
    return True


class _Operations(TorchDispatchMode):
    """Counts the operations that look at floats which came from inputs or parameters, with their constants."""

    def __init__(self, held: set[int]) -> None:
        super().__init__()
        self._held, self._tables = held, dict[int, torch.Tensor]()
        self.seen: Counter[Any] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = str(func).split(".")[1].removesuffix("_"), tree_leaves((args, kwargs))
        floats = [x for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
        is_table = all(self._is_table(x) for x in operands if isinstance(x, torch.Tensor))
        if floats and name not in _VALUE_BLIND and not is_table:
            self.seen[name, *(x for x in operands if type(x) in (int, float) and x)] += 1
        result = func(*args, **(kwargs or {}))
        for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if is_table:
                self._tables[id(tensor)] = tensor
            else:
                self._tables.pop(id(tensor), None)
        return result

    def _is_table(self, tensor: torch.Tensor) -> bool:
        """Made from sizes and stored constants alone."""
        return id(tensor) in self._tables or (id(tensor) in self._held and not isinstance(tensor, torch.nn.Parameter))
