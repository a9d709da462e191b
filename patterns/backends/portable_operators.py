from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument
from autofix.patterns.backends.table import rows_for
from autofix.patterns.failures import may_be_empty
from autofix.patterns.forms import shows_form
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class PortableOperators(Pattern):
    """An operator that the back end lacks is spelled out in plainer ones under export.

    Searching and sorting become comparisons. `median`, `kthvalue` and `mode` use `topk` or counts, and `cummax` and
    `cumprod` doubling steps. `inv`, `solve`, `slogdet`, `cholesky` and the triangular solvers use elimination, in a
    loop above 8 rows. `istft` is a transposed convolution, and a convolution with a dynamic number of groups a matrix
    product. It also covers `cdist`, `bincount`, the mean of `scatter_reduce`, `lgamma`, `hypot`, a logarithm or
    `cumsum` that is cut to an integer, and others. Eager mode calls torch's own.

    Why it is right: each form is the operator's definition, with its rules for NaN. Where several entries tie, torch
    leaves open whose index `kthvalue` and `mode` give; the comparison with the original decides whether that matters.
    A weighted `bincount` of an empty selection gives integers; if later code could tell, the verdict is `inconclusive`.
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
        calls = sorted(site.everywhere(ast.Call), key=lambda node: len(ast.dump(node)))
        found = {node: each for node in calls for each in rows_for(site, node)}
        nearby = [found[node][1] for node in site.nearby(ast.Call) if node in found]
        named = [callee for callee in nearby if callee.__name__.rstrip("_") in site.obstacle.operator]
        if not (blocked := named or nearby):
            return
        edit, new = site.edit(f"`{blocked[0].__name__}` is spelled out under export"), dict[ast.AST, str]()
        for node, (row, callee, call) in found.items():
            if callee in blocked:  # with its twins, since each would cost a build
                new[node] = row.code(site, callee, call, new)
                edit.notes += [f"`{callee.__name__}` now {row.cost}, which can cost more than 2x"] * bool(row.cost)
                if callee is torch.bincount and _may_show_no_weights(site, node, call):
                    edit.doubts.append(f"of no entries `{ast.unparse(node)}` gives integers, and the program floats")
        yield edit.replace_all(new)


def _may_show_no_weights(site: Site, node: ast.Call, call: ast.Call) -> bool:
    """Tell whether the data may leave a weighted `bincount` empty, and later code could tell by its dtype."""
    if (weights := argument(call, 1, "weights")) is None or site.facts.is_a(weights, type(None)):
        return False
    return (site.facts.follows_data(weights) or may_be_empty(weights, site)) and shows_form(site, node)
