from __future__ import annotations

import ast
from collections.abc import Iterator

import sympy

from autofix.patterns.order import has_side_effect, require_movable
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Cause, Decline, Example, Pattern
from autofix.rewrite.site import Site

Cuts = dict[ast.Subscript, list[tuple[ast.Slice, int]]]


class SliceToGather(Pattern):
    """A slice that export must compare with a dynamic size becomes an index tensor under export.

    `x[-10:]` makes export ask whether `x` is longer than 10. The positions are computed with tensor arithmetic instead,
    clamped as Python clamps them. Assignments to slices are handled too. A window that follows the input's sizes and
    always fits keeps its length, and is checked instead of clamped.

    Why it is right: the positions are those that Python picks. Gathering makes a copy, so a slice whose memory is
    written later stays a view, with computed ends.
    """

    name = "slice-to-gather"
    rank = 700
    examples = (
        Example(
            """
            def forward(self, x):
                return x[-10:].softmax(0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x[:, -3:]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return x[_span(x, 0, -10, None)].softmax(0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost:
            return
        found = {node: cuts for node in site.nearby(ast.Subscript) if (cuts := _dynamic_cuts(site, node))}
        if any(site.frame.covers(node) or site.frame.within(node) for node in found):
            if (site.suite.target.keeps_checks or site.suite.is_padded) and _is_window(site, found):
                yield _gathered(site, found, as_window=True)
            yield _gathered(site, found)
            if _is_asked_if_empty(site, found):
                yield _gathered(site, found, has_rows=True)
        elif site.obstacle.cause is Cause.PENDING_UNBACKED:
            # This error names only the branch or loop operator. Assignments are its likeliest cause.
            inside = [node for node in site.everywhere(ast.Subscript) if _is_nested(site, node)]
            for nodes in ([node for node in inside if isinstance(node.ctx, ast.Store)], inside):
                if found := {node: cuts for node in nodes if (cuts := _dynamic_cuts(site, node))}:
                    yield _gathered(site, found)


def _is_nested(site: Site, node: ast.AST) -> bool:
    return next(each for each in site.ancestors(node) if isinstance(each, ast.FunctionDef)) is not site.function


def _is_asked_if_empty(site: Site, found: Cuts) -> bool:
    """Tell whether an operator asks if a slice is empty, which none of them ever was."""
    condition, facts = site.obstacle.condition, site.facts
    is_read = all(isinstance(node.ctx, ast.Load) and not site.is_written_later(node) for node in found)
    is_full = all(facts.always(node, lambda value: 0 not in value.shape) for node in found)  # type: ignore[operator]
    return isinstance(condition, sympy.Eq) and condition.rhs == 0 and is_read and is_full


def _is_window(site: Site, found: Cuts) -> bool:
    """Whether this is one slice that moves with the input's sizes, and that no input takes past its tensor's ends."""
    (node, ((cut, dim), *other_cuts)), *other_nodes = found.items()
    facts, lower, upper = site.facts, cut.lower, cut.upper
    if other_cuts or other_nodes or cut.step or not (lower and upper and isinstance(node.value, ast.Name)):
        return False
    if not all(
        facts.is_a(each, int) and facts.varies(each) and not facts.follows_data(each) for each in (lower, upper)
    ):
        return False
    if not facts.length_varies(node.value, dim) or facts.follows_data(node.value) or not site.runs_once(node):
        return False
    test = f"fits = 0 <= {site.atom(lower)} < {site.atom(upper)} <= {node.value.id}.shape[{dim}]"
    return all(site.run(test, scope)["fits"] for _, scope in site.scopes_by_case(site.statement_of(node), True))


def _gathered(site: Site, found: Cuts, as_window: bool = False, has_rows: bool = False) -> Edit:
    edit = site.edit(f"the slice in `{ast.unparse(next(iter(found)))}` becomes an index tensor")
    for node, cuts in found.items():
        if isinstance(node.value, ast.Name | ast.Attribute) and not has_side_effect(site, node.value):
            name = site.code(node.value)
        elif site.runs_once(node):
            require_movable(site, node.value)
            name = site.fresh("sliced")
            edit.insert_before(site.statement_of(node), f"{name} = {site.code(node.value)}").replace(node.value, name)
        else:
            name = site.fresh("sliced")
            edit.replace(node.value, f"({name} := {site.code(node.value)})")
        for place, (cut, dim) in enumerate(cuts):
            bounds = [site.code(bound) if bound else "None" for bound in (cut.lower, cut.upper)]
            bounds += [site.code(cut.step)] if cut.step else []
            if has_rows:
                bounds.append("least=1")
                edit.assumptions.append(f"`{ast.unparse(node)}` is not empty; the program raises otherwise")
            spread = ", None" * (len(cuts) - 1 - place)
            ends = (value for bound in (cut.lower, cut.upper) if bound for value in site.facts.values(bound))
            needs = ["tensor_ends"] if any(value.is_tensor for value in ends) else []
            is_view = isinstance(node.ctx, ast.Load) and site.is_written_later(node)
            helper = site.helper(
                runtime._within if is_view else runtime._window if as_window else runtime._span, *needs
            )
            if as_window and not is_view:
                edit.assumptions.append(
                    f"`{ast.unparse(node)}` lies within `{name}`; the program raises otherwise (excluded no input)"
                )
            gather = f"{helper}({name}, {dim}, {', '.join(bounds)})"
            if spread and not is_view:
                gather = f"{gather}[:{spread}] if {EXPORTING} else {gather}"
            edit.replace(cut, gather)
    return edit


def _dynamic_cuts(site: Site, node: ast.Subscript) -> list[tuple[ast.Slice, int]]:
    """The slices with a bound that follows the input, or on an axis that does, and their axes."""
    facts, rank = site.facts, site.facts.rank(node.value)
    if not facts.is_tensor(node.value) or rank is None:
        return []
    written = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    parts = [part for part in written if ast.unparse(part) != "None" and not facts.is_a(part, type(None))]
    ellipsis = next((place for place, part in enumerate(parts) if ast.unparse(part) == "..."), len(parts))
    cuts = []
    for place, part in enumerate(parts):
        dim = place if place < ellipsis else rank - (len(parts) - place)
        if isinstance(part, ast.Slice) and (part.lower or part.upper):
            bounds = filter(None, (part.lower, part.upper))
            if facts.length_varies(node.value, dim) or not all(map(facts.is_static, bounds)):
                cuts.append((part, dim))
    if cuts and any(_picks_several(site, part) for part in parts):
        raise Decline("the slice stands beside an index tensor")
    # Index tensors that stand apart, if only by a new axis, move to the front.
    if any(b[1] - a[1] != 1 or written.index(b[0]) - written.index(a[0]) != 1 for a, b in zip(cuts, cuts[1:])):
        raise Decline("the sliced axes are not next to each other")
    return cuts


def _picks_several(site: Site, index: ast.expr) -> bool:
    """A list, tuple, range or array picks as a tensor does, and would pair off with the slice's new index."""
    values = site.facts.values(index)
    return isinstance(index, ast.List | ast.Tuple) or any(each.shape or each.length is not None for each in values)
