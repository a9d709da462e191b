from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument
from autofix.patterns.ragged.number_lists import rewrite_use
from autofix.patterns.ragged.pad_segments import as_packed, in_place_of
from autofix.patterns.ragged.representation import Items, Range, Rows
from autofix.patterns.ragged.resolver import CATS, Resolver, axis_of, consumers
from autofix.patterns.ragged.vectorise import Vectoriser, numbers_of
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom


class ListSummary(Pattern):
    """`len`, `sum`, `max`, `any`, `sorted`, `torch.tensor`, `cat` and the like read the tensor that a list came from.

    That also covers `min`, `all`, `len(set(...))` and `stack`. The list is never built, so its length may be dynamic.
    Work done on each segment before a `cat` moves to the packed tensor if it treats every frame alone.

    Why it is right: each call has a tensor form with the same meaning. Work that moves is traced with a symbolic
    length, and each of its operators is known to treat every frame alone. Training mode keeps the segments apart.
    """

    name = "list-summary"
    rank = 160
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                sizes = lengths.tolist()
                return x[:, : max(sizes)] / len(sizes)
            """,
            "torch.randn(3, 6), torch.tensor([4, 2, 3])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x, lengths):
                mapped = torch.cat([self.linear(clip).relu() for clip in x.split(lengths.tolist())])
                return torch.stack(list(mapped), dim=1)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x, lengths):
                return torch.cat([clip.softmax(0) for clip in x.split(lengths.tolist())])
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            return x[:, : lengths.max().item()] / lengths.shape[0]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in site.everywhere(ast.Subscript):
            if (
                site.facts.is_a(node.value, list | tuple)
                and site.facts.is_a(node.slice, int)
                and isinstance(node.ctx, ast.Load)
            ):
                resolver = Resolver(site, site.statement_of(node))
                if isinstance(rows := resolver.resolve(node.value), Rows) and resolver.touches_blocker():
                    edit = site.edit(f"`{ast.unparse(node)}` reads the tensor that its list came from")
                    yield resolver.finish(edit.replace(node, rows.item(site, site.atom(node.slice))))
            elif site.facts.is_tensor(node.value):
                yield from _indexed_by_list(site, node)
        for call, items, resolver in consumers(
            site, len, sum, max, min, any, all, set, sorted, torch.tensor, torch.as_tensor, torch.stack, *CATS
        ):
            is_plain = len(call.args) == 1 or site.calls(call, torch.stack, *CATS)
            if site.calls(call, set) and not site.calls(site.parents[call], len):
                continue
            if not is_plain or (site.facts.is_tensor(call.args[0]) and not site.calls(call, sum, max, min)):
                continue
            edit = site.edit(f"`{ast.unparse(call.func)}` reads the tensor that its list came from")
            if site.calls(call, sorted) and (key := argument(call, 1, "key")):
                if code := _sorted_by(site, call, items, key):
                    rewrite_use(site, edit, call, code, shared=False)
                    yield resolver.finish(edit)
            elif code := _summary(site, call, items, resolver):
                if site.calls(call, *CATS):
                    yield in_place_of(site, edit, call, code, items, resolver)
                else:
                    yield resolver.finish(edit.replace(call, code))
            elif not site.calls(call, *CATS) and (numbers := numbers_of(site, items)):
                rewrite_use(site, edit, call.args[0], numbers, shared=True)
                yield resolver.finish(edit)


def _indexed_by_list(site: Site, node: ast.Subscript) -> Iterator[Edit]:
    for index in getattr(node.slice, "elts", [node.slice]) if not isinstance(node.slice, ast.List) else ():
        resolver = Resolver(site, site.statement_of(node))
        rows = resolver.resolve(index) if site.facts.is_a(index, list) else None
        if isinstance(rows, Rows) and rows.as_numbers and rows.rank == 1 and resolver.touches_blocker():
            edit = site.edit(f"`{ast.unparse(node)}` takes the tensor that its list came from")
            yield resolver.finish(edit.replace(index, f"{atom(rows.tensor)}.cpu()"))


def _sorted_by(site: Site, call: ast.Call, items: Items, key: ast.expr) -> str | None:
    """Numbers in the order of a key that is arithmetic on each."""
    if not isinstance(key, ast.Lambda) or len(key.args.args) != 1 or not isinstance(items, Rows | Range):
        return None
    vectoriser, name = Vectoriser(site), key.args.args[0].arg
    vectoriser.bind(ast.Name(name), items, site.statement_of(call))
    reverse = argument(call, 2, "reverse")
    order = f"argsort(stable=True{f', descending={site.code(reverse)}' if reverse else ''})"
    numbers = vectoriser.vectors[name]
    return numbers and f"{atom(numbers)}[{atom(vectoriser.code(key.body))}.{order}]"


def _summary(site: Site, call: ast.Call, items: Items, resolver: Resolver) -> str | None:
    if site.calls(call, len):
        return atom(items.count())
    rows = f"{atom(items.tensor)}" if isinstance(items, Rows) and not items.as_numbers else None
    if site.calls(call, sum) and rows:
        return f"{rows}.sum({items.dim})"  # type: ignore[attr-defined]
    if not site.calls(call, torch.stack, *CATS) or (axis := axis_of(site, call)) is None:
        return None
    return joined_code(site, items, resolver, axis, is_stack=site.calls(call, torch.stack))


def joined_code(site: Site, items: Items, resolver: Resolver, axis: int, is_stack: bool = False) -> str | None:
    """`cat` or `stack` of the items, from the tensor that they came from."""
    if isinstance(items, Rows) and not items.as_numbers:
        rows = atom(items.tensor)
        stacked = f"{rows}.movedim({items.dim}, {axis})" if items.dim != axis else rows
        joined = stacked if is_stack else f"{stacked}.flatten({axis}, {axis + 1})"
        return f"{joined}.clone(memory_format=torch.contiguous_format)"
    packed = None if is_stack else as_packed(site, items, resolver, axis)
    return f"{atom(packed.values)}.clone(memory_format=torch.contiguous_format)" if packed else None
