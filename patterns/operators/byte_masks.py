from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class ByteMasks(Pattern):
    """A `uint8` tensor that `torch.where` takes as its condition becomes a `bool` one.

    Eager mode still accepts this older spelling of a mask, and tracing does not.

    Why it is right: `where` itself converts such a condition to `bool`.
    """

    name = "byte-masks"
    rank = 154
    kinds = (Kind.TRACE,)
    examples = (
        Example(
            """
            def forward(self, x):
                return torch.where((x > 0).byte(), x, -x / 2)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.where(x > 0, x, x.byte())
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return torch.where((x > 0).byte().bool(), x, -x / 2)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        calls = (call for call in site.everywhere(ast.Call) if site.calls(call, torch.where))
        masks = [mask for call in calls if (mask := argument(call, 0, "condition"))]
        masks = [mask for mask in masks if site.facts.dtype(mask) == torch.uint8]
        if any(site.statement_of(mask) is site.statement for mask in masks):
            yield site.edit("the mask becomes `bool`").replace_all({x: f"{site.atom(x)}.bool()" for x in masks})
