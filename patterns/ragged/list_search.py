from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from autofix.analysis.names import own_nodes
from autofix.patterns.order import require_movable
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.list_uses import holds_integers, holds_numbers, place_of_extreme, rewrite_use
from autofix.patterns.ragged.representation import Rows
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom


class ListSearch(Pattern):
    """`in`, `index` and `count` on a list of ids, and its distinct entries, read the tensor that it came from.

    The distinct entries are `sorted(set(ids))`, or the keys of `itertools.groupby(ids)`. The list must hold integers,
    since Python finds a NaN by identity; `scores.index(max(scores))` may hold floats.

    Why it is right: each form compares the same integers, in int64. The program checks that `index` finds its item.
    """

    name = "list-search"
    rank = 159
    examples = (
        Example(
            """
            def forward(self, x):
                ids = x.argmax(1).tolist()
                return x * ids.count(1) + (2 in ids)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                ids = x.argmax(1).tolist()
                end = ids.index(2) if 2 in ids else len(ids)
                return x[:end].sum(0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                runs = [token for token, _ in itertools.groupby(x.argmax(1).tolist()) if token != 0]
                return torch.tensor(runs, dtype=torch.long)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x.T[sorted(set(x.argmax(1).tolist()))]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                values = x[:, 0].tolist()
                return x * values.count(values[0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return x * (x.argmax(1).long() == 1).sum().item() + ((x.argmax(1).long() == 2).any().item())
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in own_nodes(site.function.body):
            yield from _index_of_extreme(site, node)
            if not isinstance(node, ast.expr) or not (ids := _searched(site, node)):
                continue
            resolver = Resolver(site, site.statement_of(node))
            are_integers = holds_numbers(site, ids) and site.facts.always(ids, holds_integers)
            rows = resolver.resolve(ids) if are_integers else None
            if isinstance(rows, Rows) and rows.as_numbers and resolver.touches_blocker():
                require_movable(site, ids)
                edit = site.edit(f"`{ast.unparse(node)}` reads the tensor that its list came from")
                _respell(site, edit, node, f"{atom(rows.tensor)}.long()")
                yield resolver.finish(edit)


def _index_of_extreme(site: Site, node: ast.AST) -> Iterator[Edit]:
    """`scores.index(max(scores))` suits floats too: a NaN that wins is the first item itself."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name) as scores, "index"), [ast.Call(_, [ast.Name(same)], []) as best]):
            resolver = Resolver(site, site.statement_of(node))
            rows = (
                same == name
                and site.calls(best, min, max)
                and resolver.resolve(best.args[0])
                and resolver.resolve(scores)
            )
            if isinstance(rows, Rows) and rows.as_numbers and rows.rank == 1 and resolver.touches_blocker():
                place = place_of_extreme(site, best, rows.tensor, site.facts.is_a(best, int))
                edit = site.edit(f"`{ast.unparse(node)}` reads the tensor that its list came from")
                yield resolver.finish(edit.replace(node, f"{place}.item()"))


def _searched(site: Site, node: ast.expr) -> ast.expr | None:
    """Return the list, if the node is one of these uses of it."""
    match node:
        case ast.Compare(item, [ast.In() | ast.NotIn()], [ids]) if site.facts.is_a(item, int):
            return ids
        case ast.Call(ast.Attribute(ids, "index" | "count"), [item]) if site.facts.is_a(item, int):
            return ids
        case ast.Call(_, [ast.Call(_, [ids]) as distinct], []) if site.calls(node, sorted):
            return ids if site.calls(distinct, set) else None
        case ast.Call(_, [ids], []) if site.calls(node, itertools.groupby) and site.runs_once(node):
            match site.parents[node]:
                case ast.For(ast.Tuple([_, ast.Name(group)])) | ast.comprehension(ast.Tuple([_, ast.Name(group)])):
                    uses = (each for each in site.everywhere(ast.Name) if isinstance(each.ctx, ast.Load))
                    return None if any(each.id == group for each in uses) else ids
    return None


def _respell(site: Site, edit: Edit, node: ast.expr, ids: str) -> None:
    match node:
        case ast.Compare(item, [ast.In()]):
            edit.replace(node, f"({ids} == {site.atom(item)}).any().item()")
        case ast.Compare(item):
            edit.replace(node, f"({ids} != {site.atom(item)}).all().item()")
        case ast.Call() if site.calls(node, sorted):
            rewrite_use(site, edit, node, f"{ids}.unique()", shared=False)
        case ast.Call() if site.calls(node, itertools.groupby):
            # In a variable, so that later fixes which read it twice get one length.
            target, keys = site.parents[node].target, site.fresh("keys")  # type: ignore[attr-defined]
            edit.insert_before(site.statement_of(node), f"{keys} = {ids}.unique_consecutive()")
            edit.replace(target, site.code(target.elts[0])).replace(node, f"{keys}.tolist()")
        case ast.Call(ast.Attribute(_, "count"), [item]):
            edit.replace(node, f"({ids} == {site.atom(item)}).sum().item()")
        case ast.Call(_, [item]):
            edit.replace(node, f"{site.helper(runtime._first_place)}({ids} == {site.atom(item)})")
