from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.ranks import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import MAX_RANK


class RankSafeChain(Pattern):
    """A tensor that passes 8 axes between a reshape or `unfold` and the next reshape is kept flat under export.

    A permute on the way merges the axes that stay together, and is split if more than 8 are left. `expand`, `sum`,
    `mean` and `amax` work along one axis at a time. The chain may span statements and functions.

    Why it is right: a reshape keeps the order of the entries, so merging axes that stay together moves the same ones.
    """

    name = "rank-safe-chain"
    rank = 102
    kinds = (Kind.TARGET,)
    examples = (
        Example(
            """
            def forward(self, x):
                patches = x.view(-1, 2, 3, 2, 2, 2, 2, 2, 2)
                return patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 24)
            """,
            "torch.randn(4, 2, 3, 8, 8)",
            "({0: n},)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                windows = x.unfold(3, 2, 2).unfold(4, 2, 1).unfold(5, 3, 2)
                copies = torch.unsqueeze(windows.amax(-1), 1).expand(-1, 2, *[-1] * 7)
                return windows.transpose(1, -1).contiguous().flatten(-3), copies.mean((2, -1))
            """,
            "torch.randn(3, 2, 2, 4, 3, 5)",
            "({0: n},)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                return x.view(-1, 2, 2, 2, 2, 2, 2, 2, 2)
            """,
            "torch.randn(3, 256)",
            target="tensorrt",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            patches = _wide(x).view(-1, 2, 3, 2, 2, 2, 2, 2, 2)
            return patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 24)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        starts = []
        for node in site.everywhere(ast.Call):
            call = site.operation(node, "view", "reshape", "unflatten", "unsqueeze", "expand", "unfold")
            if call and call.args and (site.facts.rank(node) or 0) > MAX_RANK >= (site.facts.rank(call.args[0]) or 0):
                starts.append(call.args[0])
        helper = site.helper(runtime._wide)
        starts = [start for start in starts if not ast.unparse(start).startswith(f"{helper}(") or _is_longer(start)]
        if starts:
            edit = site.edit(f"`{ast.unparse(starts[0])}` is kept flat while it has more than {MAX_RANK} axes")
            for start in starts:
                edit.insert_at(start, f"{helper}(").insert_behind(start, ")")
            yield edit


def _is_longer(node: ast.expr) -> bool:
    """Whether more follows the helper's own call."""
    return not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name))
