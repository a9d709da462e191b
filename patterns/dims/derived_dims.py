from __future__ import annotations

from collections.abc import Iterator

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Linear, Refinement, Symbol, Trait, is_validation, runs_at

NEIGHBOURHOODS = 12


class DerivedDims(Pattern):
    """Dimensions declared as independent, which the model ties together, become expressions such as `2 * slow`.

    The source does not change. A size that the model accepts only in multiples becomes a multiple of a new dimension.

    Why it is right: the relation is a guard of an operator, or of a test that raises, so the model fails without it. A
    size of 1 may still broadcast, so those are tried on the original, with the sizes next to the relation.
    """

    name = "derived-dims"
    rank = 50
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, slow, fast):
                return slow + fast.reshape(slow.shape[0], 2, 4).mean(1)
            """,
            "torch.randn(3, 4), torch.randn(6, 4)",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, centres, edges, fine):
                return torch.stack([centres, edges.diff(), fine.view(-1, 3).sum(1)])
            """,
            "torch.randn(4), torch.randn(5), torch.randn(12)",
            "({0: n}, {0: m}, {0: k})",
        ),
        Example(
            """
            def forward(self, x):
                return x.view(-1, 4).sum(1)
            """,
            "torch.randn(12)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, a, b):
                return a.sum(0) + (b.sum(0) if b.shape[0] == 2 * a.shape[0] else b.mean(0))
            """,
            "torch.randn(3, 4), torch.randn(6, 4)",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        n = torch.export.Dim("n", min=1, max=32)
        dynamic_shapes = ({0: n}, {0: 2 * n})
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        space, symbols = site.suite.space, site.suite.shapes.symbols
        in_use = site.dimension_names
        named = {name for name, symbol in symbols.items() if symbol.declared and name in in_use}
        roots = {
            name: Linear(f"{name}_steps", step, symbols[name].example % step)
            for name, step in space.steps.items()
            if name in named
        }
        derived = dict(roots)
        for name, link in space.links.items():
            if {name, link.form.symbol} <= named:
                if not link.exact:
                    raise Decline(f"{name} stays near {link.form}, but the model accepts other sizes too")
                base = roots.get(link.form.symbol, Linear(link.form.symbol))
                derived[name] = Linear(
                    base.symbol, link.form.scale * base.scale, link.form.at({link.form.symbol: base.offset})
                )
        involved = {str(symbol) for symbol in getattr(site.obstacle.condition, "free_symbols", ())}
        if not derived or (involved and not involved & derived.keys()):
            return
        _require_forced(site, derived)
        ranges = {}
        for root in {form.symbol for form in derived.values()}:
            members = [(symbols[name], form) for name, form in derived.items() if form.symbol == root]
            ranges[root] = _common_range(members + [(symbols[root], Linear(root))] if root in symbols else members)
        edit = site.edit("the model forces " + " and ".join(f"{name} = {form}" for name, form in derived.items()))
        if site.obstacle.frames and not (site.obstacle.is_torchs_own or is_validation(site.obstacle, site.patches)):
            edit.doubts.append("only the sizes tried show that the model fails in the other branch of its test")
        edit.refinement = Refinement(derived, ranges)
        yield edit


def _require_forced(site: Site, derived: dict[str, Linear]) -> None:
    """Look hard for an input that the original accepts and the relations rule out."""
    suite = site.suite

    def obeys(sizes: dict[str, int]) -> bool:
        roots = {form.symbol: (sizes[name] - form.offset) // form.scale for name, form in derived.items()} | sizes
        return all(sizes[name] == form.at(roots) for name, form in derived.items())

    known = [suite.shapes.sizes_of(case.sample) for case in suite.cases if Trait.STRAY not in case.sample.traits]
    nearby = [
        sizes | {name: sizes[name] + step}
        for sizes in known[:NEIGHBOURHOODS]
        for name in derived
        for step in (1, -1, 2)
    ]
    tied = {*derived, *(form.symbol for form in derived.values())} & known[0].keys()
    nearby += [
        sizes | {name: size}
        for sizes in known[:2]
        for name in sorted(tied)
        for size in (1, derived[name].scale + derived[name].offset if name in derived else 1)
    ]
    symbols = suite.shapes.symbols
    nearby = [s for s in nearby if all(symbols[n].low <= s[n] <= (symbols[n].high or s[n]) for n in s)]
    for sizes in (*known, *nearby):
        if not obeys(sizes) and (sizes in known or runs_at(suite.space, suite.reference.may_accept, sizes, attempts=3)):
            raise Decline(f"the original also accepts {', '.join(f'{name} = {size}' for name, size in sizes.items())}")


def _common_range(members: list[tuple[Symbol, Linear]]) -> tuple[int, int | None]:
    """The root's values for which every member stays in its own declared range."""
    low = max(1, *(-((form.offset - symbol.low) // form.scale) for symbol, form in members))
    highs = [(symbol.high - form.offset) // form.scale for symbol, form in members if symbol.high is not None]
    return low, min(highs, default=None)
