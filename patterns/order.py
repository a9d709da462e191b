"""Tells whether an expression may be computed ahead of its statement, or more than once."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from autofix.analysis.effects import changed_by, stored_into
from autofix.analysis.purity import definition, first_effect
from autofix.rewrite.pattern import Decline
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent


def require_movable(site: Site, node: ast.expr) -> None:
    """Decline if computing the expression before the rest of its statement could change a value."""
    if earlier := overtaken(site, node):
        raise Decline(
            f"`{ast.unparse(earlier)}` must run before `{ast.unparse(node)}`, since one changes what the other may "
            "read; give it a statement of its own"
        )


def overtaken(site: Site, node: ast.expr) -> ast.expr | None:
    """Return a part of the statement that Python evaluates before the expression, if their order may matter."""
    statement = site.statement_of(node)
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
    is_value = is_assignment and statement.value in site.ancestors(node)  # type: ignore[attr-defined]
    parts = ast.walk(statement.value) if is_value else site.header(statement)  # type: ignore[attr-defined]
    earlier = [each for each in parts if isinstance(each, ast.expr) and extent(each)[1] <= extent(node)[0]]
    # A write in place reaches a variable or an attribute whenever that is looked up.
    computed = [each for each in earlier if not isinstance(each, ast.Name | ast.Attribute | ast.Constant)]
    if found := next((each for each in computed if _writes(site, each) or _writes(site, node)), None):
        return found
    if not (uses := [each for each in earlier if isinstance(each, ast.Attribute | ast.Call)]):
        return None
    used, changed = _attributes(site, node)
    for each in uses:
        its_used, its_changed = _attributes(site, each)
        if used & its_changed or changed & its_used:
            return each
    return None


def is_repeatable(site: Site, node: ast.expr) -> bool:
    """Tell whether evaluating the expression once more gives the same value, and changes nothing."""

    def is_followed(each: ast.AST) -> bool:
        callee = site.facts.resolve(each.func) if isinstance(each, ast.Call) else None
        return isinstance(callee, torch.nn.Module) or bool(definition(callee))

    if first_effect(node, site.facts.resolve, is_followed):
        return False
    if not any(map(is_followed, ast.walk(node))):
        return True
    stores = (place for each in Reach(site).of([node], site.globals) for place in stored_into(each.node))
    return not (_writes(site, node) or _attributes(site, node)[1] or any(isinstance(x, ast.Attribute) for x in stores))


def _writes(site: Site, code: ast.expr) -> bool:
    return any(isinstance(each, ast.NamedExpr) or changed_by(each, site.facts, set()) for each in ast.walk(code))


def _attributes(site: Site, code: ast.expr) -> tuple[set[str], set[str]]:
    """Return the names of the attributes that the code and its callees use, and of those that they change."""
    bodies: Sequence[ast.AST] = [code, *(each.node for each in Reach(site).of([code], site.globals))]
    nodes = [node for body in bodies for node in ast.walk(body)]
    targets = [part for node in nodes for each in changed_by(node, site.facts, set()) for part in ast.walk(each)]
    used, changed = ({each.attr for each in found if isinstance(each, ast.Attribute)} for found in (nodes, targets))
    return used, changed
