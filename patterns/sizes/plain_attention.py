from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Example, Kind, Pattern
from autofix.rewrite.site import Site


class PlainAttention(Pattern):
    """`scaled_dot_product_attention` is spelled out where its length may be 0 or 1, or the back end rejects it.

    torch's own must know both facts in order to pick a kernel. Two matrix products and a softmax need neither, and a
    row with no key to attend to still gives zeros. The exported program loses the fused kernels; eager mode keeps them.

    Why it is right: these are the products and the softmax that define the operator.
    """

    name = "plain-attention"
    rank = LAST_RESORT + 5
    kinds = (Kind.DATA, Kind.TRACE, Kind.TARGET)
    examples = (
        Example(
            """
            def forward(self, x):
                kept = x[x[:, 0] > 0][None, None]
                return F.scaled_dot_product_attention(kept, kept, kept, is_causal=True)
            """,
            "torch.randn(6, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return F.scaled_dot_product_attention(x, x, x)
            """,
            "torch.randn(2, 6, 4)",
            "({1: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            kept = x[x[:, 0] > 0][None, None]
            return _attention(kept, kept, kept, is_causal=True)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            if site.is_innermost and site.calls(call, nn.functional.scaled_dot_product_attention):
                edit = site.edit("attention is spelled out under export")
                edit.notes.append("the exported attention keeps all its scores in memory, and can cost more than 2x")
                yield edit.replace(call.func, site.helper(runtime._attention))
