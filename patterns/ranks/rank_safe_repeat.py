from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.ranks import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import MAX_RANK


class RankSafeRepeat(Pattern):
    """`repeat` and `tile` with five or more axes become one `expand` for each repeated axis.

    Torch-TensorRT up to 2.13 lowers `repeat` through a tensor of twice the rank, and TensorRT stops at 8. The new form
    passes through rank 3 only. It tiles axes of any size, and returns a contiguous copy that may be written in place.

    Why it is right: expanding a new axis and merging it with the next is what `repeat` does along one axis.
    """

    name = "rank-safe-repeat"
    rank = 100
    kinds = (Kind.TARGET,)
    examples = (
        Example(
            """
            def forward(self, x):
                return x[:, None].repeat(1, 3, 1, 2, 1)
            """,
            "torch.randn(2, 3, 4, 5)",
            "({0: n},)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                grid = torch.tile(x, dims=(2, 1)).repeat(repeats=[x.shape[0], 1, 1, 1, 1, 1, 1, 2])
                grid[..., 0] = 0
                return grid
            """,
            "torch.randn(2, 3, 2, 1, 2)",
            "({0: n},)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                return x.repeat(1, 3, 1, 2)
            """,
            "torch.randn(2, 3, 4, 5)",
            target="tensorrt",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _repeat(x[:, None], 1, 3, 1, 2, 1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        calls = {
            node: call
            for node in site.everywhere(ast.Call)
            if (call := site.operation(node, "repeat", "tile")) and _may_pass_limit(site, node, call)
        }
        if not any(node in calls for node in site.nearby(ast.Call)):
            return
        is_plain = all(len(call.args) > 2 and site.operation(node, "repeat") for node, call in calls.items())
        helper = site.helper(runtime._repeat, *([] if is_plain else ["loose_counts"]))
        edit = site.edit("repeat becomes expand, one axis at a time")
        replacements: dict[ast.expr, str] = {}
        for node, call in sorted(calls.items(), key=lambda item: len(ast.dump(item[0]))):
            keywords = sorted(call.keywords, key=lambda keyword: keyword.arg != "input")
            operands = [*call.args, *(keyword.value for keyword in keywords)]
            replacements[node] = f"{helper}({', '.join(site.code(each, replacements) for each in operands)})"
        for replaced, code in replacements.items():
            edit.replace(replaced, code)
        yield edit


def _may_pass_limit(site: Site, node: ast.Call, call: ast.Call) -> bool:
    ranks = [len(value.shape) for value in site.facts.values(node) if value.shape is not None]
    return 2 * max(ranks, default=len(call.args) - 1) > MAX_RANK
