from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

import torch

from autofix.analysis.names import argument, own_nodes, plain_lambda
from autofix.patterns.failures import may_be_empty
from autofix.patterns.forms import shows_form
from autofix.patterns.ragged.consumers import CATS, axis_of, consumers
from autofix.patterns.ragged.list_uses import holds_integers, place_of_extreme, rewrite_use, sorted_places
from autofix.patterns.ragged.pad_segments import as_packed, in_place_of, packed_axis
from autofix.patterns.ragged.representation import Items, Mapped, Range, Rows
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.ragged.vectorise import Vectoriser, numbers_of
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom


class ListSummary(Pattern):
    """`len`, `sum`, `max`, `any`, `sorted`, `torch.tensor`, `cat` and the like read the tensor that a list came from.

    That also covers `min`, a `key`, `all`, `len(set(...))` and `stack`. The list is never built, so its length may be
    dynamic. Work done on each segment before a `cat` moves to the packed tensor if it treats every frame alone.

    Why it is right: each call has a tensor form with the same meaning. Work that moves is traced with a symbolic
    length, and each of its operators is known to treat every frame alone. Training mode keeps the segments apart.
    The program checks that sorted floats hold no NaN, and the report lists that as an assumption. If the data may leave
    a `sum` of rows empty, and later code could tell its 0 from a row of zeros, the verdict is `inconclusive`.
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
        yield from _first_piece(site)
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
            if site.calls(call, sorted, min, max) and (key := argument(call, 1, "key")):
                if _by_key(site, edit, call, items, key, resolver):
                    yield resolver.finish(edit)
            elif code := _summary(site, call, items, resolver):
                if site.calls(call, sum) and _may_show_no_items(site, call, resolver):
                    edit.doubts.append(
                        f"with no items `{ast.unparse(call)}` is 0, and the program gives a row of zeros"
                    )
                if site.calls(call, *CATS):
                    yield in_place_of(site, edit, call, code, items, resolver)
                else:
                    yield resolver.finish(edit.replace(call, code))
            elif not site.calls(call, *CATS) and (numbers := numbers_of(site, _over_packed(site, items, resolver))):
                rewrite_use(site, edit, call.args[0], numbers, shared=True)
                yield resolver.finish(edit)


def _may_show_no_items(site: Site, call: ast.Call, resolver: Resolver) -> bool:
    """Tell whether the data may leave a sum of tensors without items, and later code could tell."""
    may_have_none = resolver.has_unbacked_source() or may_be_empty(call.args[0], site)
    return bool(site.facts.rank(call)) and may_have_none and shows_form(site, call, may_be_number=True)


def _first_piece(site: Site) -> Iterator[Edit]:
    """Read what all pieces share, such as `pieces[0].dtype` or `pieces[0].shape[1:]`, from the packed tensor."""
    for statement in (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt)):
        resolver, edit, wholes = Resolver(site, statement), site.edit("the pieces' dtype and shape are the whole's"), {}
        for node in site.header(statement):
            match node:
                case ast.Subscript(ast.Name(name) as owner, ast.Constant(0)) if site.facts.is_a(owner, list | tuple):
                    items = resolver.resolve(owner)
                    axis = packed_axis(site, items) if items and resolver.touches_blocker() else None
                    if items and axis is not None and _is_shared(site, node, axis):
                        wholes[node] = as_packed(site, items, resolver, axis), name
        names: dict[str, str] = {}
        for node, (packed, name) in wholes.items():
            if packed and not packed.values.isidentifier() and name not in names:
                names[name] = site.fresh(f"all_{name}")
                edit.insert_before(statement, f"{names[name]} = {packed.values}")
            if packed:
                edit.replace(node, names.get(name, packed.values))
        if any(packed for packed, _ in wholes.values()):
            yield resolver.finish(edit)


def _is_shared(site: Site, piece: ast.expr, axis: int) -> bool:
    use, rank = site.parents[piece], site.facts.rank(piece) or 1
    name, outer = getattr(use, "attr", ""), site.parents[use]
    if name == "size" and isinstance(outer, ast.Call) and outer.args:
        index = outer.args[0]
    elif name in ("shape", "size"):
        index = getattr(site.parents[outer] if name == "size" else outer, "slice", use)
    else:
        return name in ("dtype", "device", "dim", "ndim", "new") or name.startswith("new_")
    if not all(isinstance(each, ast.Slice | ast.Constant | ast.UnaryOp | ast.USub) for each in ast.walk(index)):
        return False
    axes = eval(f"list(range({rank}))[{ast.unparse(index)}]")
    return axis not in (axes if isinstance(axes, list) else [axes])


def _indexed_by_list(site: Site, node: ast.Subscript) -> Iterator[Edit]:
    for index in getattr(node.slice, "elts", [node.slice]) if not isinstance(node.slice, ast.List) else ():
        resolver = Resolver(site, site.statement_of(node))
        rows = resolver.resolve(index) if site.facts.is_a(index, list) else None
        if isinstance(rows, Rows) and rows.as_numbers and rows.rank == 1 and resolver.touches_blocker():
            edit = site.edit(f"`{ast.unparse(node)}` takes the tensor that its list came from")
            cast = ".long()" * (torch.uint8 in rows.dtypes(site))  # as an index, bytes are a mask
            yield resolver.finish(edit.replace(index, f"{atom(rows.tensor)}{cast}.cpu()"))


def _over_packed(site: Site, items: Items, resolver: Resolver) -> Items:
    """For numbers made of mapped pieces, return the same over the pieces of one tensor."""
    if isinstance(items, Mapped) and isinstance(items.source, Mapped) and site.facts.rank(items.source.element):
        axis = packed_axis(site, items.source)
        if axis is not None and (packed := as_packed(site, items.source, resolver, axis)):
            return replace(items, source=packed)
    return items


def _by_key(site: Site, edit: Edit, call: ast.Call, items: Items, key: ast.expr, resolver: Resolver) -> bool:
    """Rewrite `sorted`, `min` or `max` of numbers whose key is arithmetic on each, or an entry of a list."""
    if not isinstance(items, Rows | Range) or argument(call, 2, "default"):
        return False
    if isinstance(key, ast.Lambda) and not plain_lambda(key, 1):
        return False
    name = key.args.args[0].arg if isinstance(key, ast.Lambda) else site.fresh("item")
    vectoriser = Vectoriser(site)
    vectoriser.bind(ast.Name(name), items, site.statement_of(call))
    if not (numbers := vectoriser.vectors[name]):
        return False
    match key:
        case ast.Lambda(_, body) if vectoriser.is_vector(body):
            keys, are_whole = vectoriser.code(body), vectoriser.is_whole(body)
        case ast.Attribute(table, "__getitem__") if (
            isinstance(rows := resolver.resolve(table), Rows) and rows.rank == 1
        ):
            keys, are_whole = f"{atom(rows.tensor)}[{numbers}]", site.facts.always(table, holds_integers)
        case _:
            return False
    if site.calls(call, sorted):
        order = sorted_places(site, edit, call, keys, are_whole)
        rewrite_use(site, edit, call, f"{atom(numbers)}[{order}]", shared=False)
    else:
        chosen = f"{atom(numbers)}[{place_of_extreme(site, call, keys, are_whole)}]"
        edit.replace(call, chosen + ("" if site.facts.is_tensor(call) else ".item()"))
    return True


def _summary(site: Site, call: ast.Call, items: Items, resolver: Resolver) -> str | None:
    if site.calls(call, len):
        return atom(items.length())
    rows = f"{atom(items.tensor)}" if isinstance(items, Rows) and not items.as_numbers else None
    if site.calls(call, sum) and rows and not call.keywords:
        is_narrow = site.facts.is_integral(call) and site.facts.dtype(call) != torch.long  # `Tensor.sum` would widen it
        return f"{rows}.sum({items.dim}{f', dtype={rows}.dtype' * is_narrow})"  # type: ignore[attr-defined]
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
