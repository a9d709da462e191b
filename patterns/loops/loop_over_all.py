from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import loads, own_nodes
from autofix.patterns.ragged.representation import Rows
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.source.layout import block, lines


class LoopOverAll(Pattern):
    """A loop over the submodules that some token was routed to visits all of them, each under an `if`.

    A loop operator cannot pick a submodule by a traced index, but a loop over all of them unrolls. The loop must
    visit each index at most once, in rising order, as it does after `unique` or `nonzero`.
    """

    name = "loop-over-all"
    rank = 550
    examples = (
        Example(
            """
            def forward(self, x):
                choice = x[:, :3].argmax(1)
                y = torch.zeros_like(x)
                for expert in choice.unique().tolist():
                    rows = torch.where(choice == expert)[0]
                    y[rows] = self.experts[expert](x[rows])
                return y
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
        ),
        Example(
            """
            def forward(self, x, route):
                for step in route.tolist():
                    x = self.experts[step](x)
                return x
            """,
            "torch.randn(5, 4), torch.tensor([2, 0, 0, 1])",
            "(None, {0: n})",
            layers="experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            choice = x[:, :3].argmax(1)
            y = torch.zeros_like(x)
            chosen = choice.unique()
            for expert in range(len(self.experts)):
                if torch.compiler.is_exporting() or (chosen == expert).any():
                    rows = torch.where(choice == expert)[0]
                    y[rows] = self.experts[expert](x[rows])
            return y
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop in own_nodes(site.function.body):
            if not isinstance(loop, ast.For) or not isinstance(loop.target, ast.Name) or loop.orelse:
                continue
            resolver = Resolver(site, loop)
            items = resolver.resolve(loop.iter)
            if not isinstance(items, Rows) or not (resolver.touches_blocker() or site.node is loop):
                continue
            if table := _indexed_table(site, loop):
                _require_rising(site, resolver, items)
                yield _over_all(site, loop, items, resolver, table)


def _indexed_table(site: Site, loop: ast.For) -> ast.expr | None:
    """A container of modules, or a stack of their weights, that the body indexes with the loop's variable."""
    name = ast.unparse(loop.target)
    for node in own_nodes(loop.body):
        if (
            isinstance(node, ast.Subscript)
            and name in {each.id for each in loads(node.slice)}
            and not _uses(node.value, name)
        ):
            is_table = site.facts.is_a(node.value, torch.nn.Module | torch.nn.Parameter)
            if is_table or (site.facts.is_a(node.value, list | tuple) and site.facts.is_a(node, torch.nn.Module)):
                return node.value
    return None


def _uses(node: ast.expr, name: str) -> bool:
    return any(each.id == name for each in loads(node))


def _require_rising(site: Site, resolver: Resolver, items: Rows) -> None:
    for scope in resolver.scopes():
        visited = site.run(f"visited = {items.tensor}", scope)["visited"]
        flat = visited.flatten()
        if visited.is_floating_point() or len(flat) != len(visited) or (flat.diff() <= 0).any() or (flat < 0).any():
            raise Decline("the loop does not visit each index once, in rising order")


def _over_all(site: Site, loop: ast.For, items: Rows, resolver: Resolver, table: ast.expr) -> Edit:
    name, chosen = ast.unparse(loop.target), site.fresh("chosen")
    replace: dict[ast.AST, str] = {}
    for use in loads(loop.body):
        node: ast.AST = use
        rank = site.facts.rank(use) if site.facts.values(use) else items.rank - 1  # f-strings are not observed
        while use.id == name and (site.facts.is_tensor(node) or (node is use and not site.facts.values(use))):
            # The variable is now a plain int, so what unwrapped it goes.
            parent = site.parents[node]
            if isinstance(parent, ast.Subscript) and parent.value is node:
                node = parent
            elif isinstance(parent, ast.Attribute) and parent.attr in ("item", "squeeze") and parent.value is node:
                node = site.parents[parent]
            else:
                break
        if node is not use:
            statement = site.parents[node]
            is_rebinding = isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name
            replace[statement if is_rebinding else node] = "" if is_rebinding else name
        elif use.id == name and rank:
            replace[use] = f"{chosen}.new_full({(1,) * rank}, {name})"
    body = [statement for statement in loop.body if replace.get(statement) != ""]
    guarded = block(f"if ({chosen} == {name}).any()", site.block(body, replace))
    code = lines(f"{chosen} = {items.tensor}", block(f"for {name} in range(len({site.code(table)}))", guarded))
    edit = site.edit(f"the loop visits all of `{ast.unparse(table)}`")
    return resolver.finish(edit.replace_statements(loop, loop, code))
