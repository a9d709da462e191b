from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import own_nodes
from autofix.patterns.failures import may_be_empty
from autofix.patterns.order import require_movable
from autofix.patterns.ragged.ids import sole_variable
from autofix.patterns.ragged.list_builder import Builder
from autofix.patterns.ragged.list_uses import holds_numbers, is_mixed, rewrite_use
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site


class NestedLists(Pattern):
    """A matrix that `torch.tensor` makes of a nested comprehension is computed for all rows and columns at once.

    That covers tables of positions and distances, and masks whose rows are `[1] * length + [0] * padding`.

    Why it is right: the entries are computed as in length-loop, row after row, and `torch.tensor` takes only rows of
    one length. The data may not decide the number of rows, since a list with none would give a vector.
    """

    name = "nested-lists"
    rank = 129
    examples = (
        Example(
            """
            def forward(self, x):
                count = x.shape[0]
                distances = torch.tensor([[abs(i - j) for j in range(count)] for i in range(count)])
                return (x @ x.T - distances).softmax(-1)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.tensor([[i, -i] for i in range(x.argmax().item())])
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            count = x.shape[0]
            outer = torch.arange(count, device=x.device)
            row, place = _grid(outer, count)
            distances = (outer[row] - place).abs().view(outer.shape[0], -1).to(device=torch.empty(0).device)
            return (x @ x.T - distances).softmax(-1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in (each for each in own_nodes(site.function.body) if isinstance(each, ast.ListComp)):
            is_table = len(node.generators) == 1 and not node.generators[0].ifs and holds_numbers(site, node.elt)
            if is_table and site.frame.within(node) and site.runs_once(node) and (use := _made_a_tensor(site, node)):
                yield _as_matrix(site, node, use)


def _made_a_tensor(site: Site, node: ast.ListComp) -> ast.expr | None:
    """Return the argument of `torch.tensor` that is the list's only use."""
    name = sole_variable(site, node)
    match site.reads_of(name) if name else [node]:
        case [use] if site.calls(site.parents[use], torch.tensor, torch.as_tensor):
            return use
    return None


def _as_matrix(site: Site, node: ast.ListComp, use: ast.expr) -> Edit:
    source, statement = node.generators[0].iter, site.statement_of(node)
    counts = [each for call in ast.walk(source) if site.calls(call, range) for each in call.args]
    is_counted_by_data = any(site.facts.is_tensor(each) or site.facts.follows_data(each) for each in counts)
    if is_counted_by_data or may_be_empty(source, site) or is_mixed(site, node.elt):
        raise Decline("the data may leave the list without rows, or decide whether it holds a float")
    require_movable(site, node)
    builder, edit = Builder(site), site.edit("the nested comprehension becomes tensor arithmetic")
    matrix = builder.table(node)
    edit.insert_before(statement, builder.take_prelude())
    if use is not node:
        edit.replace(node, matrix)
    rewrite_use(site, edit, use, matrix if use is node else site.code(use), shared=use is not node)
    for resolver in builder.resolvers:
        resolver.finish(edit)
    return edit
