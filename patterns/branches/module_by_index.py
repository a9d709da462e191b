from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.patterns.branches import runtime
from autofix.patterns.branches.untaken import doubts_about
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class ModuleByIndex(Pattern):
    """A submodule picked by a tensor value, `heads[i](x)`, becomes all of them and a gather under export.

    They must return tensors of one shape. The exported program pays for every submodule; eager mode runs only the one.

    Why it is right: the gather keeps the result of the submodule that was picked. If one of them holds an operator that
    may raise on values, such as a lookup, the verdict is `inconclusive`.
    """

    name = "module-by-index"
    rank = 260
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                return self.heads[x.sum(0)[:3].argmax()](x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="heads=nn.ModuleList(nn.Linear(4, 2) for _ in range(3))",
        ),
        Example(
            """
            def forward(self, x):
                return self.heads[x.sum(0)[:3].argmax()](x)
            """,
            "torch.randn(5, 4)",
            layers="heads=nn.ModuleList(nn.Linear(4, size) for size in (1, 2, 3))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _picked(self.heads, x.sum(0)[:3].argmax())(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            match call.func:
                case ast.Subscript(table, index) if site.facts.is_a(table, nn.ModuleList | nn.Sequential):
                    if site.facts.is_tensor(call) and not site.facts.is_static(index):
                        edit = site.edit(f"all of `{ast.unparse(table)}` run under export, and one result is kept")
                        edit.notes.append(f"the exported program pays for all of `{ast.unparse(table)}`")
                        options = range(site.facts.values(table)[0].length or len(site.facts.constant(table)))
                        edit.doubts += doubts_about(
                            site, index, options, range(call.lineno, (call.end_lineno or 0) + 1)
                        )
                        helper = site.helper(runtime._picked)
                        yield edit.replace(call.func, f"{helper}({site.code(table)}, {site.code(index)})")
