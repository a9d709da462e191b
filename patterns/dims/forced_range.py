from __future__ import annotations

from collections.abc import Iterator

import sympy

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Refinement, guards_at_failure, plainest_at, runs_at

FAR, NEAR = 2**31, 2000
MOST_TRACES = 4


class ForcedRange(Pattern):
    """A declared range that is wider than the model itself accepts is cut to what it accepts.

    A position table or a convolution kernel sets such a limit. The source does not change.

    Why it is right: the model is traced at a size beyond the limit, and fails there under guards that hold for the
    other sizes beyond it too. If that cannot be shown, the verdict is `inconclusive`.
    """

    name = "forced-range"
    rank = 60
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, x):
                return x + self.table.weight[: x.shape[0]]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="table=nn.Embedding(20, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return x[:20].sum(0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        n = torch.export.Dim("n", min=1, max=20)
        dynamic_shapes = ({0: n},)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition, suite = site.obstacle.condition, site.suite
        if condition is None or site.obstacle.excludes_valid_input or len(condition.free_symbols) != 1:
            return
        (variable,) = condition.free_symbols
        symbol = suite.shapes.symbols[str(variable)]
        if not symbol.declared or symbol.name not in site.dimension_names or not site.is_innermost:
            return

        def holds(size: int) -> bool:
            return condition.xreplace({variable: sympy.Integer(size)}) == sympy.true

        def edge(inside: int, outside: int) -> int:
            while not holds(outside) and abs(outside - inside) > 1:
                middle = (inside + outside) // 2
                inside, outside = (middle, outside) if holds(middle) else (inside, middle)
            return outside if holds(outside) else inside

        declared_low, declared_high = site.dimension_names[symbol.name]
        low, high = edge(symbol.example, max(declared_low, 1)), edge(symbol.example, declared_high or FAR)
        beyond = [*range(max(declared_low, 1), low)][-16:]
        beyond += [size for size in (high + 1, high + 2, 2 * high) if high < (declared_high or FAR) >= size]
        if not beyond:
            return
        example, reference = suite.shapes.sizes_of(suite.reference.example), suite.reference
        for size in beyond:
            sizes = suite.space.following(example | {symbol.name: size})
            if runs_at(suite.space, reference.accepts, sizes, 4):
                raise Decline(f"the original accepts {symbol.name} = {size}")
            if not suite.space.can_draw(sizes) or runs_at(suite.space, reference.may_accept, sizes, 4):
                raise Decline(
                    f"{symbol.name} = {size} costs too much to try on the original; declare the range that it takes"
                )
        top = None if high == FAR else high
        edit = site.edit(f"the model accepts {symbol.name} only from {low}" + (f" to {top}" if top else ""))
        top_end = declared_high or FAR
        unseen = [*range(max(declared_low, 1), low), *range(high + 1, min(top_end, high + NEAR) + 1)]
        unseen += [size for size in (*(2**n for n in range(32)), top_end) if high + NEAR < size <= top_end]
        if not _fails_at_all(site, symbol.name, [size for size in unseen if size not in beyond]):
            edit.doubts.append(f"only the sizes tried show that the model fails for other values of {symbol.name}")
        edit.refinement = Refinement(ranges={symbol.name: (low, top)})
        yield edit


def _fails_at_all(site: Site, name: str, sizes: list[int]) -> bool:
    """Tell whether tracing fails at each of the sizes. One trace settles all those for which its guards hold."""
    suite = site.suite
    example = suite.shapes.sizes_of(suite.reference.example)
    left = [suite.space.following(example | {name: size}) for size in sizes]
    for _ in range(MOST_TRACES):
        sample = plainest_at(suite.space, left[0]) if left and suite.space.can_draw(left[0]) else None
        guards = sample and guards_at_failure(suite, site.patches, sample, site.spec)
        left = [each for each in left if not guards.hold_at(each)] if guards else left
    return not left
