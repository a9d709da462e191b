from __future__ import annotations

import ast
import copy
from collections.abc import Iterator

import torch

from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Cause, Example, Pattern
from autofix.rewrite.site import Site


class TensorAliases(Pattern):
    """`x.data`, `copy.copy(x)` and `Variable(x)` become `x.detach()`, and `copy.deepcopy(x)` a clone of that.

    These make their tensor without an operator, so export loses track of it.

    Why it is right: each shares or copies the memory as `detach` and `clone` do, and passes no gradient back. Where
    `.data` is written, which autograd does not notice, eager mode keeps it.
    """

    name = "tensor-aliases"
    rank = 96
    causes = (Cause.UNTRACED,)
    examples = (
        Example(
            """
            def forward(self, x):
                skip = copy.copy(x)
                y = x @ self.linear.weight.data
                y.data.clamp_(min=0)
                return y + skip
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x.view(copy.copy([-1, 2]))
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            skip = x.detach()
            y = x @ self.linear.weight.detach()
            (y.detach() if torch.compiler.is_exporting() else y.data).clamp_(min=0)
            return y + skip
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        new: dict[ast.AST, str] = {}
        for node in sorted(site.everywhere(ast.expr), key=lambda node: len(ast.dump(node))):
            if site.facts.is_tensor(node) and (code := _detached(site, node, new)):
                new[node] = code
        for update in site.everywhere(ast.AugAssign):
            match update.target:
                case ast.Attribute(owner, "data") if site.facts.is_tensor(owner):
                    new[update.target] = f"{_written_data(site.atom(owner, new))}[...]"
        if blocked := [node for node in (site.node, getattr(site.statement, "target", None)) if node in new]:
            yield site.edit(f"`{ast.unparse(blocked[0])}` becomes `detach()`").replace_all(new)


def _written_data(tensor: str) -> str:
    return f"({tensor}.detach() if {EXPORTING} else {tensor}.data)"


def _detached(site: Site, node: ast.expr, new: dict[ast.AST, str]) -> str | None:
    match node:
        case ast.Attribute(owner, "data") if site.facts.is_tensor(owner):
            code = site.atom(owner, new)
            if site.is_written_later(node) and not site.tells_export_apart(site.parents[node]):
                return _written_data(code)
            return None if site.tells_export_apart(site.parents[node]) else f"{code}.detach()"
        case ast.Call(_, [owner], []) if site.calls(node, copy.copy, copy.deepcopy, torch.autograd.Variable):
            return f"{site.atom(owner, new)}.detach()" + ".clone()" * site.calls(node, copy.deepcopy)
    return None
