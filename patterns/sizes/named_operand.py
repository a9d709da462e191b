from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.failures import may_be_empty
from autofix.patterns.order import require_movable
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import is_unbacked


class NamedOperand(Pattern):
    """A selection that goes straight into an operator gets a variable, so that size-check can speak of its size.

    Why it is right: the expression still runs once, and nothing that it overtakes in its statement can tell.
    """

    name = "named-operand"
    rank = LAST_RESORT + 6
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x):
                return F.group_norm(x[x[:, 0, 0] > 0], 4)
            """,
            "torch.ones(5, 4, 6)",
            "({0: n, 2: m},)",
        ),
        Example(
            """
            def forward(self, x):
                kept = x[x[:, 0, 0] > 0]
                return F.group_norm(kept, 4)
            """,
            "torch.ones(5, 4, 6)",
            "({0: n, 2: m},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            operand = x[x[:, 0, 0] > 0]
            torch._check(operand.shape[0] * operand.shape[2] != 1)
            return F.group_norm(operand, 4)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition, call = site.obstacle.condition, site.node
        names = site.obstacle.sizes.get(site.frame.function)
        if condition is None or condition.is_Symbol or names is None or not isinstance(call, ast.Call):
            return
        if not any(map(is_unbacked, condition.free_symbols.difference(*(x.free_symbols for x in names.values())))):
            return
        for operand in (getattr(call.func, "value", None), *call.args, *(each.value for each in call.keywords)):
            is_unnamed = operand and not isinstance(operand, ast.Name) and site.facts.is_tensor(operand)
            if operand and is_unnamed and may_be_empty(operand, site) and site.runs_once(operand):
                require_movable(site, operand)
                name, edit = site.fresh("operand"), site.edit(f"`{ast.unparse(operand)}` gets a variable")
                yield edit.insert_before(site.statement, f"{name} = {site.code(operand)}").replace(operand, name)
