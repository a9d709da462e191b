from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import own_nodes
from autofix.patterns.dropouts import calls_a_layer
from autofix.patterns.order import has_side_effect, require_movable
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site

_SEQUENCES = list | tuple | range | Iterator


class NamedSource(Pattern):
    """A tensor or count that a sequence is made from gets a variable, if computing it draws or changes something.

    The patterns for lists and loops may write that expression several times, and `torch.rand(n)` or `sizes.pop()`
    would give another value each time. So would a layer in training mode, if its list has several readers.

    Why it is right: the expression still runs once, and nothing that it overtakes in its statement can tell.
    """

    name = "named-source"
    rank = 104
    examples = (
        Example(
            """
            def forward(self, x):
                order = torch.rand(x.shape[0]).argsort().tolist()
                y = torch.zeros_like(x)
                y[order] = self.linear(x[order])
                return y
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                order = x[:, 0].argsort().tolist()
                return x[order]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            source = torch.rand(x.shape[0]).argsort()
            y = torch.zeros_like(x)
            y[source.cpu()] = self.linear(x[source.cpu()])
            return y
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        nodes = [each for each in own_nodes(site.function.body) if isinstance(each, ast.expr)]
        if not has_side_effect(site, *nodes) and not calls_a_layer(site, site.function):
            return
        for node in nodes:
            resolver = Resolver(site, site.statement_of(node))
            is_iterated = getattr(site.parents[node], "iter", None) is node or site.facts.is_a(node, _SEQUENCES)
            if is_iterated and resolver.resolve(node) and resolver.touches_blocker():
                for source in filter(site.runs_once, resolver.unrepeatable):
                    require_movable(site, source)
                    name, edit = site.fresh("source"), site.edit(f"`{ast.unparse(source)}` gets a variable")
                    edit.insert_before(site.statement_of(source), f"{name} = {site.code(source)}")
                    yield edit.replace(source, name)
                    return
