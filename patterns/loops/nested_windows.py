from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from autofix.analysis.effects import list_growth
from autofix.analysis.liveness import Liveness, needed_by
from autofix.analysis.names import bound, own_nodes, read
from autofix.analysis.purity import first_effect
from autofix.patterns.devices import some_device
from autofix.patterns.dropouts import require_no_draw
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.pieces import inlined
from autofix.patterns.ragged.representation import Hoisted, Mapped, Range, bindings
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


class NestedWindows(Pattern):
    """Nested loops that cut each clip into windows become flat ones, which the other patterns can run at once.

    An inner loop over a `range` merges with the outer one into a loop over all windows. A `split` of what each
    iteration has cut moves to a second loop.

    Why it is right: the same items are appended in the same order. The outer loop's statements only compute values,
    from variables that the loops do not change, so it does not matter how often they run.
    """

    name = "nested-windows"
    rank = 580
    examples = (
        Example(
            """
            def forward(self, x, sizes):
                windows = []
                for clip, size in zip(x, sizes.tolist()):
                    windows.extend(clip[:size].split(4))
                return pad_sequence(windows)
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 5])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x, lengths):
                windows = []
                for row in range(x.shape[0]):
                    length = int(lengths[row])
                    for start in range(0, length, 4):
                        windows.append(x[row, start : min(start + 4, length)])
                return pad_sequence(windows)
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 5])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                windows = []
                for clip in x:
                    x = x * 2
                    windows.extend((clip + x[0]).split(2))
                return torch.stack(windows)
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, sizes):
            count = torch.sym_min(x.shape[0], sizes.shape[0])
            size = sizes[:count]
            rows = x[:count]
            lengths = _slice_end(size, rows.shape[1])
            owners = torch.repeat_interleave(lengths).to(x.device)
            places = torch.arange(owners.shape[0], device=x.device) - (lengths.cumsum(0) - lengths).to(x.device)[owners]
            rows_2 = rows[owners, places]
            return _pad_segments(rows_2, _chunk_lengths(lengths, 4))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, items, resolver in blocked_loops(site):
            if isinstance(loop, ast.For) and items and _carries_nothing(site, loop):
                outer = Mapped(items, loop.target, tuple(loop.body[:-1]), loop.iter, {})
                edit = _split_apart(site, loop, outer) or _merged(site, loop, outer, resolver)
                yield from filter(None, [edit])


def _carries_nothing(site: Site, loop: ast.For) -> bool:
    """Tell whether the loops hold only assignments without effects, and one last statement that grows a list."""
    inner = loop.body[-1] if isinstance(loop.body[-1], ast.For) else None
    *statements, last = [*loop.body[:-1], *inner.body] if inner else loop.body
    if not (growth := list_growth(last, site.facts)) or loop.orelse or (inner and inner.orelse):
        return False
    if not all(isinstance(each, ast.Assign) and isinstance(each.targets[0], ast.Name) for each in statements):
        return False
    local, code = set(bound(loop)) - {growth[0].id}, [*statements, growth[1], *([inner.iter] if inner else [])]
    carried = (needed_by(loop.body, set()) - set(bound(loop.target))) | Liveness(site.function).after[loop]
    is_rebound = inner is not None and bool({*bound(inner)} & {*bound([loop.target, *loop.body[:-1]])})
    if local & carried or is_rebound or growth[0].id in read([loop.iter, *code]):
        return False
    return first_effect(code, site.resolve, lambda node: False) is None


def _split_apart(site: Site, loop: ast.For, outer: Mapped) -> Edit | None:
    match loop.body[-1]:
        case ast.For(ast.Name(item), whole, [last]) if growth := list_growth(last, site.facts):
            split = whole if growth[2] and ast.unparse(growth[1]) == item else None
        case last:
            split = growth[1] if (growth := list_growth(last, site.facts)) and not growth[2] else None
    call = site.operation(split, "split") if split else None
    if (
        not growth
        or not split
        or not call
        or not call.args
        or {*read([*call.args[1:], *call.keywords])} & {*bound(loop)}
    ):
        return None
    if (cut := inlined(site, replace(outer, element=call.args[0]), {})) == ast.unparse(loop.target):
        return None
    require_no_draw(site, outer.body, "once for each use")
    clips, clip, source = site.fresh("clips"), site.fresh("clip"), site.code(loop.iter)
    second = block(f"for {clip} in {clips}", f"{growth[0].id}.extend({site.code(split, {call.args[0]: clip})})")
    code = lines(f"{clips} = [{cut} for {site.code(loop.target)} in {source}]", second)
    return site.edit("the clips are cut first, and split in a loop of their own").replace_statements(loop, loop, code)


def _merged(site: Site, loop: ast.For, outer: Mapped, resolver: Resolver) -> Edit | None:
    inner = loop.body[-1]
    if not isinstance(inner, ast.For) or not site.calls(inner.iter, range) or site.facts.is_static(inner.iter):
        return None
    if any(isinstance(node, ast.Starred) for node in own_nodes(inner.iter)):
        return None
    steps = Resolver(site, inner).resolve(inner.iter)
    if (
        not isinstance(steps, Range)
        or steps.descends is not False
        or any(map(site.facts.is_tensor, inner.iter.args[2:]))
    ):
        return None
    require_no_draw(site, [loop.iter, *outer.body, inner.iter], "once for each window")
    ends = [inlined(site, replace(outer, element=each), {}) for each in inner.iter.args]
    first, stop, step = [*ends, "1"][:3] if len(ends) > 1 else ["0", *ends, "1"]
    counted = Range(first, stop, step)
    hoisted, (counts, rows, places, row, place) = Hoisted(site), map(site.fresh, _NAMES)
    items = outer.source.hoisted(hoisted.bind).with_offsets(hoisted.bind)
    targets = [f"{site.code(part)} = {source.item(site, row)}" for part, source in bindings(loop.target, items)]
    body = *targets, site.block(outer.body), f"{site.code(inner.target)} = {steps.item(site, place)}"
    listed = f"[{counted.count()} for {site.code(loop.target)} in {site.code(loop.iter)}]"
    code = lines(
        *hoisted.statements(),
        f"{counts} = torch.tensor({listed}, dtype=torch.long, device={some_device(site, loop, of_data=True)}.device)",
        f"{rows}, {places} = {site.helper(runtime._places)}({counts})",
        block(f"for {row}, {place} in zip({rows}.tolist(), {places}.tolist())", *body, site.block(inner.body)),
    )
    edit = site.edit("the two loops become one over all windows").replace_statements(loop, loop, code)
    for statement, snapshot in resolver.snapshots():
        edit.insert_before(statement, snapshot)
    return edit


_NAMES = ("counts", "owners", "places", "owner", "place")
