"""Finds what a branch changes through a variable of its own, in an object from before the branch."""

from __future__ import annotations

import ast
from typing import Any

import torch

from autofix.analysis.effects import CONTAINER_CHANGES, CONTAINERS
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import probed_module, reachable


def changed_through_variable(site: Site, branch: ast.If, outcome: bool, code: list[ast.stmt], known: set[str]) -> str:
    """Return the way to such an object, as `row` after `row = table[key]`. The test is forced, so the code runs.

    `known` are the variables whose changes the caller hands back.
    """
    made, before, found = {*bound(code)} - known, dict[int, Any](), list[str]()
    owners = [each for each in map(_owner, own_nodes(code)) if each and getattr(root_name(each), "id", "") in made]
    if not owners:
        return ""

    def change(node: Any, value: Any) -> Any:
        if node is branch:
            before.update((id(each), each) for each in reachable(value[1]))
        elif isinstance(node, ast.AugAssign):
            name = ast.unparse(node.target)
            found.extend([name] * (isinstance(held := value[1].get(name), CONTAINERS) and id(held) in before))
        elif node is not branch.test and id(value) in before and not torch.is_tensor(value):
            found.append(ast.unparse(node))
        return outcome if node is branch.test else value

    # The target of `+=` cannot be passed through a call, so the variables before its statement are read.
    nodes = [site.parents[each] if isinstance(site.parents[each], ast.AugAssign) else each for each in owners]
    module = probed_module(site.suite, site.patches, {site.outer_key: [branch, branch.test, *nodes]}, change)
    runner = site.suite.reference.runner(module)
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        before.clear()
        runner(case.sample)
    return next(iter(found), "")


def _owner(node: ast.AST) -> ast.expr | None:
    """Return the object that the node may change."""
    match node:
        case ast.Subscript(owner, ctx=ast.Store() | ast.Del()) | ast.Attribute(owner, ctx=ast.Store() | ast.Del()):
            return owner
        case ast.Call(ast.Attribute(owner, method)) if method in CONTAINER_CHANGES:
            return owner
        case ast.Call(ast.Name("setattr"), [owner, *_]) | ast.AugAssign(ast.Name() as owner):
            return owner
    return None
