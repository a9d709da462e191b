from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import COMPREHENSIONS, bound
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class HiddenSize(Pattern):
    """Where torch assumes that a derived size such as `ceil(n / 3)` is not 1, the size is hidden from it.

    torch takes layout shortcuts on the example's sizes and guards them. It takes none on a size that it believes to
    depend on data, so the size is passed through a tensor. Values do not change, and eager mode is untouched.

    Why it is right: selecting every place in order gives the same values.
    """

    name = "hidden-size"
    rank = 750
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, x):
                pooled = x[::3]
                return self.linear(pooled).T.contiguous()
            """,
            "torch.randn(10, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return self.linear(x).T.contiguous()
            """,
            "torch.randn(10, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            x = _hidden(x, 0)
            pooled = x[::3]
            return self.linear(pooled).T.contiguous()
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition = site.obstacle.condition
        if condition is None or not site.obstacle.is_torchs_own or site.obstacle.pins_a_size:
            return
        if not site.is_innermost or isinstance(site.node, ast.For):
            return
        operands = [node for node in site.nearby(ast.expr) if site.frame.covers(node) and node is not site.node]
        inputs = _input_sizes(site)
        sizes = [node for node in operands if _is_size(site, node) and _is_derived(site, node, None, inputs)]
        # For the tensors of a branch or loop, its own form with hidden sizes gives a shorter patch.
        hides_tensors = not site.is_added(site.function)
        tensors = {node: dims for node in operands if hides_tensors and (dims := _derived_axes(site, node, inputs))}
        outermost = [
            node
            for node in (*tensors, *sizes)
            if not any(each in tensors or each in sizes for each in list(site.ancestors(node))[1:])
        ]
        if outermost:
            edit = site.edit(f"export no longer sees the size of `{ast.unparse(outermost[0])}`")
            for node in outermost:
                code = site.code(node)
                if node in tensors:
                    code = f"{site.helper(runtime._hidden)}({code}, {', '.join(map(str, tensors[node]))})"
                else:
                    # That leaves export a guard, which inputs are aimed at.
                    is_positive = site.facts.always(node, lambda value: value.plain > 0)
                    code = f"{site.helper(runtime._hidden_size)}({code}{', is_positive=True' * is_positive})"
                _put(site, edit, node, code)
            yield edit
        if hides_tensors and isinstance(site.node, ast.expr) and (dims := _derived_axes(site, site.node, inputs)):
            yield from _hide_source(site, dims)


def _is_size(site: Site, node: ast.expr) -> bool:
    return site.facts.always(node, lambda value: value.type is int)


def _put(site: Site, edit: Edit, node: ast.expr, code: str) -> None:
    """A variable is rebound, so that later statements see the hidden size too."""
    local = {
        name
        for each in site.ancestors(node)
        if isinstance(each, COMPREHENSIONS)
        for name in bound(g.target for g in each.generators)
    }
    if isinstance(node, ast.Name) and node.id in site.local_names - local:
        edit.insert_before(site.statement, f"{node.id} = {code}")
    else:
        edit.replace(node, code)


def _hide_source(site: Site, dims: list[int]) -> Iterator[Edit]:
    """The operation makes the small size itself, so the size that it is made from is hidden."""
    for node in site.nearby(ast.expr):
        rank = site.facts.rank(node) if site.frame.covers(node) and node is not site.node else None
        axes = [axis for axis in range(rank or 0) if axis or rank == 1 or 0 in dims]
        if varying := [str(axis) for axis in axes if site.facts.length_varies(node, axis)]:
            edit = site.edit(f"export no longer sees the size of `{ast.unparse(node)}`")
            _put(site, edit, node, f"{site.helper(runtime._hidden)}({site.code(node)}, {', '.join(varying)})")
            yield edit
            return


def _input_sizes(site: Site) -> list[dict[str, int]]:
    return [site.suite.shapes.sizes_of(case.sample) for case in site.suite.observed]


def _derived_axes(site: Site, node: ast.expr, inputs: list[dict[str, int]]) -> list[int]:
    rank = site.facts.rank(node) if site.facts.is_tensor(node) else None
    return [axis for axis in range(rank or 0) if _is_derived(site, node, axis, inputs)]


def _is_derived(site: Site, node: ast.expr, axis: int | None, inputs: list[dict[str, int]]) -> bool:
    """Whether a size varies, and is not simply one of the inputs' own."""
    pairs = [
        (sizes, value.plain if axis is None else (value.shape or ())[axis])
        for sizes, run in zip(inputs, site.facts.runs(node))
        for value in run[:1]
    ]
    is_input = any(all(sizes[name] == size for sizes, size in pairs) for name in inputs[0])
    return len({size for _, size in pairs}) > 1 and not is_input and min(size for _, size in pairs) <= 3
