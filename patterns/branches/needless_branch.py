from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, always_leaves, jumps
from autofix.analysis.names import bound, loads, own_nodes, same
from autofix.analysis.variables import Variables
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.predicates import Predicates
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Pattern
from autofix.rewrite.site import Scope, Site
from autofix.source.layout import block


class NeedlessBranch(Pattern):
    """A branch that only skips work which would change nothing is always taken under export.

    That covers padding by zero, trimming what is short enough, and running a layer on an empty selection. For padding
    to a multiple, the amount becomes zero where the branch was skipped. Only tests of sizes and of emptiness qualify,
    never of float values, and the skipped side must have left every variable exactly equal on each fuzzed input.
    """

    name = "needless-branch"
    rank = 300
    examples = (
        Example(
            """
            def forward(self, x):
                spare = x.shape[0] % 8
                if spare:
                    x = F.pad(x, (0, 0, 0, 8 - spare))
                return x.sum(1)
            """,
            "torch.randn(11, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                chosen = x[:, 0] > 0
                y = x.clone()
                if chosen.any():
                    y[chosen] = self.linear(x[chosen])
                return y
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 100:
                    x = x.clamp(-99.9, 99.9)
                return x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            spare = x.shape[0] % 8
            if torch.compiler.is_exporting() or spare:
                x = F.pad(x, (0, 0, 0, (8 - spare) % 8))
            return x.sum(1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        branch = blocked_branch(site)
        if not isinstance(branch, ast.If) or branch.orelse or jumps(branch, ast.Break, ast.Continue, ast.Return):
            return
        if always_leaves(branch.body) or not _tests_a_size(site, branch.test):
            return
        skipped = _skipping_scopes(site, branch)
        if next(copy.copy(skipped), None) is None:
            raise Decline("no input skips the branch")
        for replace in _amounts(site, branch):
            body = site.block(branch.body, replace)
            if all(_changes_nothing(site, branch, body, scope) for scope in copy.copy(skipped)):
                edit = site.edit(f"under export, the body of `if {ast.unparse(branch.test)}` always runs")
                edit.watched.append(branch.test)
                test = (
                    site.atom(branch.test)
                    if isinstance(branch.test, ast.IfExp | ast.NamedExpr)
                    else site.code(branch.test)
                )
                yield edit.replace_statements(branch, branch, block(f"if {EXPORTING} or {test}", body))
                return


def _tests_a_size(site: Site, test: ast.expr) -> bool:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _tests_a_size(site, operand)
        case ast.BoolOp(_, parts):
            return all(_tests_a_size(site, part) for part in parts)
        case ast.Compare(left, _, rights):
            return all(site.facts.is_integral(side) for side in (left, *rights)) and not _reduces_values(site, test)
        case ast.Call() if call := site.operation(test, "any"):
            return site.facts.dtype(call.args[0]) == torch.bool and _is_selection(site, call.args[0])
    return site.facts.is_a(test, int) and not site.facts.is_a(test, bool)


def _reduces_values(site: Site, test: ast.expr) -> bool:
    return any(site.operation(node, "max", "min", "amax", "amin") for node in ast.walk(test))


def _is_selection(site: Site, mask: ast.expr) -> bool:
    """A test of integers, or a named mask that the branch then selects with."""
    if isinstance(mask, ast.Compare) and all(map(site.facts.is_integral, (mask.left, *mask.comparators))):
        return True
    body = getattr(site.statement, "body", [])
    return any(same(node, mask) for node in own_nodes(body))


def _skipping_scopes(site: Site, branch: ast.If) -> Iterator[Scope]:
    """Each copy of it starts anew. The model runs only as far as some copy is read."""
    test = f"taken = bool({site.code(branch.test)})"
    scopes = (scope for _, scope in site.scopes_by_case(branch, every_case=True))
    return itertools.tee((scope for scope in scopes if not site.run(test, scope)["taken"]), 1)[0]


def _amounts(site: Site, branch: ast.If) -> Iterator[dict[ast.AST, str]]:
    """The body as it stands, then with one difference of sizes made zero where the branch was skipped."""
    yield {}
    differences = [
        node
        for node in own_nodes(branch.body)
        if isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Sub)
        and site.facts.is_a(node, int)
        and not site.facts.is_static(node)
    ]
    local = set(bound(branch.body))
    named = [
        name
        for name in loads(branch.body)
        if site.facts.is_a(name, int) and site.facts.varies(name) and name.id not in local
    ]
    for text in dict.fromkeys(map(ast.unparse, [*differences, *named])):
        nodes: list[ast.expr] = [node for node in (*differences, *named) if ast.unparse(node) == text]
        first = nodes[0]
        if isinstance(first, ast.BinOp) and site.facts.is_static(first.left):
            yield dict.fromkeys(nodes, f"({site.code(first)}) % {site.atom(first.left)}")
        yield dict.fromkeys(nodes, f"torch.sym_max({site.code(first)}, 0)")
        if not set(map(ast.unparse, loads(branch.test))) & local:
            yield dict.fromkeys(
                nodes, f"torch.sym_ite({Predicates(site).of(branch.test).as_flag()}, {site.code(first)}, 0)"
            )


def _changes_nothing(site: Site, branch: ast.If, body: str, scope: Scope) -> bool:
    effects = effects_of(branch.body, site.facts, Variables(site, branch).tensors)
    if effects.other:
        return False
    live = Liveness(site.function).after[branch]
    try:
        after = site.run(body, scope)
    except Exception:
        return False
    for name in effects.grown:
        if any(not isinstance(item, torch.Tensor) or item.numel() for item in after[name][len(scope[name]) :]):
            return False
    names = [name for name in bound(branch.body) if name in live and name not in effects.grown] + effects.written
    return all(name in scope and _identical(after[name], scope[name]) for name in names)


def _identical(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        same_form = first.shape == second.shape and first.dtype == second.dtype
        return same_form and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, tuple | list) and type(first) is type(second):
        return len(first) == len(second) and all(map(_identical, first, second))
    return type(first) is type(second) and (first is second or bool(first == second))
