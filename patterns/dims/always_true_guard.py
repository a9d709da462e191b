from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import sympy

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Refinement

MOST_SIZES = 5000
_EXTREMES = {"Min": sympy.Min, "Max": sympy.Max}


class AlwaysTrueGuard(Pattern):
    """A named `Dim` becomes `Dim.DYNAMIC` with the same range, if export cannot prove a guard that always holds.

    Grouped-query attention over a cache gives such a guard: `min(4 + 4 * n, 8 + 8 * n) == 4 + 4 * n`. Export rejects a
    named `Dim` for it, but leaves it to run time for `Dim.DYNAMIC`. The source does not change.

    Why it is right: the program is the same, and sympy shows that the guard holds at every size of the range.
    """

    name = "always-true-guard"
    rank = 55
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, past, new):
                keys = torch.cat([past, new], 1)
                return keys[:, None].expand(-1, 2, -1, -1).reshape(4, -1, 4)
            """,
            "torch.randn(2, 5, 4), torch.randn(2, 1, 4)",
            "({1: n}, None)",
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
        dynamic_shapes = ({1: torch.export.Dim.DYNAMIC(min=1, max=64)}, None)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition, ranges = site.obstacle.condition, site.dimension_names
        if condition is None or site.obstacle.excludes_valid_input or not site.is_innermost:
            return
        names = sorted(map(str, condition.free_symbols))
        if {*names} <= ranges.keys() and _always_holds(condition, ranges):
            edit = site.edit(f"the guard always holds, so {' and '.join(names)} can be Dim.DYNAMIC")
            edit.refinement = Refinement(unnamed=frozenset(names))
            yield edit


def _always_holds(condition: sympy.Basic, ranges: Mapping[str, tuple[int, int | None]]) -> bool:
    bounds = {symbol: ranges[str(symbol)] for symbol in condition.free_symbols}
    # torch has a `Min` and a `Max` of its own, which simplify less.
    plain = condition.xreplace(
        {symbol: low + sympy.Dummy(integer=True, nonnegative=True) for symbol, (low, _) in bounds.items()}
    ).replace(lambda part: type(part).__name__ in _EXTREMES, _simplest_extreme)
    if plain == sympy.true or (isinstance(plain, sympy.Eq) and sympy.expand(plain.lhs - plain.rhs) == 0):
        return True
    if math.prod(high - low + 1 if high else math.inf for low, high in bounds.values()) > MOST_SIZES:
        return False
    sizes = itertools.product(*(map(sympy.Integer, range(low, (high or 0) + 1)) for low, high in bounds.values()))
    return all(condition.xreplace(dict(zip(bounds, each))) == sympy.true for each in sizes)


def _simplest_extreme(extreme: sympy.Basic) -> sympy.Basic:
    return _EXTREMES[type(extreme).__name__](*map(sympy.expand, extreme.args))
