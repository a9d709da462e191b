from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, own_nodes
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.list_summary import joined_code
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines, probed_module


class OnePiece(Pattern):
    """A list of pieces that another function only concatenates again stays whole under export.

    The list may travel through return values, attributes and dicts. Eager mode keeps the pieces.

    Why it is right: `torch.cat` of the pieces is a copy of the whole, and nothing writes to them in between. Under
    export the list is an object that allows no other use, so any other raises.
    """

    name = "one-piece"
    rank = 175
    examples = (
        Example(
            """
            def encode(self, x, counts):
                return {"images": self.linear(x).split(counts.tolist())}

            def forward(self, x, counts):
                return torch.cat(self.encode(x, counts)["images"]).cumsum(0)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def encode(self, x):
                return {"rows": list(x)}

            def forward(self, x):
                return torch.stack(self.encode(x)["rows"]).sum(0)
            """,
            "torch.randn(3, 2, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def encode(self, x, counts):
            if torch.compiler.is_exporting():
                return {"images": _only_joined(self.linear(x).clone(memory_format=torch.contiguous_format), 0, tuple)}
            else:
                return {"images": self.linear(x).split(counts.tolist())}

        def forward(self, x, counts):
            return torch.cat(self.encode(x, counts)["images"]).cumsum(0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in own_nodes(site.function.body):
            if not isinstance(node, ast.expr) or not _is_list_of_pieces(site, node):
                continue
            statement = site.statement_of(node)
            resolver = Resolver(site, statement)
            items = resolver.resolve(node) if _leaves_the_function(site, node) else None
            if items is None or not resolver.touches_blocker() or any(resolver.snapshots()):
                continue
            rank = max(len(item.shape or ()) for value in site.facts.values(node) for item in value.items)
            axis = next((axis for axis in range(rank) if _is_only_joined(site, node, axis)), None)
            if axis is None:
                raise Decline(f"the pieces of `{ast.unparse(node)}` are used apart")
            if site.is_written_later(node):
                raise Decline(f"a later write in place reaches the pieces of `{ast.unparse(node)}`, and not a copy")
            if whole := joined_code(site, items, resolver, axis):
                kind = "list" if site.facts.is_a(node, list) else "tuple"
                yield _edit(site, node, resolver, f"{site.helper(runtime._only_joined)}({whole}, {axis}, {kind})")


def _is_list_of_pieces(site: Site, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call | ast.ListComp) or not site.facts.is_a(node, list | tuple):
        return False
    holds_tensors = site.facts.always(node, lambda value: all(item.is_tensor for item in value.items))
    return holds_tensors and site.facts.length_varies(node)


def _leaves_the_function(site: Site, node: ast.AST) -> bool:
    holder = next(each for each in list(site.ancestors(node))[1:] if not isinstance(each, ast.Tuple | ast.Dict))
    if isinstance(holder, ast.Assign) and (names := bound(holder)):
        uses = [each for each in site.everywhere(ast.Name) if each.id in names and each.lineno > holder.end_lineno]  # type: ignore[operator]
        return any(isinstance(use.ctx, ast.Load) and _leaves_the_function(site, use) for use in uses)
    return isinstance(holder, ast.Assign | ast.Return | ast.keyword)


def _is_only_joined(site: Site, node: ast.AST, axis: int) -> bool:
    def sealed(_: ast.AST, pieces: Any) -> Any:
        return runtime._only_joined(torch.cat(pieces, axis), axis, type(pieces))

    suite = site.suite
    runner = suite.reference.runner(probed_module(suite, site.patches, {site.outer_key: [node]}, sealed))
    return all(runner(case.sample).error is None for case in suite.observed)


def _edit(site: Site, node: ast.AST, resolver: Resolver, whole: str) -> Edit:
    statement, edit = resolver.consumer, site.edit("under export, the pieces stay one tensor")
    dead = [each for each in resolver.dead_statements() if each in site.siblings(statement)]
    if set(bound(dead)) & Liveness(site.function).after[statement] - set(bound(statement)):
        dead = []
    for each in dead:
        edit.remove(each)
    eager = [site.block([each]) for each in (*dead[::-1], statement)]
    code = lines(block(f"if {EXPORTING}", site.block([statement], {node: whole})), block("else", *eager))
    return edit.replace_statements(statement, statement, code)
