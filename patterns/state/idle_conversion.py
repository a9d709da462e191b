from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.patterns.state import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site

_CONVERSIONS = ("to", "type", "float", "half", "bfloat16", "double", "cpu", "cuda")


class IdleConversion(Pattern):
    """A submodule that `forward` moves to the dtype or device that it already has is left alone under export.

    Export cannot swap a module's parameters, even for themselves.

    Why it is right: the patch checks during export that no parameter or buffer would change, and raises otherwise.
    """

    name = "idle-conversion"
    rank = 95
    kinds = (Kind.TRACE,)
    examples = (
        Example(
            """
            def forward(self, x):
                self.linear = self.linear.to(x.dtype)
                return self.linear(x)
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return self.linear(x.to(self.linear.weight.dtype))
            """,
            "torch.randn(3, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            self.linear = _converted(self.linear, "to", x.dtype)
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            match call.func:
                case ast.Attribute(module, method) if method in _CONVERSIONS and site.facts.is_a(module, nn.Module):
                    edit = site.edit(
                        f"export leaves `{ast.unparse(module)}` in the dtype and on the device that it has"
                    )
                    arguments = [site.code(module), f'"{method}"', *map(site.code, call.args)]
                    arguments += map(ast.unparse, call.keywords)
                    yield edit.replace(call, f"{site.helper(runtime._converted)}({', '.join(arguments)})")
