from __future__ import annotations

import ast
import bisect
from collections.abc import Iterator, KeysView

from autofix.analysis.names import same
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.sizes import runtime_arithmetic
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class TableSearch(Pattern):
    """A size or a tensor's value is sought in a fixed set, dict or sorted list by comparing it with each entry.

    A traced number has no hash, so `token in self.stop_ids` reads the set as a tuple. `bisect` counts the entries that
    come before the number.

    Why it is right: a set of integers holds a number just if one of them equals it. In a sorted list, the entries
    that bisection passes are the ones counted, and export raises if the list is not sorted.
    """

    name = "table-search"
    rank = 100
    kinds = (Kind.DATA, Kind.GUARD, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                token = x[0].argmax().item()
                return x * 0 if token in self.stop_ids else x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="stop_ids={0, 2}",
        ),
        Example(
            """
            def forward(self, x):
                from bisect import bisect_left

                size = self.buckets[bisect_left(self.buckets, x.shape[0])]
                return F.pad(x, (0, 0, 0, size - x.shape[0]))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="buckets=[8, 16, 64]",
        ),
        Example(
            """
            def forward(self, x):
                return x * 0 if x[0].argmax() in self.stop_ids else x * int(x.sum())
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="stop_ids={0, 2}",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            token = x[0].argmax().item()
            return _cond(_any([item_2 == token for item_2 in tuple(self.stop_ids)]), lambda: x * 0, lambda: x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in site.nearby(ast.expr):
            match node:
                case ast.Compare(item, [ast.In() | ast.NotIn()], [ast.Name() | ast.Attribute() | ast.Call() as table]):
                    is_hashed = site.facts.is_a(table, set | frozenset | dict | KeysView)
                    if is_hashed and site.facts.is_a(item, int) and _is_sought(site, item, table, {int}):
                        require_plain_lookup(site, table, "__contains__")
                        edit = site.edit(f"`{ast.unparse(item)}` is compared with each entry of `{ast.unparse(table)}`")
                        yield edit.replace(table, f"tuple({site.code(table)})")
                case ast.Call(_, [table, item], []) if site.calls(node, bisect.bisect_left, bisect.bisect_right):
                    if site.facts.is_number(item) and _is_sought(site, item, table, {int, float}):
                        require_plain_lookup(site, table, "__getitem__")
                        is_right = site.calls(node, bisect.bisect_right)
                        code = f"{site.helper(runtime_arithmetic._bisected)}({site.code(table)}, {site.code(item)}"
                        edit = site.edit(f"`{ast.unparse(node)}` counts the entries that come first")
                        yield edit.replace(node, code + ", right=True" * is_right + ")")


def _is_sought(site: Site, item: ast.expr, table: ast.expr, kinds: set[type]) -> bool:
    """Tell whether a traced number is sought in a table of these kinds that the inputs do not change."""
    if site.facts.is_static(item) or site.facts.varies(table) or not (scopes := site.scopes(site.statement)):
        return False
    if any(isinstance(each.ctx, ast.Store) and same(each.value, table) for each in site.everywhere(ast.Subscript)):
        return False  # a cache
    found = [site.run(f"found = {site.code(table)}", each)["found"] for each in scopes]
    return all(len(each) and {*map(type, each)} <= kinds for each in found)
