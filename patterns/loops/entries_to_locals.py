from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.closures import Closure
from autofix.analysis.liveness import jumps
from autofix.analysis.managers import may_catch
from autofix.analysis.names import loads, own_nodes, read
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.record_fields import Fields, table_fields
from autofix.patterns.loops.records import list_names, only_value
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines


class EntriesToLocals(Pattern):
    """A loop that assigns to the entries of a new dict, as to a total for each loss, works on a variable for each.

    A loop operator can then carry them, also where one starts as a Python number. They are stored once it is over.

    Why it is right: until the loop ends, the function uses the dict only by constant keys that it has from the start.
    So nothing else holds it, and nothing can tell when the entries are stored.
    """

    name = "entries-to-locals"
    rank = 107
    examples = (
        Example(
            """
            def forward(self, x):
                seen = {"level": 0.0, "rows": x.shape[0]}
                for row in x:
                    seen["level"] = seen["level"] / 2 + row
                return seen["level"] / seen["rows"]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                totals = {"peak": 0.0, "level": 0.0}
                for row in x:
                    totals["peak"] += row.max() + sum(totals.values())
                return totals
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            seen = {"level": 0.0, "rows": x.shape[0]}
            seen_level = seen["level"]
            if torch.compiler.is_exporting():

                def step(carried, row_2):
                    (seen_level,), (row,) = carried, row_2
                    seen_level = seen_level / 2 + row
                    return (seen_level,), ()

                (seen_level,) = _settled((seen_level,), step((seen_level,), [rows[0] for rows in (x,)])[0])
                (seen_level,), _ = torch._higher_order_ops.scan(step, _fresh((seen_level,)), (x,))
            else:
                for row in x:
                    seen_level = seen_level / 2 + row
            seen["level"] = seen_level
            return seen["level"] / seen["rows"]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, _, _ in blocked_loops(site):
            stores = (x for x in own_nodes(loop.body) if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
            for name in dict.fromkeys(each.value.id for each in stores if isinstance(each.value, ast.Name)):
                start = only_value(site, name)
                table = table_fields(site, start) if start and site.facts.is_a(start, dict) else {}
                if start and table and _is_private(site, loop, name, start, table):
                    yield _as_variables(site, loop, name)


def _entry(site: Site, use: ast.Name) -> tuple[ast.Subscript, object] | None:
    match parent := site.parents[use]:
        case ast.Subscript(owner, ast.Constant(key), ast.Load() | ast.Store()) if owner is use:
            return parent, key
    return None


def _is_private(site: Site, loop: ast.For | ast.While, name: str, start: ast.expr, table: Fields) -> bool:
    """Tell whether the loop is left only at its end, and no code up to there sees the dict as a whole."""
    if site.statement_of(start) not in site.siblings(loop) or jumps(loop.body, ast.Return) or loop.orelse:
        return False
    closures = [each for each in ast.walk(site.function) if isinstance(each, Closure) and each is not site.function]
    early = [each for each in closures if extent(each)[0] < extent(loop)[1]]
    if name in read(early) or any(may_catch(each, site.resolve, Exception) for each in site.ancestors(loop)):
        return False
    entries = (_entry(site, use) for use in site.reads_of(name) if extent(use)[0] < extent(loop)[1])
    return all(each and each[1] in table for each in entries)


def _as_variables(site: Site, loop: ast.For | ast.While, name: str) -> Edit:
    entries = dict(filter(None, (_entry(site, use) for use in loads(loop) if use.id == name)))
    places = {key: site.code(node) for node, key in entries.items()}
    variables = list_names(site, name, places)
    edit = site.edit(f"the entries of `{name}` become variables during the loop")
    edit.insert_before(loop, lines(*(f"{variables[key]} = {place}" for key, place in places.items())))
    for node, key in entries.items():
        edit.replace(node, variables[key])
    return edit.insert_after(loop, lines(*(f"{place} = {variables[key]}" for key, place in places.items())))
