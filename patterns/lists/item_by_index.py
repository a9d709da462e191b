from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.lists import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class ItemByIndex(Pattern):
    """A tensor that a traced index picks from a list of fixed length is read from their `stack` under export.

    Why it is right: the row of the stack has the values of the item, and export fails or adds a guard unless all items
    have one shape and dtype. If an item or the result is later written in place, the verdict is `inconclusive`, since
    Python returns the item itself.
    """

    name = "item-by-index"
    rank = 236
    kinds = (Kind.DATA, Kind.GUARD)
    examples = (
        Example(
            """
            def forward(self, x):
                guesses = [self.linear(x * scale) for scale in (-1, 0.5, 2)]
                return guesses[x[0, :3].argmax()]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return [x, x.double()][x[0, :2].argmax()]
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            guesses = [self.linear(x * scale) for scale in (-1, 0.5, 2)]
            return _item_at(guesses, x[0, :3].argmax())
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        facts = site.facts
        for node in site.nearby(ast.Subscript) if site.is_innermost else ():
            items, index = node.value, node.slice
            is_list = facts.is_a(items, list | tuple | torch.nn.ParameterList) and not facts.length_varies(items)
            is_traced = facts.is_integral(index) and not facts.is_static(index)
            if is_list and is_traced and facts.is_tensor(node) and isinstance(node.ctx, ast.Load):
                require_plain_lookup(site, items, "__getitem__")
                edit = site.edit(f"`{ast.unparse(items)}` is read as one tensor under export")
                if site.is_written_later(node) or site.is_written_later(items):
                    edit.doubts.append(
                        f"`{ast.unparse(node)}` is an item itself, and one is written in place; clone it"
                    )
                yield edit.replace(node, f"{site.helper(runtime._item_at)}({site.code(items)}, {site.code(index)})")
