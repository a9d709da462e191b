"""Finds the variables that may hold a function's closures, also where a helper has put them there."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from autofix.analysis.closures import Closure, closures_by_holder
from autofix.analysis.effects import stored_into
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site, once_per_site


@once_per_site
def held_closures(site: Site) -> dict[str, set[Closure]]:
    """Return, for each variable, the function's own closures that a use of it may run."""
    return closures_by_holder(site.function, _handed_over(site))


def _handed_over(site: Site) -> Iterator[tuple[str, ast.AST]]:
    """Yield each variable in which a function of the model's may keep one of its arguments, with that argument."""
    facts, helpers = site.facts, site.patches.patch(site.source.path).helpers

    def may_hold(value: ast.expr) -> bool:
        return not facts.always(value, lambda x: all(y.is_tensor or y.is_number for y in x.items or [x]))

    for call in (each for each in own_nodes(site.function.body) if isinstance(each, ast.Call)):
        operands = [*filter(may_hold, [*call.args, *(each.value for each in call.keywords)])]
        if not operands or ast.unparse(call.func) in helpers:
            continue
        if callees := [each.node for each in Reach(site).of([call.func], site.globals)]:
            given = [*operands, *([call.func] if isinstance(call.func, ast.Attribute) else [])]
            roots = map(root_name, given if any(any(stored_into(each)) for each in callees) else ())
            statement = site.statement_of(call)
            results = bound(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) and may_hold(call) else []
            yield from itertools.product([*(each.id for each in roots if each), *results], operands)
