from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.names import bound, own_nodes
from autofix.patterns.batched.outputs import evaluator_for
from autofix.patterns.batched.program import Level
from autofix.patterns.dropouts import calls_a_layer
from autofix.patterns.lists.collected import is_sure_after
from autofix.patterns.ragged.consumers import CATS
from autofix.patterns.ragged.representation import Mapped
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site

_JOINS = (torch.stack, pad_sequence, *CATS)


class JoinedOnce(Pattern):
    """A list that a layer fills and that has several readers is joined once, and its readers get views of the result.

    Each reader's rewrite would otherwise run the layer again, with another dropout mask in training mode.

    Why it is right: a reader is sure to join the list, so it is not empty. Its items have one shape if that reader
    stacks them or the traced loop shows it; or else the trace shows that each keeps the length of its piece. Nothing
    writes to an item later.
    """

    name = "joined-once"
    rank = 103
    examples = (
        Example(
            """
            def forward(self, x):
                rows = [self.linear(row) for row in x]
                return torch.stack(rows), sum(rows)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                rows = [self.linear(row) for row in x]
                return torch.stack(rows)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if torch.compiler.is_exporting():
                all_rows = torch.vmap(lambda row: self.linear(row))(x).clone(memory_format=torch.contiguous_format)
            else:
                rows = [self.linear(row) for row in x]
                all_rows = torch.stack(rows)
            return all_rows.clone(memory_format=torch.contiguous_format), all_rows.sum(0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in (each for each in own_nodes(site.function.body) if site.calls(each, *_JOINS)):
            match call:
                case ast.Call(_, [ast.Name(name) as joined, *_]) if site.runs_once(call):
                    resolver = Resolver(site, site.statement_of(call))
                case _:
                    continue
            items, made = resolver.resolve(joined), resolver.definition(joined)
            if not isinstance(items, Mapped) or not made or not resolver.touches_blocker():
                continue
            uses = [use for use in site.reads_of(name) if made not in site.ancestors(use)]
            is_shared = len(uses) > 1 and all(_only_reads(site, use, made) for use in uses)
            if not (is_shared and is_sure_after(site, made, call) and calls_a_layer(site, *items.body, items.element)):
                continue
            if not site.is_written_later(items.element) and (code := _views(site, name, items, resolver, made)):
                yield site.edit(f"`{name}` is joined once for all its readers").insert_after(made, code)
                return


def _only_reads(site: Site, use: ast.Name, made: ast.stmt) -> bool:
    parent = site.parents[use]
    is_read = getattr(parent, "iter", None) is use or site.calls(parent, *_JOINS, len, sum, zip, enumerate)
    is_read |= isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Load)
    return is_read and Resolver(site, site.statement_of(use)).definition(use) is made


def _views(site: Site, name: str, items: Mapped, resolver: Resolver, made: ast.stmt) -> str | None:
    """Return the statements that join the list and cut it again."""
    whole = site.fresh(f"all_{name}")
    stacked = f"{whole} = torch.stack({name})\n{name} = list({whole}.unbind())"
    joins = (site.parents[use] for use in site.reads_of(name))
    if any(
        site.calls(each, torch.stack) and site.runs_once(each) and is_sure_after(site, made, each) for each in joins
    ):
        return stacked
    try:
        evaluator = evaluator_for(site, resolver, items.element, takes_windows=False)
        value = evaluator.mapped(items)
    except Decline:
        return None
    if value.level is Level.EACH and not evaluator.program.assumptions:
        return stacked
    lengths = value.segments.lengths if value.level is Level.PACKED else ""
    siblings = site.siblings(made)
    rebound = bound(siblings[siblings.index(made) : siblings.index(resolver.consumer)])
    # The evaluator names its own variables after the loop's, and one before the loop may have the same name.
    is_authors = lengths in site.local_names and not evaluator.program.has_made(lengths)
    if not is_authors or lengths in rebound or evaluator.program.assumptions:
        return None
    cut = f"list({whole}.split({lengths}.tolist(), {value.axis}))"
    return f"{whole} = torch.cat({name}, {value.axis})\n{name} = {cut}"
