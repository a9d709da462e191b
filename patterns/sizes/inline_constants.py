from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.diagnose.obstacle import Kind
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site

_MAKERS = (torch.tensor, torch.as_tensor, torch.Tensor, torch.FloatTensor, torch.LongTensor, torch.IntTensor)


class InlineConstants(Pattern):
    """Inside control flow, `x[i] = 0` and `torch.tensor(0.5)` make their number with `full`.

    Both otherwise store a constant tensor in the graph of a branch or loop, which `run_decompositions` cannot handle.
    Values and dtypes are the same.

    Why it is right: `full` with no axes makes the tensor that torch would have made of the number.
    """

    name = "inline-constants"
    rank = 195
    kinds = (Kind.TRACE, Kind.DATA, Kind.GUARD)
    examples = (
        Example(
            """
            def forward(self, x):
                if x.sum() > 0:
                    x = x * torch.tensor(0.5)
                    x[0] = 0
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * torch.tensor([1.0, 2.0, 3.0, 4.0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def if_true(x):
                x = x * torch.full((), 0.5, dtype=torch.get_default_dtype())
                x[0] = x.new_full((), 0)
                return x

            def if_false(x):
                return x

            x = _cond(x.sum() > 0, if_true, if_false, x)
            return x
        """

    def foresee(self, site: Site) -> Iterator[tuple[ast.expr, Kind, str]]:
        lowered = (each for each in site.everywhere(ast.FunctionDef) if site.is_added(each))
        for node in (node for function in lowered for node in ast.walk(function) if isinstance(node, ast.Assign)):
            if isinstance(node.value, ast.Constant) and _made_in_graph(site, node):
                yield node.value, Kind.TRACE, "a constant in a branch or loop cannot be decomposed (FunctionalTensor)"

    def rewrite(self, site: Site) -> Iterator[Edit]:
        is_stored_constant = "FunctionalTensor" in site.obstacle.message
        if not site.is_innermost:
            return
        replacements = {}
        for node in (*site.everywhere(ast.Assign), *site.everywhere(ast.Call)):
            inside = any(isinstance(each, ast.FunctionDef | ast.Lambda) for each in list(site.ancestors(node))[:-1])
            is_blocked = (
                isinstance(node, ast.Call)
                and site.node in (node, *node.args[:1])
                and site.obstacle.kind is not Kind.TRACE
            )
            if (
                is_stored_constant and (inside or site.function is not site.source.functions[site.outer_key])
            ) or is_blocked:
                replacements.update(_made_in_graph(site, node))
        if replacements:
            edit = site.edit("numbers become tensors inside the graph")
            edit.has_sequel = True
            for replaced, code in replacements.items():
                edit.replace(replaced, code)
            yield edit


def _made_in_graph(site: Site, node: ast.AST) -> dict[ast.expr, str]:
    facts = site.facts
    match node:
        case ast.Call(_, [ast.Call(_, bounds) as data]) if site.calls(node, *_MAKERS) and site.calls(data, range):
            device = [ast.unparse(each) for each in node.keywords if each.arg == "device"]
            return {
                node: f"torch.arange({', '.join([*map(site.code, bounds), f'dtype={facts.dtype(node)}', *device])})"
            }
        case ast.Assign([ast.Subscript(owner)], value) if facts.is_tensor(owner) and facts.is_number(value):
            return {value: f"{site.atom(owner)}.new_full((), {site.code(value)})"}
        case ast.Call(function, [data]) if site.calls(node, *_MAKERS) or site.operation(node, "new_tensor"):
            options = {each.arg: site.code(each.value) for each in node.keywords}
            maker = f"{site.atom(function.value)}.new_full" if site.operation(node, "new_tensor") else "torch.full"  # type: ignore[attr-defined]
            if maker == "torch.full" and "dtype" not in options and (dtype := facts.dtype(node)):
                options["dtype"] = "torch.get_default_dtype()" if dtype == torch.float32 else str(dtype)

            def made(item: ast.expr) -> str | None:
                if isinstance(item, ast.List | ast.Tuple):
                    parts = [made(each) for each in item.elts]
                    return f"torch.stack([{', '.join(map(str, parts))}])" if parts and all(parts) else None
                if not facts.is_number(item) and facts.rank(item) != 0:
                    return None
                number = site.code(item) if facts.is_number(item) else f"{site.atom(item)}.clone().item()"
                return f"{maker}({', '.join(['()', number, *(f'{key}={value}' for key, value in options.items())])})"

            is_size = facts.is_number(data) and site.calls(node, *_MAKERS[2:])
            return {node: code} if not facts.is_tensor(data) and not is_size and (code := made(data)) else {}
    return {}
