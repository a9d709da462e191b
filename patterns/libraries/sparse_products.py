from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

import torch

from autofix.analysis.names import argument
from autofix.patterns.libraries import runtime
from autofix.patterns.libraries.stand_ins import inspections
from autofix.patterns.ragged.consumers import require_no_out
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.readers import functions_in_use, mentions
from autofix.rewrite.site import Site

_PRODUCTS = ("mm", "matmul", "spmm")


class SparseProducts(Pattern):
    """A matrix from `torch.sparse_coo_tensor` stays a list of entries under export, and its products add up rows.

    That covers `torch.sparse.mm`, `mm`, `spmm`, `matmul` and `@` with a dense tensor, `t()`, `coalesce()` and
    `to_dense()`, also in another function. Any other use of the matrix stops the export, or makes the verdict
    `inconclusive`, as `len` and a test of its type do. So does a write to the entries of a matrix that is coalesced.

    Why it is right: the product is defined as the sum, over the entries, of a value times a row of the dense operand.
    `coalesce()` first adds up the entries at each place, since their signs decide what an infinite row gives.
    """

    name = "sparse-products"
    rank = 157
    kinds = (*Pattern.kinds, Kind.TARGET)
    examples = (
        Example(
            """
            def forward(self, x, edges, weights):
                adjacency = torch.sparse_coo_tensor(edges, weights, (x.shape[0], x.shape[0])).coalesce()
                return torch.sparse.mm(adjacency, x) + adjacency.t() @ x
            """,
            "torch.randn(5, 4), torch.tensor([[0, 4, 2], [1, 1, 3]]), torch.rand(3)",
            "({0: n}, {1: m}, {0: m})",
        ),
        Example(
            """
            def forward(self, edges, weights):
                return torch.sparse_coo_tensor(edges, weights, (5, 5)).coalesce().values()
            """,
            "torch.tensor([[0, 4, 2], [1, 1, 3]]), torch.rand(3)",
            "({1: m}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, edges, weights):
            adjacency = _sparse_method(_sparse_matrix(edges, weights, (x.shape[0], x.shape[0])), "coalesce")
            return _sparse_product(adjacency, x) + _sparse_product(_sparse_method(adjacency, "t"), x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        new: dict[ast.AST, str] = {}
        for node in sorted(site.everywhere(ast.expr), key=lambda node: len(ast.dump(node))):
            if code := _on_entries(site, node, new):
                new[node] = code
        if any(site.frame.covers(node) or site.frame.within(node) for node in new):
            edit = site.edit("the sparse matrix stays a list of entries under export")
            edit.doubts += inspections(site, lambda value: value.is_sparse, dict)
            edit.doubts += _shared_entries(site, new)
            yield edit.replace_all(new)


def _shared_entries(site: Site, nodes: Iterable[ast.AST]) -> list[str]:
    """Return a doubt for each operand of a matrix that is written later, if the model calls `coalesce`."""
    made = (node for node in nodes if site.calls(node, torch.sparse_coo_tensor))
    operands = (each for call in made for each in (argument(call, 0, "indices"), argument(call, 1, "values")))
    return [
        f"`{ast.unparse(each)}` is written in place, and `coalesce()` copies it only for two entries or more; clone it"
        for each in operands
        if each and site.is_written_later(each) and any(any(mentions(x, "coalesce")) for x in functions_in_use(site))
    ]


def _on_entries(site: Site, node: ast.expr, new: dict[ast.AST, str]) -> str | None:
    def is_sparse(operand: ast.expr) -> bool:
        return site.facts.always(operand, lambda value: value.is_sparse)

    if site.calls(node, torch.sparse_coo_tensor) and site.facts.rank(node) == 2:
        return site.code(node, {**new, node.func: site.helper(runtime._sparse_matrix)})
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        operands = [node.left, node.right]
    elif site.calls(node, torch.sparse.mm):
        operands = node.args
    elif call := site.operation(node, *_PRODUCTS, "t", "coalesce", "to_dense"):
        operands, name = call.args, ast.unparse(call.func)
        if name not in _PRODUCTS and is_sparse(operands[0]):
            helper = site.helper(runtime._sparse_method, *["coalesce"] * (name == "coalesce"))
            return f'{helper}({site.code(operands[0], new)}, "{name}")'
    else:
        return None
    if len(operands) == 2 and is_sparse(operands[0]) and not is_sparse(operands[1]):
        if isinstance(node, ast.Call):
            require_no_out(node)
        return f"{site.helper(runtime._sparse_product)}({', '.join(site.code(each, new) for each in operands)})"
    return None
