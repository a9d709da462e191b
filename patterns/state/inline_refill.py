from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import own_nodes
from autofix.patterns.ragged.inline_call import definition_of, inlined_call
from autofix.patterns.state.attributes_to_locals import blocked_block, stored_by
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site


class InlineRefill(Pattern):
    """A method that assigns to `self` from inside a branch or loop is written out where it is called.

    attributes-to-locals then sees its stores. The method must be in the same file and must not return early. It stays
    in place for its other callers.

    Why it is right: the body runs at the same point, with its parameters bound to the same arguments under fresh names.
    """

    name = "inline-refill"
    rank = 390
    examples = (
        Example(
            """
            def refill(self, length):
                self.table = torch.arange(length) / 8

            def forward(self, x):
                if x.shape[0] > self.table.shape[0]:
                    self.refill(x.shape[0])
                return x + self.table[: x.shape[0], None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="table=torch.arange(8) / 8",
        ),
        Example(
            """
            def doubled(self, x):
                return x * 2

            def forward(self, x):
                if x.shape[0] > 8:
                    x = self.doubled(x)
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def refill(self, length):
            self.table = torch.arange(length) / 8

        def forward(self, x):
            table = self.table

            def if_true():
                length = x.shape[0]
                return torch.arange(length) / 8

            table = _cond(x.shape[0] > table.shape[0], if_true, lambda: table)
            _store(self, 'table', table)
            return x + self.table[: x.shape[0], None]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in (node for node in own_nodes(blocked_block(site) or []) if isinstance(node, ast.Call)):
            callee = definition_of(site, call)
            if callee and any(stored_by(site, node) for node in own_nodes(callee.body)):
                yield inlined_call(site, call, callee)
