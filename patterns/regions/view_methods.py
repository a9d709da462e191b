from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.regions.legal import VIEW_METHODS, is_view_attribute
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import record


class ViewMethods(Pattern):
    """In a function that a branch or loop calls, `x.T`, `x.mT` and `x.data` become method calls.

    torch takes such an attribute of an outer tensor for a second input of the branch or loop, and then rejects the two
    for sharing memory. The methods give the same views.

    Why it is right: torch defines those attributes as these methods.
    """

    name = "view-methods"
    rank = 180
    kinds = (Kind.TRACE,)
    examples = (
        Example(
            """
            def mix(self, x):
                return x @ x.T @ x

            def forward(self, x):
                if x.sum() > 0:
                    x = self.mix(x)
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x @ x.T
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def if_true(x):
                x = x @ x.t() @ x
                return x

            def if_false(x):
                return x

            x = _cond(x.sum() > 0, if_true, if_false, x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if site.obstacle.cause not in (Cause.ALIASING, Cause.STORED_CONSTANT):
            return
        # The error names no line, and the attribute may be in any function that the branch or loop calls.
        executed = site.suite.calls.executed
        functions = [key for key in executed if key in site.source.functions and "<" not in key.qualname]
        for keys in ([site.outer_key], functions):
            views = {key: list(filter(is_view_attribute, ast.walk(site.source.functions[key]))) for key in keys}
            seen = record(site.suite, site.patches, {key: found for key, found in views.items() if found})
            edit, changed = site.edit("views are taken by methods"), False
            for node, runs in seen.items():
                values = [value for run in runs for value in run]
                if all(each.is_tensor and (node.attr != "T" or len(each.shape or ()) <= 2) for each in values):
                    changed = bool(edit.replace(node, f"{site.atom(node.value)}.{VIEW_METHODS[node.attr]}"))
            if changed:
                yield edit
