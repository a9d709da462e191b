from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from autofix.analysis.names import bound, loads, occurrences, own_nodes
from autofix.patterns.dropouts import require_no_draw
from autofix.patterns.loops.records import is_read_by_field
from autofix.patterns.order import changed_under
from autofix.patterns.ragged.definitions import is_read_repeatedly
from autofix.patterns.ragged.list_changes import is_edited_elsewhere
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Value, extent


class InlineList(Pattern):
    """A comprehension whose items fit in no buffer is written out at each of its uses.

    Items that differ along several axes, or tuples that `separate-lists` cannot take apart, then never outlive an
    iteration of their reader.
    Each use computes the items again, in eager mode too.

    Why it is right: the items depend on the same variables at each use, and nothing writes to those or to the items,
    so computing them again gives the same ones. A comprehension that may draw is left alone.
    """

    name = "inline-list"
    rank = 590
    examples = (
        Example(
            """
            def forward(self, images, sizes):
                crops = [image[:height, :width] for image, (height, width) in zip(images, sizes)]
                pixels = torch.cat([crop.flatten() for crop in crops])
                return pixels, torch.stack([crop.sum() for crop in crops])
            """,
            "torch.randn(3, 5, 6), torch.tensor([[2, 5], [4, 3], [5, 2]])",
            "({0: n}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                rows = [self.linear(row) for row in x]
                return torch.stack(rows), rows[0]
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, images, sizes):
            items = []

            def step(index, items):
                image = images[index]
                (height, width) = sizes[index]
                crop = image[:height.clone().item(), :width.clone().item()]
                items.append(crop.flatten())
                return ()

            _collect(step, (), count=torch.sym_min(images.shape[0], sizes.shape[0]), lists=(items,), dims=(0,))
            pixels = torch.cat(items)
            items_2 = []

            def step_2(index_2):
                image = images[index_2]
                (height, width) = sizes[index_2]
                crop = image[:height.clone().item(), :width.clone().item()]
                row = crop.sum()
                return (row,)

            (items_2,) = _stack_loop(step_2, (), count=torch.sym_min(images.shape[0], sizes.shape[0]))
            return pixels, items_2
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        match site.statement:
            case ast.Assign([ast.Name(name)], ast.ListComp() as items) if _fits_no_buffer(site, name, items):
                definition = site.statement
            case _:
                return
        later = [use for use in site.reads_of(name) if extent(use)[0] > extent(definition)[1]]
        is_edited = any(is_edited_elsewhere(site, use, site.function.body) for use in later)
        if is_edited or any(Resolver(site, site.statement_of(use)).definition(use) is not definition for use in later):
            raise Decline(f"`{name}` changes after it is built")
        if changed := _changed_later(site, items):
            raise Decline(f"`{changed}` is written later, so `{name}` cannot be computed again")
        stores = [each for each in own_nodes(site.function.body) if isinstance(each, ast.Name) and bound(each)]
        rebound = {each.id for each in stores if extent(each)[0] > extent(definition)[1]}
        kept = {each.id: "" for each in loads(items) if each.id in rebound}
        kept = {variable: site.fresh(f"{variable}_before") for variable in kept}
        own = {each: site.fresh(each) for each in bound(part.target for part in items.generators) if each in rebound}
        renamed = {each: kept[each.id] for each in loads(items) if each.id in kept}
        names = (each for each in occurrences(items) if each not in renamed)
        code = site.code(items, renamed | {each: own[each.id] for each in names if each.id in own})
        edit = site.edit(f"`{name}` is written out at each use")
        if is_read_repeatedly(site, [use for use in later if not site.is_eager_only(use)], definition):
            require_no_draw(site, [items], "once for each reader")
        if len([use for use in later if site.facts.reached(use)]) > 1:
            edit.notes.append(f"each use of `{name}` computes its items again, which can cost more than 2x")
        edit.replace_statements(definition, definition, "\n".join(f"{new} = {old}" for old, new in kept.items()))
        for use in later:
            edit.replace(use, code)
        yield edit


def _changed_later(site: Site, items: ast.ListComp) -> str:
    """Return a tensor, container or attribute that the comprehension reads or makes, and that later code changes."""
    later = (each for each in site.everywhere(ast.Attribute) if extent(each)[0] > extent(items)[1])
    stored = {ast.unparse(each) for each in later if not isinstance(each.ctx, ast.Load)}
    for node in (items.elt, *(each for each in ast.walk(items) if isinstance(each, ast.Name | ast.Attribute))):
        holds_tensors = site.facts.is_tensor(node) or site.facts.is_a(node, list | tuple)
        if ast.unparse(node) in stored or (holds_tensors and site.is_written_later(node)):
            return ast.unparse(node)
    statements = (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt))
    return changed_under(site, [items], [each for each in statements if extent(each)[0] > extent(items)[1]])


def _fits_no_buffer(site: Site, name: str, items: ast.ListComp) -> bool:
    lists = [value.items for value in site.facts.values(items)]
    if not site.facts.length_varies(items) or not site.facts.is_a(items.elt, tuple):
        return site.facts.length_varies(items) and _differ_in_several_axes(lists)
    # A buffer for each field saves computing the tuples again for a second reader.
    fields = zip(*([*zip(*(item.items for item in each))] for each in lists if each))
    fit = all(all(x.is_tensor for x in field[0]) and not _differ_in_several_axes(field) for field in fields)
    return not (fit and len(site.reads_of(name)) > 1 and is_read_by_field(site, name, items.elt))


def _differ_in_several_axes(lists: Iterable[Sequence[Value]]) -> bool:
    pairs = [(a.shape or (), b.shape or ()) for each in lists for a, b in zip(each, each[1:])]
    return len({axis for first, second in pairs for axis, (a, b) in enumerate(zip(first, second)) if a != b}) > 1
