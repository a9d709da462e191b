from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

import sympy

from autofix.analysis.names import parameters
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class HiddenInput(Pattern):
    """Where torch's own assumptions about a dynamic input size refuse valid inputs, the size is hidden on entry.

    Export takes a dynamic size, and sizes derived from it or equal to it, to be at least 2, and takes shortcuts that
    fit the example's layout. It does neither for a size that it believes to depend on data. The cost is one copy of the
    input in the exported program; eager mode is untouched.

    Why it is right: selecting every place in order gives the same values.
    """

    name = "hidden-input"
    rank = LAST_RESORT + 10
    kinds = (Kind.GUARD, Kind.MISMATCH)
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                is_padding = torch.arange(lengths.max().item()) >= lengths[:, None]
                return x.masked_fill(is_padding, 0).sum(1), is_padding.T
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                return x if x.shape[0] > 7 else -x
            """,
            "torch.randn(3, 6)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            x, = _hidden_together((x, 1))
            x, lengths = _hidden_together((x, 0), (lengths, 0))
            is_padding = torch.arange(lengths.max().item()) >= lengths[:, None]
            return x.masked_fill(is_padding, 0).sum(1), is_padding.T
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition, shapes = site.obstacle.condition, site.suite.shapes
        if condition is None or not site.obstacle.is_torchs_own or site.obstacle.pins_a_size or not _is_entry(site):
            return
        axes: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for (leaf, axis), form in shapes.axes.items():
            link = site.suite.space.links.get(form.symbol)
            if shapes.names[leaf] in parameters(site.function):
                root = link.form.symbol if link and link.is_equality else form.symbol
                axes[f"{root}|{form.scale}|{form.offset}"].append((shapes.names[leaf], axis))
        text = ast.unparse(site.function)
        involved = {str(symbol) for symbol in condition.free_symbols} | site.obstacle.twins
        involved |= {link.form.symbol for name, link in site.suite.space.links.items() if name in involved}
        new = {key: group for key, group in axes.items() if _pairs(group) not in text}
        groups = [group for key, group in new.items() if key.partition("|")[0] in involved]
        groups.sort(key=_last_axis, reverse=True)
        # Hiding a size that is not at fault costs what export knew about it.
        at_fault = [[group] for key, group in new.items() if _rules_out_one(site, condition, key.partition("|")[0])]
        first_tries = at_fault if len(at_fault) == 1 else []
        tries = first_tries + [groups] * (len(groups) > 1) + [[group] for group in groups]
        # A failed check shows only the sizes that one input had at 1, and the others may be compared with these.
        if groups and site.obstacle.kind is Kind.MISMATCH and len(new) > len(groups):
            tries.append(sorted(new.values(), key=_last_axis, reverse=True))
        for chosen in tries:
            helper = site.helper(runtime._hidden_together)
            code = [
                f"{', '.join(name for name, _ in group)}{',' * (len(group) == 1)} = {helper}({_pairs(group)})"
                for group in chosen
            ]
            name, axis = chosen[0][0]
            first = site.function.body[1 if ast.get_docstring(site.function) else 0]
            yield site.edit(f"export no longer sees `{name}.shape[{axis}]`").insert_before(first, lines(*code))


def _rules_out_one(site: Site, condition: sympy.Basic, name: str) -> bool:
    """Tell whether this dimension may be 1, and the condition is false for the example with it cut to that."""
    shapes = site.suite.shapes
    sizes = site.suite.space.following(shapes.sizes_of(shapes.example) | {name: 1})
    try:
        at_one = condition.xreplace({each: sympy.Integer(sizes[str(each)]) for each in condition.free_symbols})
    except (ArithmeticError, AssertionError, KeyError):
        return False
    return bool(at_one == sympy.false) and any(shapes.sizes_of(case.sample)[name] == 1 for case in site.suite.cases)


def _last_axis(group: list[tuple[str, int]]) -> int:
    return max(axis for _, axis in group)


def _pairs(group: list[tuple[str, int]]) -> str:
    return ", ".join(f"({name}, {axis})" for name, axis in group)


def _is_entry(site: Site) -> bool:
    """Whether this is the outermost function that takes the inputs by name."""
    names = set(site.suite.shapes.names)
    frames = site.obstacle.frames
    return site.frame == next(
        (each for each in frames if names & set(parameters(site.patches.function(each.function)))), None
    )
