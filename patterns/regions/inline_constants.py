from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.regions.legal import Legal, in_callees
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site

SUMMARY = "numbers become tensors inside the graph"


class InlineConstants(Pattern):
    """Inside control flow, `x[i] = 0` and `torch.tensor(0.5)` make their number with `full`.

    Both otherwise store a constant tensor in the graph of a branch or loop, which `run_decompositions` cannot handle.
    Values and dtypes are the same.

    Why it is right: `full` with no axes makes the tensor that torch would have made of the number.
    """

    name = "inline-constants"
    rank = 195
    kinds = (Kind.TRACE, Kind.DATA, Kind.GUARD)
    examples = (
        Example(
            """
            def halved(self, x):
                x = x * torch.tensor(0.5)
                x[0] = 0
                return x

            def forward(self, x):
                if x.sum() > 0:
                    x = self.halved(x)
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * torch.tensor([1.0, 2.0, 3.0, 4.0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def halved(self, x):
            x = x * torch.full((), 0.5, dtype=torch.get_default_dtype())
            x[0] = x.new_full((), 0)
            return x

        def forward(self, x):
            x = _cond(x.sum() > 0, lambda: self.halved(x), lambda: x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost:
            return
        legal, calls = Legal(site), [x for x in site.everywhere(ast.Call) if site.node in (x, *x.args[:1])]
        if site.obstacle.cause is Cause.STORED_CONSTANT:
            for new in in_callees(site, Legal.constant, _may_store_constant):
                yield site.edit(SUMMARY).replace_all(new)
        elif site.obstacle.kind is not Kind.TRACE and legal.of(calls, legal.constant):
            yield site.edit(SUMMARY).replace_all(legal.replace)


def _may_store_constant(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_store or (isinstance(node, ast.Call) and ast.unparse(node.func).lower().endswith("tensor"))
