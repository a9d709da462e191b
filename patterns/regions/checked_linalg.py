from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.regions.legal import CHECKED, Legal, in_callees
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Pattern
from autofix.rewrite.site import Site


class CheckedLinalg(Pattern):
    """Inside control flow, `inv`, `solve` and `cholesky` become their `_ex` forms and a `torch._check`.

    Each of them looks for a failure with an operator that `run_decompositions` cannot handle in a branch or loop.
    Eager mode calls torch's own.

    Why it is right: torch defines each as its `_ex` form, followed by a check that `info` is 0.
    """

    name = "checked-linalg"
    rank = 196
    causes = (Cause.CHECK_INSIDE,)
    examples = (
        Example(
            """
            def forward(self, x):
                if x.sum() > 0:
                    x = x @ torch.linalg.inv(torch.eye(4) + x.t().tanh() @ x.tanh())
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                mean, spread = torch.zeros(4), torch.eye(4)
                for row in x.tanh():
                    gain = spread @ (spread + torch.eye(4)).inverse()
                    mean = mean + torch.linalg.solve(torch.linalg.cholesky(spread), gain @ (row - mean))
                    spread = spread - gain @ spread + torch.eye(4)
                return mean
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x @ torch.linalg.inv(torch.eye(4) + x.t().tanh() @ x.tanh())
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            x = _cond(x.sum() > 0, lambda: x @ _linalg("inv", torch.eye(4) + x.t().tanh() @ x.tanh()), lambda: x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for new in in_callees(site, Legal.linalg, _may_check) if site.is_innermost else ():
            yield site.edit("failures of linear algebra are checked with torch._check").replace_all(new)


def _may_check(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in (*CHECKED, "inverse")
