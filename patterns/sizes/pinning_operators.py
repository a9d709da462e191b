from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site

_FORMS: dict[Any, Any] = {
    torch.as_tensor: runtime._as_tensor,
    torch.linspace: runtime._linspace,
    torch.hann_window: runtime._hann_window,
    torch.nn.functional.one_hot: runtime._one_hot,
    torch.take_along_dim: runtime._take_along_dim,
}


class PinningOperators(Pattern):
    """`linspace`, `one_hot`, `as_tensor` and others that pin their sizes are spelled out under export.

    That also covers `hann_window` and `take_along_dim`. Eager mode calls torch's own.
    """

    name = "pinning-operators"
    rank = 155
    examples = (
        Example(
            """
            def forward(self, x):
                return x * torch.linspace(0, 1, x.shape[0])[:, None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                best = torch.take_along_dim(x, x.sum(1, keepdim=True).argsort(0), dim=0)
                return best * torch.hann_window(len(x))[:, None], F.one_hot(x.argmax(0), x.shape[0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * torch.linspace(0, 1, x.shape[1])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return x * _linspace(0, 1, x.shape[0])[:, None]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            form = next((form for function, form in _FORMS.items() if site.calls(call, function)), None)
            if form and (site.node is call or site.frame.column is None):
                yield site.edit(f"`{ast.unparse(call.func)}` is spelled out under export").replace(
                    call.func, site.helper(form)
                )
