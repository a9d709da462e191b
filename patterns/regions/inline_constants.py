from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.regions.legal import Legal
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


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
            def forward(self, x):
                if x.sum() > 0:
                    x = x * torch.tensor(0.5)
                    x[0] = 0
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
        def forward(self, x):
            def if_true(x):
                x = x * torch.full((), 0.5, dtype=torch.get_default_dtype())
                x[0] = x.new_full((), 0)
                return x

            def if_false(x):
                return x

            x = _cond(x.sum() > 0, if_true, if_false, x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost:
            return
        legal, code = Legal(site), list[ast.AST]()
        if site.obstacle.cause is Cause.STORED_CONSTANT:
            is_inner = site.function is not site.source.functions[site.outer_key]
            code += (
                [site.function] if is_inner else [*site.everywhere(ast.FunctionDef)[1:], *site.everywhere(ast.Lambda)]
            )
        elif site.obstacle.kind is not Kind.TRACE:
            code += [call for call in site.everywhere(ast.Call) if site.node in (call, *call.args[:1])]
        if new := legal.of(code, legal.constant):
            yield site.edit("numbers become tensors inside the graph").replace_all(new)
