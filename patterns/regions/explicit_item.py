from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.regions.legal import Legal, in_callees, trips_on_scalar_index
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Frame, FunctionId


class ExplicitItem(Pattern):
    """A 0-d tensor used as an index, a bound or a size is read with `.clone().item()` inside control flow.

    Within `torch.cond` and `torch.while_loop`, torch does not turn such a tensor into a number by itself, and cannot
    read a number from a view. torch 2.11 needs such an index read outside them too.

    Why it is right: Python reads the same number from the tensor wherever it needs one.
    """

    name = "explicit-item"
    rank = 190
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def top(self, x):
                return x[x[:, 0].argmax()]

            def forward(self, x):
                if x.sum() > 0:
                    x = x - self.top(x)
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x - x[x[:, 0].argmax()]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def top(self, x):
            return x[x[:, 0].argmax().item()]

        def forward(self, x):
            x = _cond(x.sum() > 0, lambda: x - self.top(x), lambda: x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        in_operator = any(
            _is_lowered_block(site, frame.function) or _is_in_lambda(site, frame) for frame in site.obstacle.frames
        )
        is_view_error = site.obstacle.cause is Cause.FAKE_CALL
        if not site.is_innermost or not (in_operator or is_view_error or trips_on_scalar_index(site, ast.Load)):
            return
        legal = Legal(site)

        def listed(node: ast.AST) -> str | None:
            if not is_view_error or not (call := site.operation(node, "tolist")) or site.facts.rank(call.args[0]) != 1:
                return None
            each = site.fresh("number")
            return f"[{each}.clone().item() for {each} in {site.atom(call.args[0], legal.replace)}.unbind()]"

        new = legal.of(site.function.body, legal.item, listed)
        if any(is_view_error or site.frame.covers(node) or site.frame.within(node) for node in new):
            yield site.edit("numbers are read from tensors explicitly").replace_all(new)
        if is_view_error:  # the error names only the operator, and its body may call other functions
            for found in in_callees(site, Legal.item, lambda node: getattr(node, "attr", "") == "item"):
                yield site.edit("numbers are read from tensors explicitly").replace_all(found)


def _is_lowered_block(site: Site, key: FunctionId) -> bool:
    """A nested function that a fix made, or that Dynamo traces, as against a decorator's wrapper."""
    is_new = key not in site.patches.patch(key.path).original.functions
    return ".<locals>." in key.qualname and (is_new or not site.obstacle.sizes)


def _is_in_lambda(site: Site, frame: Frame) -> bool:
    nodes = ast.walk(site.patches.function(frame.function))
    return any(isinstance(node, ast.Lambda) and frame.within(node) for node in nodes)
