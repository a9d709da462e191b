from __future__ import annotations

import ast
from collections.abc import Iterator

import sympy

from autofix.analysis.names import read
from autofix.patterns.regions.legal import Legal, Replace, trips_on_scalar_index
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


class IndexToSelect(Pattern):
    """Inside control flow, `x[:, t]` with a traced `t` becomes `x.select(1, t)`.

    torch cannot trace a data-dependent number among several indices there. `select` gives the same view, so
    assignments through it reach the same memory. An assignment at an index that is a 0-dim tensor, such as an `argmax`,
    needs this anywhere.

    Why it is right: an integer index is a `select`, and a negative one is counted from the end first.
    """

    name = "index-to-select"
    rank = 185
    kinds = (Kind.TRACE, Kind.DATA)
    examples = (
        Example(
            """
            def before(self, y, t):
                return self.linear(y[:, t - 1, :])

            def forward(self, x):
                y = x.clone()
                for t in range(1, x.shape[1]):
                    y[:, t] += self.before(y, t)
                return y
            """,
            "torch.randn(2, 5, 4)",
            "({1: n},)",
        ),
        Example(
            """
            def forward(self, x):
                returns, total = torch.zeros_like(x), 0
                for t in reversed(range(len(x))):
                    total = x[t] + 0.9 * total + returns[-1]
                    returns[t] = total
                return returns
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x[:, x.shape[1] - 1]
            """,
            "torch.randn(2, 5, 4)",
            "({1: n},)",
            matches=False,
        ),
    )
    after = """
        def before(self, y, t):
            return self.linear(y.select(1, t - 1))

        def forward(self, x):
            y = x.clone()

            def step(index, y):
                t = 1 + index
                y.select(1, t)[...] = y.select(1, t) + self.before(y, t)
                return (y,)

            (y,) = _loop(step, (y,), count=x.shape[1] - 1, written=1)
            return y
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        trips = _trips_on_sign(site)
        for subscript in site.nearby(ast.Subscript) if trips else ():
            if new := _placed(site, subscript):
                yield site.edit(f"`{ast.unparse(next(iter(new)))}` counts from the front").replace_all(new)
        legal = Legal(site)
        # An assignment fails even with a lone index, if that may be negative.
        legal.counts_from_the_front = trips or trips_on_scalar_index(site, ast.Store)
        new = legal.of(site.function.body, legal.select)
        if site.is_innermost and any(site.frame.covers(node) or site.frame.within(node) for node in new):
            yield site.edit("indexing by a traced number becomes `select`").replace_all(new)
        elif site.is_innermost and trips and (bodies := _bodies_passed(site)):
            yield from _all_from_the_front(site, bodies)


def _bodies_passed(site: Site) -> list[ast.FunctionDef]:
    """Return the bodies that the blocked statement hands to an operator. Decomposing names no line within them."""
    return [x for x in site.everywhere(ast.FunctionDef) if site.is_added(x) and x.name in read(site.statement)]


def _all_from_the_front(site: Site, bodies: list[ast.FunctionDef]) -> Iterator[Edit]:
    legal = Legal(site)
    legal.counts_from_the_front = True
    stores = [x for body in bodies for x in ast.walk(body) if isinstance(x, ast.Subscript)]
    for store in (each for each in stores if isinstance(each.ctx, ast.Store)):
        legal.replace |= _placed(site, store)
        legal.of([store], legal.select)
    if legal.replace:
        yield site.edit("the indices that are assigned through count from the front").replace_all(legal.replace)


def _placed(site: Site, subscript: ast.Subscript) -> Replace:
    """Return the index of each `select` that leads up to the subscript, made positive."""
    chain, view, new = list[ast.Call](), subscript.value, Replace()
    while isinstance(view, ast.Call) and isinstance(view.func, ast.Attribute):
        chain, view = [view, *chain], view.func.value
    for selected in filter(None, (site.operation(call, "select") for call in chain)):
        if len(selected.args) == 3 and runtime._place.__name__ not in read(selected.args[2]):
            owner, dim, index = selected.args
            size = f"{site.atom(owner)}.shape[{site.code(dim)}]"
            new[index] = f"{site.helper(runtime._place)}({site.code(index)}, {size})"
    return new


def _trips_on_sign(site: Site) -> bool:
    condition = site.obstacle.condition
    is_sign_test = isinstance(condition, sympy.Lt) and condition.rhs == 0
    return is_sign_test or site.obstacle.cause is Cause.PENDING_UNBACKED
