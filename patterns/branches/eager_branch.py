from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Cause, Decline, Example, Pattern
from autofix.rewrite.site import Site


class EagerBranch(Pattern):
    """Code that asks `is_exporting()`, and then computes something else, takes its eager branch under export too.

    For ONNX, so does code that asks `is_in_onnx_export()`.
    Libraries keep such branches for older exporters. One stays as long as it gives the original's results.

    Why it is right: the question is a function without arguments, so no input changes its answer. The program then
    holds the very code that eager mode runs.
    """

    name = "eager-branch"
    rank = 94
    causes = (Cause.EXPORT_BRANCH,)
    examples = (
        Example(
            """
            def forward(self, x):
                if torch.compiler.is_compiling():
                    return F.gelu(x, approximate="tanh")
                return F.gelu(x)
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return x + x if torch.compiler.is_exporting() else 2 * x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if False if torch.compiler.is_exporting() else torch.compiler.is_compiling():
                return F.gelu(x, approximate="tanh")
            return F.gelu(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        call, answer = site.node, site.facts.constant(site.node)
        assert isinstance(call, ast.Call)
        owner = getattr(call.func, "value", None)
        if not isinstance(answer, bool) or (owner and not site.facts.is_a(owner, type(ast))):
            raise Decline(f"`{ast.unparse(call)}` may depend on more than whether the model is being exported")
        code = f"{answer} if {EXPORTING} else {site.code(call)}"
        code = code if isinstance(site.parents[call], ast.stmt) else f"({code})"
        code = str(answer) if site.calls(call, torch.compiler.is_exporting) else code
        yield site.edit(f"export takes `{ast.unparse(call)}` as {answer}, as eager mode does").replace(call, code)
