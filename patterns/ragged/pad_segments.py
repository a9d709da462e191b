from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.names import argument, own_nodes, read
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.consumers import axis_of, consumers
from autofix.patterns.ragged.pieces import inlined, require_independent_rows
from autofix.patterns.ragged.representation import Chunks, Items, Mapped, Packed
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom


class PadSegments(Pattern):
    """`split` by a tensor of lengths, followed by `pad_sequence`, becomes one gather.

    The result is as wide as the longest segment, exactly as before, so nothing downstream sees more padding than it
    did. Work done on each segment in between, such as a transpose, moves to the packed tensor if it treats every
    frame alone. It matches torch's own `pad_sequence` under any name, and a `stack` of segments that `F.pad` brings to
    one length.

    Why it is right: the gather reads the same entries that the two calls copy. Work that moves is traced with a
    symbolic length, and each of its operators is known to treat every frame alone. Training mode keeps the segments
    apart.
    """

    name = "pad-segments"
    rank = 140
    examples = (
        Example(
            """
            def forward(self, frames, lengths):
                clips = frames.split(lengths.tolist())
                return self.linear(pad_sequence(clips, batch_first=True))
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x, offsets):
                sizes = (offsets[1:] - offsets[:-1]).tolist()
                x = torch.split(x, sizes, dim=-1)
                rows = []
                for clip in x:
                    clip = clip.transpose(0, 1)
                    rows.append(self.linear(clip))
                return pad_sequence(rows, False, -1.0, padding_side="left"), len(x)
            """,
            "torch.randn(4, 9), torch.tensor([0, 4, 6, 9])",
            "({1: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x):
                return pad_sequence(x.split(4), batch_first=True).sum(1)
            """,
            "torch.randn(10, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, frames, lengths):
                return pad_sequence([clip - clip.mean(0) for clip in frames.split(lengths.tolist())])
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, frames, lengths):
            return self.linear(_pad_segments(frames, lengths, batch_first=True))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call, items, resolver in consumers(site, pad_sequence):
            if packed := as_packed(site, items, resolver, 0):
                arguments = [packed.values, packed.lengths, *padding_options(site, call)]
                edit = site.edit("split and pad_sequence become one gather")
                code = f"{site.helper(runtime._pad_segments)}({', '.join(arguments)})"
                yield in_place_of(site, edit, call, code, items, resolver)
        for call, items, resolver in consumers(site, torch.stack):
            if (
                isinstance(items, Mapped)
                and axis_of(site, call) == 0
                and (code := _padded_alike(site, items, resolver))
            ):
                edit = site.edit("split, pad and stack become one gather")
                yield in_place_of(site, edit, call, code, items, resolver)


def _padded_alike(site: Site, items: Mapped, resolver: Resolver) -> str:
    """Return the code for the stack of pieces that are each padded at the end to one length."""
    call, piece = items.element, ast.unparse(items.target)
    if items.body or not site.calls(call, torch.nn.functional.pad) or not (rank := site.facts.rank(call)):
        return ""
    operand, amounts = argument(call, 0, "input"), getattr(argument(call, 1, "pad"), "elts", [])
    mode, fill = argument(call, 2, "mode"), argument(call, 3, "value")
    if not operand or ast.unparse(operand) != piece or not amounts or (mode and ast.unparse(mode) != "'constant'"):
        return ""
    axis, last = rank - len(amounts) // 2, amounts[-1]
    sizes = [form.format(piece, at) for form in ("{}.shape[{}]", "{}.size({})") for at in (axis, axis - rank)]
    sizes += [f"len({piece})"] * (axis == 0)
    if not (isinstance(last, ast.BinOp) and isinstance(last.op, ast.Sub) and ast.unparse(last.right) in sizes):
        return ""
    if any(ast.unparse(each) != "0" for each in amounts[:-1]) or piece in read([last.left, *filter(None, [fill])]):
        return ""
    if not site.facts.is_number(last.left) or not (packed := as_packed(site, items.source, resolver, axis)):
        return ""
    values = f"{atom(packed.values)}.movedim({axis}, 0)" if axis else packed.values
    arguments = [values, packed.lengths, site.code(last.left, items.renamed), "batch_first=True"]
    arguments += [f"padding_value={site.code(fill, items.renamed)} or 0"] if fill else []
    stacked = f"{site.helper(runtime._fixed_segments)}({', '.join(arguments)})"
    return f"{stacked}.movedim(1, {axis + 1}).contiguous()" if axis else stacked


def in_place_of(site: Site, edit: Edit, call: ast.Call, code: str, items: Items, resolver: Resolver) -> Edit:
    """Replace the call. If the work on the items calls layers, which training mode may change, eager mode keeps it."""
    calls = []
    while isinstance(items, Mapped):
        calls += [node for node in own_nodes([*items.body, items.element]) if isinstance(node, ast.Call)]
        items = items.source
    if all(site.facts.is_tensor(getattr(each.func, "value", each.func)) for each in calls):
        return resolver.finish(edit.replace(call, code))
    return resolver.under_export(edit, site.block([resolver.consumer], {call: code}))


def padding_options(site: Site, call: ast.Call) -> list[str]:
    keywords = [
        f"{each.arg}={site.code(each.value)}" if each.arg else f"**{site.code(each.value)}" for each in call.keywords
    ]
    return [*map(site.code, call.args[1:]), *(each for each in keywords if not each.startswith("sequences="))]


def packed_axis(site: Site, items: Items) -> int | None:
    """Return the one axis in which the items were seen to differ, if they are made from pieces of a tensor."""
    if not isinstance(items, Mapped):
        return items.dim if isinstance(items, Packed | Chunks) else None
    shapes = [[value.shape or () for value in run] for run in site.facts.runs(items.element)]
    uneven = {axis for run in shapes for axis, sizes in enumerate(zip(*run)) if len({*sizes}) > 1}
    return uneven.pop() if len(uneven) == 1 and packed_axis(site, items.source) is not None else None


def as_packed(site: Site, items: Items, resolver: Resolver, axis: int) -> Packed | None:
    """The items as consecutive pieces of one tensor along `axis`."""
    stages = []
    while isinstance(items, Mapped):
        stages.append(items)
        items = items.source
    items = items.packed() if isinstance(items, Chunks) else items
    if not isinstance(items, Packed) or not all(isinstance(stage.target, ast.Name) for stage in stages):
        return None
    if not stages:
        return items if items.dim == axis else None

    def applied_to(code: str) -> str:
        for stage in reversed(stages):
            code = inlined(site, stage, {ast.unparse(stage.target): code})
        return code

    if not (rank := site.facts.rank(stages[0].element)):
        raise Decline("the items are not tensors of one rank")
    piece = site.fresh("piece")
    code = f"result = {applied_to(piece)}"
    require_independent_rows(site, resolver.scopes(), code, {piece: (items.values, items.dim)}, axis)
    return Packed(applied_to(items.values), items.lengths, axis, rank)
