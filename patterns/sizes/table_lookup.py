from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator

from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site


class TableLookup(Pattern):
    """A fixed list or dict of numbers, read at a size or a tensor value, is read as a tensor under export.

    The keys must be whole numbers, and the values all whole numbers or all floats. A missing key raises.

    Why it is right: the key is compared with every key of the table, and the program checks that one matches.
    """

    name = "table-lookup"
    rank = 235
    kinds = (Kind.DATA, Kind.GUARD, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                gain = self.gains[x[0].argmax().item()]
                return x * gain + self.offsets.get(x.shape[0], 0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="gains=[0.1, 0.2, 0.4, 0.8], offsets={1: 7, 16: 9}",
        ),
        Example(
            """
            def forward(self, x):
                return getattr(x, ("sin", "cos")[x.shape[0] % 2])()
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            gain = _looked_up(self.gains, x[0].argmax().item())
            return x * gain + _looked_up(self.offsets, x.shape[0], 0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in site.nearby(ast.expr) if site.is_innermost else ():
            match node:
                case ast.Subscript(table, key, ast.Load()):
                    operands = [table, key]
                case ast.Call(ast.Attribute(table, "get"), [key, default]) if site.facts.is_number(default):
                    operands = [table, key, default]
                case _:
                    continue
            facts = site.facts
            is_blocked = site.node is node or site.frame.column is None
            is_table = facts.is_a(table, list | tuple | dict) and not facts.varies(table)
            if (
                is_blocked
                and is_table
                and facts.is_integral(key)
                and not facts.is_static(key)
                and facts.is_number(node)
            ):
                require_plain_lookup(site, table, "get" if operands[2:] else "__getitem__")
                if _kinds(site, table, operands[2:]) not in ({int}, {float}):
                    raise Decline(f"`{ast.unparse(table)}` mixes kinds of numbers")
                if len(operands) == 2 and facts.always(table, lambda value: hasattr(value.type, "__missing__")):
                    if not facts.is_a(table, Counter):
                        raise Decline(f"`{ast.unparse(table)}` makes up a value for a missing key")
                    operands.append(ast.Constant(0))
                code = f"{site.helper(runtime._looked_up)}({', '.join(map(ast.unparse, operands))})"
                yield site.edit(f"`{ast.unparse(table)}` is read as a tensor").replace(node, code)


def _kinds(site: Site, table: ast.expr, defaults: list[ast.expr]) -> set[type]:
    """Return the types of all that the lookup may give, including the entries that no input read."""
    kinds = {value.type for each in defaults for value in site.facts.values(each)}
    for scope in site.scopes(site.statement):
        found = site.run(f"found = {site.code(table)}", scope)["found"]
        kinds |= {*map(type, found.values() if isinstance(found, dict) else found)}
    return kinds
