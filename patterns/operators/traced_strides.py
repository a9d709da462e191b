from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.patterns.operators import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site


class TracedStrides(Pattern):
    """Under export, `as_strided` views a copy that has the strides which export saw.

    Export turns `x.stride()` into a constant, drops `contiguous()` where the example needs none, and does not check the
    strides of an input. On a transposed or sliced input the view would then silently read other entries.

    Why it is right: the copy has the values and the strides from which the code computed the view. A view that is
    written to, or that has an offset of its own, is left alone.
    """

    name = "traced-strides"
    rank = 153
    kinds = (Kind.MISMATCH,)
    causes = (Cause.STRIDES,)
    examples = (
        Example(
            """
            def forward(self, x):
                step = x.stride(1)
                return x.as_strided((x.size(0), 4, 2), (x.stride(0), 2 * step, step)).sum(2)
            """,
            "torch.randn(5, 8)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                y = torch.cat([x[:, 0], x[:, 1]])
                return y.as_strided((x.size(0), 2), (2, 1))
            """,
            "torch.randn(5, 8)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            step = x.stride(1)
            return _with_traced_strides(x).as_strided((x.size(0), 4, 2), (x.stride(0), 2 * step, step)).sum(2)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in (each for each in site.nearby(ast.Call) if site.frame.covers(each)):
            arguments = [*call.args, *(each.value for each in call.keywords)]
            match call.func:
                case _ if site.calls(call, torch.as_strided) and call.args:
                    viewed = arguments.pop(0)
                case ast.Attribute(viewed, "as_strided") if site.facts.is_tensor(viewed):
                    pass
                case _:
                    continue
            if len(arguments) != 2 or site.is_written_later(call):
                raise Decline("the view has an offset of its own or is written to, so a copy cannot stand in")
            edit = site.edit(f"under export, `{ast.unparse(viewed)}` keeps the strides that export saw")
            yield edit.replace(viewed, f"{site.helper(runtime._with_traced_strides)}({site.code(viewed)})")
