from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument, bound, declared, parameters, read
from autofix.patterns.order import is_repeatable
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.list_uses import holds_numbers
from autofix.patterns.ragged.resolver import starts_empty
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent

_MAKERS = (torch.tensor, torch.as_tensor)


class ListedRows(Pattern):
    """A list of rows for `torch.tensor`, such as boxes, edges or spans, becomes plain lists of numbers for length-loop.

    Rows that the code spells out are put end to end, and `[sources, targets]` gets one tensor for each list.

    Why it is right: `view` and `stack` put each number where `torch.tensor` does, and promote dtypes as it does. A list
    without rows gives a vector, so the data may decide their number only if each use raises on that or cannot tell.
    """

    name = "listed-rows"
    rank = 131
    examples = (
        Example(
            """
            def forward(self, x):
                edges = []
                for node in range(x.shape[0]):
                    if node % 3:
                        edges.append((node, node // 3))
                edges = torch.tensor(edges, dtype=torch.long, device=x.device).view(-1, 2)
                return x[edges[:, 0]] * x[edges[:, 1]]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.tensor([(i, -i) for i in range(x.shape[0]) if x[i, 0] > 0], dtype=torch.long)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            outer = torch.arange(x.shape[0], device=x.device)
            edges = _repeated(outer, (outer, (outer % 3) != 0), (outer // 3, (outer % 3) != 0))
            edges = edges.to(device=x.device, dtype=torch.long).view(-1, 2)
            return x[edges[:, 0]] * x[edges[:, 1]]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for start in site.everywhere(ast.Assign):
            yield from _appended(site, start)
        for rows in (each for each in site.everywhere(ast.ListComp) if site.frame.within(each)):
            yield from _comprehended(site, rows)
        for call in site.everywhere(ast.Call):
            yield from _stacked(site, call)


def _appended(site: Site, start: ast.Assign) -> Iterator[Edit]:
    appends, calls = dict[ast.Attribute, int](), list[ast.Call]()
    for use in _uses(site, start) if starts_empty(start) else []:
        match site.statement_of(use), site.parents[use]:
            case ast.Expr(ast.Call(ast.Attribute(owner, "append") as method, [row])), _ if owner is use:
                appends[method] = _width(site, row)
            case _, ast.Call() as call if site.calls(call, *_MAKERS):
                calls.append(call)
            case _:
                return
    widths = {*appends.values()}
    if len(widths) == 1 and calls and (width := widths.pop()) and _is_in_blocked_loop(site, [*appends]):
        edit = site.edit("the rows are put end to end")
        for method in appends:
            edit.replace(method, f"{site.code(method.value)}.extend")
        for call in calls:
            edit.replace(call, _as_rows(site, call, site.code(call), width))
        yield edit


def _comprehended(site: Site, rows: ast.ListComp) -> Iterator[Edit]:
    parent, width = site.parents[rows], _width(site, rows.elt)
    uses = _uses(site, parent) if isinstance(parent, ast.Assign) else [rows]
    calls = [call for use in uses if isinstance(call := site.parents[use], ast.Call) and site.calls(call, *_MAKERS)]
    if width and calls and len(calls) == len(uses) and all(_hides_rank(site, each) for each in calls):
        edit, item = site.edit("the rows are put end to end"), site.fresh("number")
        numbers = f"{site.code(rows, {rows.elt: item})[:-1]} for {item} in {site.code(rows.elt)}]"
        if uses != [rows]:
            edit.replace(rows, numbers)
        for call in calls:
            edit.replace(call, _as_rows(site, call, site.code(call, {rows: numbers} if uses == [rows] else {}), width))
        yield edit


def _uses(site: Site, start: ast.Assign) -> list[ast.expr]:
    """Return all that reads the list, which a later statement of its block may replace; or nothing if that is open."""
    if [*map(ast.unparse, start.targets)] != bound(start)[:1]:
        return []
    (name,), siblings = bound(start), site.siblings(start)
    stores = {site.statement_of(x) for x in site.everywhere(ast.Name) if x.id == name and bound(x)} - {start}
    ends = [each for each in siblings[siblings.index(start) :] if each in stores and isinstance(each, ast.Assign)][:1]
    if not _is_local(site, name) or name in parameters(site.function) or stores != {*ends}:
        return []
    uses = [each for each in site.reads_of(name) if not any(_follows(each, end) for end in ends)]
    return [*uses] if all(_follows(each, start) and not _is_in_closure(site, each) for each in uses) else []


def _width(site: Site, row: ast.expr) -> int:
    """Return the length of a row whose numbers the code spells out, or 0."""
    entries = row.elts if isinstance(row, ast.List | ast.Tuple) else []
    return len(entries) * all(site.facts.is_number(each) or site.facts.rank(each) == 0 for each in entries)


def _as_rows(site: Site, call: ast.Call, numbers: str, width: int) -> str:
    if _is_reshaped(site, call):
        return numbers
    if _hides_rank(site, call):
        return f"{numbers}.view(-1, {width})"
    return f"{site.helper(runtime._as_rows)}({numbers}, {width})"


def _is_reshaped(site: Site, matrix: ast.AST) -> bool:
    call = site.parents[site.parents[matrix]]
    if not isinstance(call, ast.Call) or getattr(site.parents[matrix], "attr", "") not in ("view", "reshape"):
        return False
    return site.facts.dtype(call) == site.facts.dtype(matrix)


def _hides_rank(site: Site, matrix: ast.AST, is_turned: bool = False) -> bool:
    """Tell whether each use raises on the vector that no rows give, or treats it like a matrix without rows."""
    if any(isinstance(each, ast.Try) for each in site.ancestors(matrix)):
        return False
    match parent := site.parents[matrix]:
        case ast.Attribute(_, name) if name == "numel" or _is_reshaped(site, matrix):
            return True
        case ast.Attribute(_, "T" | "t" | "contiguous" | "long" | "float" as name):
            return _hides_rank(site, parent if name == "T" else site.parents[parent], is_turned != (name in ("T", "t")))
        case ast.Subscript(value, ast.Tuple([ast.Slice(), ast.Constant(column)])) if value is matrix:
            return type(column) is int
        case ast.Subscript(value, ast.Constant(row)) if value is matrix:
            return type(row) is int
        case ast.Assign([ast.Tuple([_, *_] as targets)]):
            return not any(isinstance(each, ast.Starred) for each in targets)
        case ast.Assign([ast.Name(name)]) if parent in site.function.body and _is_local(site, name):
            later = (use for use in site.reads_of(name) if _is_in_closure(site, use) or _follows(use, parent))
            return all(_hides_rank(site, use, is_turned) for use in later)
    return site.calls(parent, len) and not is_turned


def _stacked(site: Site, call: ast.Call) -> Iterator[Edit]:
    """Give each list in `torch.tensor([sources, targets])` its own call."""
    match call.args:
        case [ast.List([_, *_] as rows) | ast.Tuple([_, *_] as rows)] if (
            site.calls(call, *_MAKERS)
            and all(holds_numbers(site, row) and site.facts.length_varies(row) for row in rows)
            and all(x.arg in ("dtype", "device") and is_repeatable(site, x.value) for x in call.keywords)
        ):
            uses = [use for name in read(rows) for use in site.reads_of(name)]
            if site.frame.within(call) or _is_in_blocked_loop(site, uses):
                # Beside float64 tensors, Python's floats keep all their digits.
                is_wide = site.facts.dtype(call) == torch.float64 and not argument(call, 1, "dtype")
                given = [site.code(row) + ", dtype=torch.float64" * is_wide for row in rows]
                parts = ", ".join(site.code(call, {call.args[0]: each}) for each in given)
                yield site.edit("each row becomes a tensor of its own").replace(call, f"torch.stack([{parts}])")


def _is_in_blocked_loop(site: Site, nodes: list[ast.Attribute] | list[ast.Name]) -> bool:
    return any(isinstance(x, ast.For) and site.frame.within(x) for each in nodes for x in site.ancestors(each))


def _is_local(site: Site, name: str) -> bool:
    return name not in declared(site.function.body, ast.Global, ast.Nonlocal)


def _is_in_closure(site: Site, use: ast.Name) -> bool:
    return any(isinstance(x, ast.FunctionDef | ast.Lambda) and x is not site.function for x in site.ancestors(use))


def _follows(use: ast.Name, statement: ast.stmt) -> bool:
    return extent(use)[0] >= extent(statement)[1]
