from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.analysis.names import same
from autofix.diagnose.obstacle import Kind
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Example, Pattern
from autofix.rewrite.site import Site
from autofix.source.layout import block

_CONVERSIONS = ("to", "type", "float", "half", "bfloat16", "double", "cpu", "cuda")


class IdleConversion(Pattern):
    """A submodule that `forward` moves to the dtype or device that it already has is left alone under export.

    Export cannot swap a module's parameters, even for themselves. If the conversion would change anything, the
    exported program fails or differs, and the repair is refused.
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
            if not torch.compiler.is_exporting():
                self.linear = self.linear.to(x.dtype)
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        statement = site.statement
        for call in site.nearby(ast.Call):
            match call.func:
                case ast.Attribute(module, method) if method in _CONVERSIONS and site.facts.is_a(module, nn.Module):
                    edit = site.edit(
                        f"export leaves `{ast.unparse(module)}` in the dtype and on the device that it has"
                    )
                    is_stored_back = isinstance(statement, ast.Assign) and same(statement.targets[0], module)
                    if site.parents[call] is statement and (is_stored_back or isinstance(statement, ast.Expr)):
                        code = block(f"if not {EXPORTING}", site.block([statement]))
                        yield edit.replace_statements(statement, statement, code)
                    else:
                        yield edit.replace(call, f"({site.code(module)} if {EXPORTING} else {site.code(call)})")
