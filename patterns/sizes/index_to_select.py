from __future__ import annotations

import ast
from collections.abc import Iterator

import sympy
import torch

from autofix.analysis.names import bound
from autofix.diagnose.obstacle import Kind
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom


class IndexToSelect(Pattern):
    """Inside control flow, `x[:, t]` with a traced `t` becomes `x.select(1, t)`.

    torch cannot trace a data-dependent number among several indices there. `select` gives the same view, so
    assignments through it reach the same memory.

    Why it is right: an integer index is a `select`, and a negative one is counted from the end first.
    """

    name = "index-to-select"
    rank = 185
    kinds = (Kind.TRACE, Kind.DATA)
    examples = (
        Example(
            """
            def forward(self, x):
                y = x.clone()
                for t in range(1, x.shape[1]):
                    y[:, t] += self.linear(y[:, t - 1, :])
                return y
            """,
            "torch.randn(2, 5, 4)",
            "({1: n},)",
        ),
        Example(
            """
            def forward(self, x):
                returns, total = torch.zeros_like(x), 0
                for t in reversed(range(len(x))):
                    total = x[t] + 0.9 * total
                    returns[t] = total
                return returns
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x[:, x.shape[1] - 1]
            """,
            "torch.randn(2, 5, 4)",
            "({1: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            y = x.clone()

            def step(index, y):
                t = 1 + index
                y.select(1, t)[...] = y.select(1, t) + self.linear(y.select(1, t - 1))
                return (y,)

            (y,) = _loop(step, (y,), count=x.shape[1] - 1, written=1)
            return y
        """

    def foresee(self, site: Site) -> Iterator[tuple[ast.expr, Kind, str]]:
        """The index of a lowered loop, which is its function's first parameter."""
        for function in (each for each in site.everywhere(ast.FunctionDef) if site.is_added(each)):
            index = function.args.args[0].arg if function.name.startswith("step") else ""
            assignments = (node for node in function.body if isinstance(node, ast.Assign))
            names = {index, *(name for each in assignments if ast.unparse(each.value) == index for name in bound(each))}
            for node in (each for each in ast.walk(function) if isinstance(each, ast.Subscript)):
                if site.facts.is_tensor(node.value) and names & set(map(ast.unparse, getattr(node.slice, "elts", []))):
                    yield node, Kind.TRACE, "export cannot trace the loop's index among several indices"

    def rewrite(self, site: Site) -> Iterator[Edit]:
        replacements: dict[ast.expr, str] = {}
        for call in site.nearby(ast.Call) if _trips_on_sign(site) else ():
            selected = site.operation(call, "select")
            if selected and len(selected.args) == 3 and isinstance(site.parents[call], ast.Subscript):
                owner, dim, index = selected.args
                place = f"{site.helper(runtime._place)}({site.code(index)}, {site.atom(owner)}.shape[{site.code(dim)}])"
                yield site.edit(f"`{ast.unparse(index)}` counts from the front").replace(index, place)
        for node in sorted(site.everywhere(ast.Subscript), key=lambda node: len(ast.dump(node))):
            # An assignment fails even with a lone index, if that may be negative.
            is_lost_view = isinstance(node.ctx, ast.Store) and _trips_on_sign(site)
            if (
                (isinstance(node.slice, ast.Tuple) or is_lost_view)
                and site.facts.is_tensor(node.value)
                and (code := _selected(site, node, replacements))
            ):
                replacements[node] = code
        if site.is_innermost and any(site.frame.covers(node) or site.frame.within(node) for node in replacements):
            edit = site.edit("indexing by a traced number becomes `select`")
            edit.has_sequel = True
            for replaced, code in replacements.items():
                update = site.parents[replaced]
                if isinstance(update, ast.AugAssign) and update.target is replaced:
                    # Updating a view in place trips autograd's checks while the branch or loop is traced.
                    old, change = ast.Name(code.removesuffix("[...]")), ast.Name(site.atom(update.value, replacements))
                    edit.replace_statements(
                        update, update, f"{code} = {ast.unparse(ast.BinOp(old, update.op, change))}"
                    )
                else:
                    edit.replace(replaced, code)
            yield edit


def _trips_on_sign(site: Site) -> bool:
    condition = site.obstacle.condition
    return "Pending unbacked" in site.obstacle.message or (isinstance(condition, sympy.Lt) and condition.rhs == 0)


def _selected(site: Site, node: ast.Subscript, inner: dict[ast.expr, str]) -> str | None:
    facts, parts = site.facts, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]

    def axes(part: ast.expr) -> int:
        """How many axes of the tensor an index uses up."""
        return (
            0
            if ast.unparse(part) in ("None", "...")
            else facts.rank(part) or 0
            if facts.dtype(part) == torch.bool
            else 1
        )

    ellipsis = next((place for place, part in enumerate(parts) if ast.unparse(part) == "..."), len(parts))
    code, rest = atom(site.code(node.value, inner)), list(parts)
    for place, part in enumerate(parts):
        is_scalar = facts.is_a(part, int) or (facts.rank(part) == 0 and facts.dtype(part) != torch.bool)
        if is_scalar and not facts.is_static(part):
            before, after = rest[: rest.index(part)], rest[rest.index(part) :]
            dim = sum(map(axes, before)) if place < ellipsis else -sum(map(axes, after))
            index = f"{site.atom(part, inner)}.clone().item()" if facts.is_tensor(part) else site.code(part, inner)
            if isinstance(node.ctx, ast.Store) and _trips_on_sign(site):
                index = f"{site.helper(runtime._place)}({index}, {code}.shape[{dim}])"
            code = f"{code}.select({dim}, {index})"
            rest.remove(part)
    if len(rest) == len(parts):
        return None
    if all(ast.unparse(part) in (":", "...") for part in rest):
        return code if isinstance(node.ctx, ast.Load) else f"{code}[...]"
    return f"{code}[{', '.join(site.code(part, inner) for part in rest)}]"
