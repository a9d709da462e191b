from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from autofix.analysis.names import argument
from autofix.patterns.ranks import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import MAX_RANK

_FORMS: dict[str, Any] = {
    "kron": runtime._kron,
    "einsum": runtime._einsum,
    "repeat_interleave": runtime._repeat_elements,
}


class RankSafeOperators(Pattern):
    """`kron`, `einsum` and `repeat_interleave`, where they are lowered through more than 8 axes, get flat forms.

    `kron` doubles the rank, `einsum` takes an axis for each letter, and `repeat_interleave` adds one. The new forms
    repeat along one axis at a time, or merge the letters into batched matrix products.

    Why it is right: each flat form computes the same products and sums as the definition of its operator.
    """

    name = "rank-safe-operators"
    rank = 101
    kinds = (Kind.TARGET, Kind.GUARD)
    examples = (
        Example(
            """
            def forward(self, x):
                return torch.kron(x, self.block)
            """,
            "torch.randn(3, 2, 1, 2, 3)",
            "({0: n},)",
            layers="block=torch.randn(2, 2, 2)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                mixed = torch.einsum("abcdef,efghi->aghibc", x, self.core)
                return mixed[:, None, None].repeat_interleave(2, dim=-2)
            """,
            "torch.randn(3, 2, 3, 2, 2, 4)",
            "({0: n},)",
            layers="core=torch.randn(2, 4, 2, 3, 2)",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x):
                return torch.kron(x, x)
            """,
            "torch.randn(2, 2, 3, 2)",
            target="tensorrt",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _kron(x, self.block)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        replacements: dict[Any, str] = {}
        for node in sorted(site.nearby(ast.Call), key=lambda node: len(ast.dump(node))):
            if (call := site.operation(node, *_FORMS)) and _needs_flat_form(site, node, call):
                operands = [site.code(each, replacements) for each in call.args]
                operands += [f"{each.arg}={site.code(each.value, replacements)}" for each in call.keywords]
                replacements[node] = f"{site.helper(_FORMS[ast.unparse(call.func)])}({', '.join(operands)})"
        if replacements:
            edit = site.edit(f"`{ast.unparse(next(iter(replacements)).func)}` stays within {MAX_RANK} axes")
            for replaced, code in replacements.items():
                edit.replace(replaced, code)
            yield edit


def _needs_flat_form(site: Site, node: ast.Call, call: ast.Call) -> bool:
    if site.obstacle.kind is Kind.GUARD:  # torch's own `kron` also pins every size
        return site.node is node and ast.unparse(call.func) == "kron"
    return _peak_rank(site, node, call) > MAX_RANK


def _peak_rank(site: Site, node: ast.Call, call: ast.Call) -> int:
    name, rank = ast.unparse(call.func), site.facts.rank(node) or 0
    if name == "repeat_interleave":
        repeats = argument(call, 1, "repeats")
        return rank + (repeats is not None and site.facts.is_number(repeats))
    if name == "kron":
        return 2 * rank
    equation = site.facts.constant(call.args[0])
    if not isinstance(equation, str) or "." in equation or "->" not in equation:
        raise Decline("the equation is not a fixed string of letters with `->`")
    return len(set(filter(str.isalpha, equation)))
