from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.diagnose.obstacle import Kind
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.source.files import FunctionId

_SIZED = {
    "view", "reshape", "expand", "repeat", "narrow", "arange", "zeros", "ones", "full", "empty", "new_zeros",
    "new_ones", "new_full", "new_empty", "topk", "pad", "roll", "select",
}  # fmt: skip


class ExplicitItem(Pattern):
    """A 0-d tensor used as an index, a bound or a size is read with `.clone().item()` inside control flow.

    Within `torch.cond` and `torch.while_loop`, torch does not turn such a tensor into a number by itself, and cannot
    read a number from a view. The value is the same.

    Why it is right: Python reads the same number from the tensor wherever it needs one.
    """

    name = "explicit-item"
    rank = 190
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                if x.sum() > 0:
                    x = x - x[x[:, 0].argmax()]
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x - x[x[:, 0].argmax()]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def if_true(x):
                x = x - x[x[:, 0].argmax().item()]
                return x

            def if_false(x):
                return x

            x = _cond(x.sum() > 0, if_true, if_false, x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        in_operator = any(_is_lowered_block(site, frame.function) for frame in site.obstacle.frames)
        is_view_error = "fake tensor" in site.obstacle.message
        if not site.is_innermost or not (in_operator or is_view_error or _under_lambda(site)):
            return
        replacements: dict[ast.expr, str] = {}
        for node in sorted(site.everywhere(ast.expr), key=lambda node: len(ast.dump(node))):
            if _is_used_as_number(site, node):
                replacements[node] = _read(site, node, replacements)
            elif (call := site.operation(node, "item")) and _is_view(site, call.args[0]):
                replacements[node] = _read(site, call.args[0], replacements)
            elif (call := site.operation(node, "tolist")) and is_view_error and site.facts.rank(call.args[0]) == 1:
                each = site.fresh("number")
                row = site.atom(call.args[0], replacements)
                replacements[node] = f"[{each}.clone().item() for {each} in {row}.unbind()]"
            elif site.calls(node, int, float) and node.args and _is_view(site, node.args[0]):
                replacements[node] = f"{site.code(node.func)}({atom(site.code(node.args[0], replacements))}.clone())"
        if replacements and (
            is_view_error or any(site.frame.covers(node) or site.frame.within(node) for node in replacements)
        ):
            edit = site.edit("numbers are read from tensors explicitly")
            for node, code in replacements.items():
                edit.replace(node, code)
            yield edit


def _is_lowered_block(site: Site, key: FunctionId) -> bool:
    """A nested function that a fix made, or that Dynamo traces, as against a decorator's wrapper."""
    is_new = key not in site.patches.patch(key.path).original.functions
    return ".<locals>." in key.qualname and (is_new or not site.obstacle.sizes)


def _under_lambda(site: Site) -> bool:
    return any(isinstance(node, ast.Lambda) for node in site.ancestors(site.node))


def _is_view(site: Site, node: ast.expr) -> bool:
    return any(value.is_view for value in site.facts.values(node))


def _read(site: Site, node: ast.expr, inner: dict[ast.expr, str]) -> str:
    if not site.facts.is_tensor(node):
        return f"{site.helper(runtime._number)}({site.code(node, inner)})"
    return f"{atom(site.code(node, inner))}{'.clone()' * _is_view(site, node)}.item()"


def _is_used_as_number(site: Site, node: ast.expr) -> bool:
    facts, parent = site.facts, site.parents.get(node)
    # A loop's state may start as a number and go on as a tensor.
    is_scalar = facts.always(node, lambda v: v.type is int or (v.is_tensor and v.shape == () and v.dtype != torch.bool))
    if not is_scalar or not facts.is_integral(node) or facts.is_number(node):
        return False
    holder = site.parents[parent] if isinstance(parent, ast.Tuple | ast.List) else parent
    if isinstance(holder, ast.Slice) or (isinstance(holder, ast.Subscript) and holder.slice in (node, parent)):
        return True
    return isinstance(holder, ast.Call) and ast.unparse(holder.func).rpartition(".")[2] in _SIZED
