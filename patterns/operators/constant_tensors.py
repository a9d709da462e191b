from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import assigned_values, bound, parameters
from autofix.analysis.purity import first_effect
from autofix.patterns.integers.signs import definition
from autofix.patterns.operators import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site, atom

_TAKE_AXES = ("permute", "transpose", "view", "reshape", "expand", "repeat")


class ConstantTensors(Pattern):
    """Numbers that come from a tensor of constants, as in `torch.arange(x.dim()).tolist()`, are computed at once.

    Export would otherwise take them for data, although no input or weight goes into them. A tensor that is only
    unpacked into axes or sizes, as in `x.permute(*order)`, becomes a list.

    Why it is right: the same expression runs, on real tensors. It holds only constants, and calls without an effect.
    """

    name = "constant-tensors"
    rank = 110
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                axes = torch.arange(1, x.dim())
                return x.sum(axes.tolist())
            """,
            "torch.randn(5, 4, 3)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x.sum((self.linear.bias > 9).long()[:1].tolist())
            """,
            "torch.randn(5, 4, 3)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            axes = torch.arange(1, x.dim())
            return x.sum(_at_once(lambda: torch.arange(1, x.dim()).tolist()))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        new: dict[ast.AST, str] = {}
        for call in site.everywhere(ast.Call):
            reads = site.operation(call, "tolist", "item") or (call if site.calls(call, int, float, bool) else None)
            is_new = not any(isinstance(each, ast.Lambda) for each in site.ancestors(call))
            if (
                is_new
                and reads
                and reads.args
                and site.facts.is_tensor(reads.args[0])
                and (code := _closed(site, call))
            ):
                new[call] = f"{site.helper(runtime._at_once)}(lambda: {code})"
        for each in site.everywhere(ast.Assign):
            is_vector = site.facts.rank(each.value) == 1 and site.facts.is_tensor(each.value)
            is_axes = is_vector and site.facts.is_integral(each.value) and _only_lists_axes(site, each)
            if is_axes and not isinstance(each.value, ast.Name) and (code := _closed(site, each.value)):
                new[each.value] = f"{site.helper(runtime._at_once)}(lambda: {atom(code)}.tolist())"
        if new:
            yield site.edit(f"`{ast.unparse(next(iter(new)))}` is computed while export traces").replace_all(new)


def _only_lists_axes(site: Site, assignment: ast.Assign) -> bool:
    """Tell whether the variable and its aliases are only unpacked into operators that take whole numbers."""
    if not all(isinstance(target, ast.Name) for target in assignment.targets):
        return False

    def is_unpacked(use: ast.Name) -> bool:
        parent = site.parents[use]
        if isinstance(parent, ast.Assign):
            return parent.lineno > assignment.lineno and _only_lists_axes(site, parent)
        return isinstance(parent, ast.Starred) and bool(site.operation(site.parents[parent], *_TAKE_AXES))

    uses = [use for name in bound(assignment) for use in site.reads_of(name)]
    return bool(uses) and all(map(is_unpacked, uses))


def _closed(site: Site, node: ast.expr, at: ast.stmt | None = None) -> str | None:
    """Return the expression with its tensor variables written out, if only constants go into it.

    `at` is the statement that will compute it, by default its own.
    """
    facts, written_out, at = site.facts, dict[ast.AST, str](), at or site.statement_of(node)

    def is_constant(part: ast.AST) -> bool:
        if isinstance(part, ast.Name) and facts.is_tensor(part):
            code = (value := _only_value(site, part, at)) and _closed(site, value, at)
            written_out[part] = f"({code})" if isinstance(value, ast.BinOp | ast.Compare | ast.UnaryOp) else code or ""
            return bool(code)
        if isinstance(part, ast.Attribute) and facts.is_tensor(part):
            return False
        if facts.is_a(part, int | float | torch.Size | torch.dtype | torch.device) and part is not node:
            return facts.is_static(part)
        if isinstance(part, ast.Name):
            return part.id not in site.local_names and not any(value.length for value in facts.values(part))
        return all(map(is_constant, ast.iter_child_nodes(part)))

    is_pure = first_effect(node, facts.resolve, lambda _: False) is None
    return site.code(node, written_out) if is_pure and is_constant(node) else None


def _only_value(site: Site, variable: ast.Name, at: ast.stmt) -> ast.expr | None:
    """Return what the variable is given, if neither it nor anything that this reads ever changes."""
    stores = [node.id for node in site.everywhere(ast.Name) if not isinstance(node.ctx, ast.Load)]
    stores += parameters(site.function)
    plain = [each for each in site.function.body if isinstance(each, ast.Assign) and bound(each) == [variable.id]]
    if len(plain) != 1 or ast.unparse(plain[0].targets[0]) != variable.id:
        return None
    (value,) = assigned_values(plain, variable.id)
    names = {variable.id, *(node.id for node in ast.walk(value) if isinstance(node, ast.Name))}
    is_changed = any(stores.count(name) > 1 for name in names) or site.is_written_later(value)
    return None if is_changed or definition(site, variable, at) is not value else value
