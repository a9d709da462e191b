from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import JUMPS, jumps
from autofix.analysis.names import assigned_values, bound
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.state import LoopState
from autofix.patterns.padded import runtime
from autofix.patterns.ragged.representation import Hoisted, Items
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class ItemPerRow(Pattern):
    """With padded sizes, a returned list with one item for each row becomes one item with a leading row axis.

    Detection heads return such lists. The exported graph makes the item of one row, and the padding pass runs that part
    for every row. `autofix.trim` rebuilds the list. With exact sizes no program can return it, and the refusal says so.

    Why it is right: no iteration leaves anything for the next, each appends once, and the list is only returned.
    """

    name = "item-per-row"
    rank = 40
    examples = (
        Example(
            """
            def forward(self, x):
                return [row[row > 0] for row in x]
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            sizes="padded",
        ),
        Example(
            """
            def forward(self, x):
                return [row[row > 0] for row in x][-1]
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            sizes="padded",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return [_row_item(row[row > 0]) for row in (x[index] for index in _each_row(x.shape[0]))]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, items, resolver in blocked_loops(site):
            if isinstance(loop, ast.For) and items and (appended := _returned_items(site, loop)):
                state = LoopState(site, loop)
                if state.carried or state.tables or jumps(loop.body, *JUMPS) or loop.orelse:
                    raise Decline("an iteration leaves something for the next, or may skip its item")
                _require_padding(site)
                yield _marked(site, resolver, loop.iter, items, appended, bound(loop))
        for node in site.nearby(ast.ListComp):
            resolver, (generator, *others) = Resolver(site, site.statement), node.generators
            if not others and not generator.ifs and site.runs_once(node) and _is_only_returned(site, node):
                items = resolver.resolve(generator.iter)
                if items and site.facts.varies(generator.iter):
                    _require_padding(site)
                    yield _marked(site, resolver, generator.iter, items, [node.elt], [])


def _require_padding(site: Site) -> None:
    if not site.suite.is_padded:
        raise Decline(
            'no exported program returns a list whose length varies; with sizes="padded" its items come back '
            "stacked, and autofix.trim rebuilds the list"
        )


def _returned_items(site: Site, loop: ast.For) -> list[ast.expr]:
    """Return what the loop appends, if each list starts empty, grows once in each iteration, and is only returned."""
    body, items = site.function.body, []
    names = [name for name in site.local_names if growths_of(site, name, loop.body) and name not in bound(loop)]
    for name in sorted(names):
        (statement, item, is_single), *others = growths_of(site, name, body)
        uses = [use for use in site.reads_of(name) if site.statement_of(use) is not statement or use in ast.walk(item)]
        if others or not is_single or statement not in loop.body or not _starts_empty(site, name):
            return []
        if not uses or not all(_is_only_returned(site, use) for use in uses):
            return []
        items.append(item)
    is_repeated = any(isinstance(each, ast.For | ast.While) for each in list(site.ancestors(loop))[1:])
    return [] if is_repeated else items


def _starts_empty(site: Site, name: str) -> bool:
    values = [ast.unparse(value) for value in assigned_values(site.function.body, name)]
    return len(values) == 1 and not values[0].replace("list()", "").strip("()[], ")


def _is_only_returned(site: Site, node: ast.expr) -> bool:
    """Tell whether the value goes into the model's result, through each caller, and nothing looks into it."""
    parent = site.parents[node]
    match parent:
        case ast.Tuple() | ast.Dict() | ast.List([_, _, *_]):
            return _is_only_returned(site, parent)
        case ast.Assign([ast.Name(name)]) if len(assigned_values(site.function.body, name)) == 1:
            return all(_is_only_returned(site, use) for use in site.reads_of(name))
        case ast.Return():
            frames = site.obstacle.frames
            callers = [frame for frame in frames[: frames.index(site.frame)] if frame.function != site.frame.function]
            if not callers:
                return True
            caller = Site(site.suite, site.patches, site.obstacle, callers[-1], site.spec)
            return isinstance(caller.node, ast.Call) and _is_only_returned(caller, caller.node)
    return False


def _marked(
    site: Site, resolver: Resolver, iterable: ast.expr, items: Items, appended: list[ast.expr], rebound: list[str]
) -> Edit:
    edit, hoisted, index = (
        site.edit("the list's items are made for one row"),
        Hoisted(site, rebound),
        site.fresh("index"),
    )
    items = items.hoisted(hoisted.bind).with_offsets(hoisted.bind)
    rows = f"{site.helper(runtime._each_row)}({items.length()})"
    edit.replace(iterable, f"({items.item(site, index)} for {index} in {rows})")
    for item in appended:
        edit.replace(item, f"{site.helper(runtime._row_item)}({site.code(item)})")
    return resolver.finish(edit.insert_before(site.statement_of(iterable), lines(*hoisted.statements())))
