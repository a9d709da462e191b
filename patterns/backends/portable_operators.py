from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from autofix.analysis.names import argument
from autofix.patterns.backends import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site

_FORMS: dict[str, Any] = {
    "searchsorted": runtime._searchsorted,
    "bucketize": runtime._bucketize,
    "argsort": runtime._stable_argsort,
    "sort": runtime._stable_sort,
    "repeat_interleave": runtime._repeat_each,
}


class PortableOperators(Pattern):
    """`searchsorted`, `bucketize`, sorting and `repeat_interleave` become comparisons where the back end lacks them.

    Each value is compared with each entry, so the cost grows with the product of the two sizes. NaN sorts last and
    ties keep their order, as before. Eager mode calls torch's own.

    Why it is right: a place in sorted order is the count of entries that come before, which the comparisons give.
    """

    name = "portable-operators"
    rank = 112
    kinds = (Kind.TARGET,)
    examples = (
        Example(
            """
            def forward(self, x):
                return torch.searchsorted(self.edges, x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="edges=torch.tensor([-1.0, 0.0, 0.5, 2.0])",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x):
                values, order = x.round().sort(dim=0, descending=True, stable=True)
                return values, order, torch.argsort(x > 0, stable=True), torch.bucketize(x, self.edges, right=True)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="edges=torch.tensor([-1.0, 0.0, 0.5, 2.0])",
            target="tensorrt",
        ),
        Example(
            """
            def forward(self, x, counts):
                return x + counts.repeat_interleave(counts, output_size=x.shape[0])
            """,
            "torch.randn(9), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x):
                return x.repeat_interleave(2, dim=0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            target="tensorrt",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _searchsorted(self.edges, x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        replacements: dict[Any, str] = {}
        for node in sorted(site.nearby(ast.Call), key=lambda node: len(ast.dump(node))):
            if (call := site.operation(node, *_FORMS)) and _needs_its_form(site, call):
                operands = [site.code(each, replacements) for each in call.args]
                operands += [f"{each.arg}={site.code(each.value, replacements)}" for each in call.keywords]
                replacements[node] = f"{site.helper(_FORMS[ast.unparse(call.func)])}({', '.join(operands)})"
        if replacements:
            name = ast.unparse(next(iter(replacements)).func)
            edit = site.edit(f"`{name}` becomes a comparison under export")
            edit.notes.append(f"`{name}` now compares each value with each entry, which can cost more than 2x")
            for replaced, code in replacements.items():
                edit.replace(replaced, code)
            yield edit


def _needs_its_form(site: Site, call: ast.Call) -> bool:
    name = ast.unparse(call.func)
    if name == "repeat_interleave":
        repeats = argument(call, 1, "repeats")
        return repeats is not None and site.facts.is_tensor(repeats)
    return "sort" in site.obstacle.operator or "sort" not in name or argument(call, 99, "stable") is not None
