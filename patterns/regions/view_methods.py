from __future__ import annotations

from collections.abc import Iterator

from autofix.patterns.regions.legal import Legal, in_callees, is_view_attribute
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


class ViewMethods(Pattern):
    """In a function that a branch or loop calls, `x.T`, `x.mT` and `x.data` become method calls.

    torch takes such an attribute of an outer tensor for a second input of the branch or loop, and then rejects the two
    for sharing memory. The methods give the same views.

    Why it is right: torch defines those attributes as these methods.
    """

    name = "view-methods"
    rank = 180
    kinds = (Kind.TRACE,)
    causes = (Cause.ALIASING, Cause.STORED_CONSTANT)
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
        def mix(self, x):
            return x @ x.t() @ x

        def forward(self, x):
            x = _cond(x.sum() > 0, lambda: self.mix(x), lambda: x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for new in in_callees(site, Legal.view, is_view_attribute) if site.is_innermost else ():
            yield site.edit("views are taken by methods").replace_all(new)
