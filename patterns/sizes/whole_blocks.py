from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import bound, own_nodes, read, same
from autofix.patterns.integers.signs import definition, is_never_negative, is_stale
from autofix.patterns.order import has_side_effect
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class WholeBlocks(Pattern):
    """The amount that pads a size to a multiple is computed from the number of blocks.

    Export cannot see that `n + (k - n % k) % k` is a multiple of `k`. It guards each later reshape, and where such
    sizes nest it can take minutes. The number of blocks is hidden from export where it can be, so that a single block
    needs no further fix.

    Why it is right: `-n % k` equals `ceil(n / k) * k - n` for every `n`.
    """

    name = "whole-blocks"
    rank = 740
    kinds = (Kind.GUARD, Kind.DATA)
    works_at_source, works_on_stack = True, False
    examples = (
        Example(
            """
            def forward(self, x):
                blocks = self.padded(x).view(-1, 8, 4)
                return blocks.softmax(1).transpose(0, 1).flatten(1)

            def padded(self, x):
                spare = x.shape[0] % 8
                return F.pad(x, (0, 0, 0, (8 - spare) % 8))
            """,
            "torch.randn(19, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                blocks = F.pad(x, (0, 0, 0, 8 - x.shape[0] % 8)).view(-1, 8, 4)
                return blocks.softmax(1).transpose(0, 1).flatten(1)
            """,
            "torch.randn(19, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            blocks = self.padded(x).view(-1, 8, 4)
            return blocks.softmax(1).transpose(0, 1).flatten(1)

        def padded(self, x):
            spare = x.shape[0] % 8
            return F.pad(x, (0, 0, 0, _padding_to(8, x.shape[0])))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        amounts = dict(_amounts(site))
        for is_hidden in (True, False) if amounts else ():
            edit = site.edit(f"`{ast.unparse(next(iter(amounts)))}` is computed from the number of blocks")
            for node, (size, multiple) in amounts.items():
                is_size = is_never_negative(site, size, lambda each: definition(site, each))
                n, k = site.atom(size), site.atom(multiple)
                plain = f"(({n} + {k} - 1) // {k} * {k} - {n})"
                helper = site.helper(runtime._padding_to, *["signed"] * (not is_size)) if is_hidden else ""
                edit.replace(node, f"{helper}({site.code(multiple)}, {site.code(size)})" if is_hidden else plain)
            yield edit


def _amounts(site: Site) -> Iterator[tuple[ast.expr, tuple[ast.expr, ast.expr]]]:
    """Each expression that equals `-size % multiple`, with those two."""
    for node in own_nodes(site.function.body):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and site.facts.is_a(node, int):
            is_of_size = site.facts.is_static(node.right) and not site.facts.is_static(node.left)
            if is_of_size and (size := _padded_size(site, node)) and not has_side_effect(site, node):
                yield node, (size, node.right)


def _padded_size(site: Site, amount: ast.BinOp) -> ast.expr | None:
    """The `n` of `-n % k`, `(k - n) % k` or `(k - n % k) % k`."""
    match definition(site, amount.left):
        case ast.UnaryOp(ast.USub(), size):
            pass
        case ast.BinOp(multiple, ast.Sub(), size) if same(multiple, amount.right):
            pass
        case _:
            return None
    match definition(site, size):
        case ast.BinOp(whole, ast.Mod(), multiple) if same(multiple, amount.right):
            size = whole
    first, last = size.lineno, site.statement_of(amount).lineno
    between = [node for node in site.everywhere(ast.stmt) if first <= node.lineno and (node.end_lineno or 0) < last]
    return None if set(bound(between)) & set(read(amount.right)) or is_stale(site, size, [*between]) else size
