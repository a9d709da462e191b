from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.branches import runtime
from autofix.patterns.regions.crossing import ANYTHING
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


class FlatResults(Pattern):
    """The branches of `torch.cond` return flat tensors with their sizes, where an inner size depends on data.

    `torch.cond` cannot merge the strides of such results.

    Why it is right: a `view` with the same sizes undoes the flattening.
    """

    name = "flat-results"
    rank = 56
    kinds = (Kind.TRACE,)
    causes = (Cause.UNBACKED_STRIDES,)
    examples = (
        Example(
            """
            def forward(self, x):
                if x.sum() > 0:
                    count = x.argmax().item() * x.argmin().item() + 1
                    return x.new_ones(2, count, 4)
                return x.expand(2, 5, 4)
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return x[x > 0] if x.sum() > 0 else x[0]
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def if_true():
                count = x.argmax().item() * x.argmin().item() + 1
                return x.new_ones(2, count, 4)

            return _cond(x.sum() > 0, _with_flat_results(if_true), _with_flat_results(lambda: x.expand(2, 5, 4)))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in (each for each in site.nearby(ast.Call) if site.is_innermost and site.calls_helper(each, "_cond")):
            edit = site.edit("the branches return flat tensors")
            wrapper = site.helper(runtime._with_flat_results, *ANYTHING)
            yield edit.replace_all({branch: f"{wrapper}({site.code(branch)})" for branch in call.args[1:3]})
