from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import (
    Facts,
    FunctionId,
    PatchSet,
    Refinement,
    facts_of_each,
    guards_at_failure,
    plainest_at,
    probed_module,
    runs_at,
)

FAR, NEAR = 2**31, 2000
MOST_TRACES = MOST_CHOICES = 4


class ForcedRange(Pattern):
    """A declared range that is wider than the model itself accepts is cut to what it accepts.

    A position table or a convolution kernel sets such a limit. The source does not change.

    Why it is right: the model is traced at a size beyond the limit, and fails there under guards that hold for the
    other sizes beyond it too. If that cannot be shown, the verdict is `inconclusive`. The original must also fail there
    whichever way its branches on tensor values go.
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
        for size in {min(beyond), max(beyond), *({high + 1} & {*beyond})}:
            if choice := _way_around(site, suite.space.following(example | {symbol.name: size})):
                raise Decline(f"the original takes {symbol.name} = {size} for some outcome of `{choice}`")
        top = None if high == FAR else high
        edit = site.edit(f"the model accepts {symbol.name} only from {low}" + (f" to {top}" if top else ""))
        top_end = declared_high or FAR
        unseen = [*range(max(declared_low, 1), low), *range(high + 1, min(top_end, high + NEAR) + 1)]
        unseen += [size for size in (*(2**n for n in range(32)), top_end) if high + NEAR < size <= top_end]
        if not _fails_at_all(site, symbol.name, [size for size in unseen if size not in beyond]):
            edit.doubts.append(f"only the sizes tried show that the model fails for other values of {symbol.name}")
        edit.refinement = Refinement(ranges={symbol.name: (low, top)})
        yield edit


def _way_around(site: Site, sizes: Mapping[str, int]) -> str | None:
    """Return a test or loop on tensor values by which the original gets past the limit at these sizes.

    Export traces both branches and every loop body, so their guards bind inputs that never go there.
    """
    suite, choices = site.suite, _choices(site)
    nodes = [node for found in choices.values() for node in found]
    options = [(True, False) if isinstance(holder, ast.If | ast.IfExp) else (None, False) for holder, _ in nodes]
    ways: Iterable[tuple[bool | None, ...]] = itertools.product(*options)
    if len(nodes) > MOST_CHOICES:
        alone = (tuple(x if at == i else None for at in range(len(nodes))) for i, xs in enumerate(options) for x in xs)
        ways = [*zip(*options), *alone]
    taken: dict[ast.AST, Any] = {}
    loops = {node for holder, node in nodes if isinstance(holder, ast.For)}

    def change(node: ast.AST, value: Any) -> Any:
        return value if taken[node] is None else () if node in loops else taken[node]

    probes = {key: [node for _, node in found] for key, found in choices.items()}
    runner = suite.reference.runner(probed_module(suite, PatchSet(), probes, change)) if nodes else None
    for way in ways:
        taken.update(zip((node for _, node in nodes), way))
        if runner and runs_at(suite.space, lambda sample: runner(sample).error is None, sizes):
            return "`, `".join(ast.unparse(node) for node, outcome in taken.items() if outcome is not None)
    return None


def _holds_tensor(node: ast.expr, facts: Facts) -> bool:
    """Tell whether Python takes the truth or the value of a tensor here."""
    match node:
        case ast.BoolOp(_, parts) | ast.Call(ast.Name("range"), parts):
            return any(_holds_tensor(each, facts) for each in parts)
        case ast.UnaryOp(_, operand):
            return _holds_tensor(operand, facts)
    return facts.is_tensor(node)


def _choices(site: Site) -> dict[FunctionId, list[tuple[ast.AST, ast.expr]]]:
    """Return the original's branches and loops on tensor values, each with its test or items, in edited functions."""
    original = PatchSet()
    keys = [key for key in site.suite.calls.executed if key in site.patches.edited_functions()]
    found: dict[FunctionId, list[tuple[ast.AST, ast.expr]]] = {}
    for key, facts in facts_of_each(site.suite, original, keys).items():
        for holder in ast.walk(original.function(key)):
            if not isinstance(holder, ast.If | ast.IfExp | ast.While | ast.For):
                continue
            node = holder.iter if isinstance(holder, ast.For) else holder.test
            sides = (holder.body, holder.orelse) if isinstance(holder, ast.If) else ()
            if any(side and isinstance(side[-1], ast.Raise) for side in sides):
                continue
            if isinstance(holder, ast.For):  # other items are as many as some tensor has rows
                is_open = facts.is_a(node, range) and (facts.follows_data(node) or _holds_tensor(node, facts))
            else:
                is_open = facts.follows_data(node) or _holds_tensor(node, facts)
            if is_open:
                found.setdefault(key, []).append((holder, node))
    return found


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
