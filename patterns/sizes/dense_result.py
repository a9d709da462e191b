from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class DenseResult(Pattern):
    """A result that export takes to be contiguous, and that some inputs leave strided, is copied under export.

    Padding by zero, for one, keeps its operand's strides. Export has by then turned each later `reshape` into a `view`,
    which fails on those inputs. Only calls that return a new tensor are wrapped, so no write loses its way.

    Why it is right: a copy has the same values, and nothing else holds the tensor that is copied.
    """

    name = "dense-result"
    rank = 745
    kinds = (Kind.MISMATCH,)
    works_at_source, works_on_stack = True, False
    examples = (
        Example(
            """
            def forward(self, x):
                padded = F.pad(x.T, (0, -x.shape[0] % 4))
                return padded.reshape(-1, 4).softmax(1)
            """,
            "torch.randn(7, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return F.pad(x.T, (0, 2)).reshape(-1)
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            padded = _dense(F.pad(x.T, (0, _padding_to(4, x.shape[0]))))
            return padded.reshape(-1, 4).softmax(1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        calls = [call for call in site.everywhere(ast.Call) if site.frame.covers(call) and _is_new_tensor(site, call)]
        if innermost := [call for call in calls if not any(each in calls for each in list(ast.walk(call))[1:])]:
            edit = site.edit(f"the result of `{ast.unparse(innermost[0].func)}` is made contiguous")
            for call in innermost:
                edit.replace(call, f"{site.helper(runtime._dense)}({site.code(call)})")
            yield edit


def _is_new_tensor(site: Site, call: ast.Call) -> bool:
    return site.facts.always(call, lambda value: value.is_tensor and not value.is_view)
