from __future__ import annotations

import ast
from collections.abc import Iterator

import sympy

from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class ExplicitBroadcast(Pattern):
    """Two operands whose dynamic sizes may be equal or 1 are broadcast by an index under export.

    Export takes such sizes to be equal, and would refuse one vector for a whole batch.

    Why it is right: an operand of size 1 is read at place 0 for each place of the other, and one of equal size is read
    as it is. Any other pair raises, as it did.
    """

    name = "explicit-broadcast"
    rank = 70
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, x, shift):
                return x + shift
            """,
            "torch.randn(3, 4), torch.randn(3, 4)",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x, other):
                return torch.cat([x, other], 1) * 2
            """,
            "torch.randn(3, 4), torch.randn(3, 4)",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, shift):
            left, right = _broadcast(x, shift, -2)
            return left + right
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        node, facts, condition = site.node, site.facts, site.obstacle.condition
        if not isinstance(node, ast.BinOp) or isinstance(node.op, ast.MatMult) or not site.runs_once(node):
            return
        ranks = [facts.rank(side) or 0 for side in (node.left, node.right)]
        axes = [
            str(axis)
            for axis in range(-min(ranks), 0)
            if facts.length_varies(node.left, axis) and facts.length_varies(node.right, axis)
        ]
        if axes and isinstance(condition, sympy.Eq) and len(condition.free_symbols) > 1:
            left, right = site.fresh("left"), site.fresh("right")
            operands = ", ".join([site.code(node.left), site.code(node.right), *axes])
            edit = site.edit(f"the operands of `{ast.unparse(node)}` may broadcast")
            edit.insert_before(site.statement, f"{left}, {right} = {site.helper(runtime._broadcast)}({operands})")
            yield edit.replace(node.left, left).replace(node.right, right)
