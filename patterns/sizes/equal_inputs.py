from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import parameters
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block


class EqualInputs(Pattern):
    """Input sizes that are related as equal, and that export holds apart, are checked for equality on entry.

    `Dim.DYNAMIC` gives each axis a symbol of its own. Export joins two when an operator compares them, but not once
    an unbacked size has been added to each, as when a sequence and its mask are padded.

    Why it is right: a check changes no value. Only samples show the relation, so the report lists it as an assumption.
    """

    name = "equal-inputs"
    rank = 100
    kinds = (Kind.DATA,)
    works_at_source, works_on_stack = True, False
    examples = (
        Example(
            """
            def forward(self, x, weights):
                spare = -x.shape[0] % 4
                blocks = F.pad(x, (0, 0, 0, spare)).view(-1, 4, 4).transpose(0, 1).flatten(1)
                weights = F.pad(weights, (0, spare))
                if weights.shape[0] % 4:
                    weights = weights.tolist()
                return blocks.softmax(0), x[:, 0] * weights[: x.shape[0]]
            """,
            "torch.randn(11, 4), torch.randn(11)",
            "({0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})",
        ),
        Example(
            """
            def forward(self, x, y):
                return x.sum(0) + y.sum(0) if x.sum().item() > x.shape[0] - y.shape[0] else x[0]
            """,
            "torch.randn(5, 4), torch.randn(3, 4)",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, weights):
            if torch.compiler.is_exporting():
                torch._check(weights.shape[0] == x.shape[0])
            spare = _padding_to(4, x.shape[0])
            blocks = F.pad(x, (0, 0, 0, spare)).view(-1, 4, 4).transpose(0, 1).flatten(1)
            weights = F.pad(weights, (0, spare))
            if weights.shape[0] % 4:
                weights = weights.tolist()
            return blocks.softmax(0), x[:, 0] * weights[: x.shape[0]]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not _is_entry(site):
            return
        shapes, own = site.suite.shapes, parameters(site.function)
        sizes = {
            form.symbol: (shapes.names[leaf], axis)
            for (leaf, axis), form in shapes.axes.items()
            if shapes.names[leaf] in own and (form.scale, form.offset) == (1, 0)
        }
        pairs = [
            [sizes[name] for name in pair]
            for pair in site.suite.space.equal_pairs(site.obstacle.twins)
            if sizes.keys() >= {*pair}
        ]
        facts = [" == ".join(f"{name}.shape[{axis}]" for name, axis in pair) for pair in pairs]
        if not facts or facts[0] in ast.unparse(site.function):
            return
        checks = [_if_given(site, pair, f"torch._check({fact})") for pair, fact in zip(pairs, facts)]
        first = site.function.body[1 if ast.get_docstring(site.function) else 0]
        edit = site.edit(f"export is told that `{facts[0]}`")
        edit.assumptions += [f"`{fact}` holds for the inputs; the program raises otherwise" for fact in facts]
        yield edit.insert_before(first, block(f"if {EXPORTING}", *checks))


def _is_entry(site: Site) -> bool:
    """Tell whether this function is the first to take inputs by name. Further in, a name may hold something else."""
    frames, names = site.obstacle.frames, {*site.suite.shapes.names}
    if site.frame not in frames:
        return False
    callers = (site.patches.function(each.function) for each in frames[: frames.index(site.frame)])
    return all(names.isdisjoint(parameters(each)) for each in callers)


def _if_given(site: Site, pair: list[tuple[str, int]], check: str) -> str:
    """Return the check, skipped where another call may leave one of the inputs out."""
    signature = site.function.args
    required = [each.arg for each in signature.args[: len(signature.args) - len(signature.defaults)]]
    given = " and ".join(f"{name} is not None" for name, _ in pair if name not in required)
    return block(f"if {given}", check) if given else check
