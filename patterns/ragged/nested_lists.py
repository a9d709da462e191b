from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.patterns.failures import is_counted_by_data, may_be_empty
from autofix.patterns.order import require_movable
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.ids import sole_variable
from autofix.patterns.ragged.list_builder import Builder
from autofix.patterns.ragged.list_dtypes import is_mixed
from autofix.patterns.ragged.list_uses import holds_numbers, rewrite_use
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom


class NestedLists(Pattern):
    """A matrix that `torch.tensor` makes of a nested comprehension or a repeated row is computed all at once.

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
            distances = (outer[row] - place).abs().view(_row_count(outer.shape[0]), -1).to(device=torch.empty(0).device)
            return (x @ x.T - distances).softmax(-1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in (each for each in site.nearby(ast.expr) if site.frame.within(each) and site.runs_once(each)):
            match node:
                case ast.ListComp(row, loops) if not any(each.ifs for each in loops):
                    counts = [each.iter for each in loops]
                case ast.BinOp(ast.List([row]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([row])):
                    counts = [count]
                case _:
                    continue
            if holds_numbers(site, row) and (use := _made_a_tensor(site, node)):
                if any(_may_give_no_items(site, each) for each in counts) or is_mixed(site, row):
                    raise Decline("the data may leave the list without rows, or decide whether it holds a float")
                require_movable(site, node)
                yield _as_matrix(site, node, row, counts[0], use)


def _made_a_tensor(site: Site, node: ast.expr) -> ast.expr | None:
    """Return the argument of `torch.tensor` that is the list's only use."""
    name = sole_variable(site, node)
    match site.reads_of(name) if name else [node]:
        case [use] if site.calls(site.parents[use], torch.tensor, torch.as_tensor):
            return use
    return None


def _as_matrix(site: Site, node: ast.expr, row: ast.expr, count: ast.expr, use: ast.expr) -> Edit:
    builder, edit = Builder(site), site.edit("the nested list becomes tensor arithmetic")
    if isinstance(node, ast.ListComp):
        matrix = builder.table(node)
    else:
        matrix = f"{atom(builder.expression(row))}.repeat({site.helper(runtime._row_count)}({site.code(count)}), 1)"
    edit.insert_before(site.statement, builder.take_prelude())
    if use is not node:
        edit.replace(node, matrix)
    rewrite_use(site, edit, use, matrix if use is node else site.code(use), shared=use is not node)
    for resolver in builder.resolvers:
        resolver.finish(edit)
    return edit


def _may_give_no_items(site: Site, source: ast.expr) -> bool:
    """Tell whether the code shows that the data decides the length of a loop's source, or a count."""
    facts = site.facts
    is_count = facts.is_integral(source) and not facts.rank(source)
    is_read = is_count and (facts.is_tensor(source) or facts.follows_data(source))
    return is_read or may_be_empty(source, site) or is_counted_by_data(site, source)
