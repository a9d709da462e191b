from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from autofix.analysis.names import loads, own_nodes
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.loops.collected import growths_of
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.ragged.number_lists import is_tested
from autofix.patterns.ragged.resolver import starts_empty
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.source.layout import lines


class SeparateLists(Pattern):
    """A dict of lists, or a list of tuples, that a loop fills becomes one list for each key or place.

    Each can then become a buffer. The dict may be read by constant keys, or by a comprehension over its items or
    values. The tuples may be read by `zip(*items)`, by a comprehension that takes one place, or counted.
    """

    name = "separate-lists"
    rank = 107
    examples = (
        Example(
            """
            def forward(self, x):
                seen = {"rows": [], "sums": []}
                for row in x:
                    seen["rows"].append(row.tanh())
                    seen["sums"].append(row.sum())
                return {key: torch.stack(items) for key, items in seen.items()}
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                steps = []
                for row in x:
                    steps.append((row.tanh(), row.sum()))
                rows, sums = zip(*steps)
                return torch.stack(rows) * torch.stack(sums)[:, None], torch.stack([step[0] for step in steps])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                seen = {"rows": []}
                for row in x:
                    seen["rows"].append(row.tanh())
                return seen
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            seen_rows = []
            seen_sums = []

            def step(index, x, seen_rows, seen_sums):
                row = x[index]
                seen_rows.append(row.tanh())
                seen_sums.append(row.sum())
                return ()

            _collect(
                step,
                (),
                fixed=(x,),
                count=x.shape[0],
                lists=(seen_rows, seen_sums),
                dims=(None, None),
                entered=True,
            )
            return {"rows": _joined(seen_rows), "sums": _joined(seen_sums)}
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        blocks = [*(loop for loop, _, _ in blocked_loops(site)), *filter(None, [blocked_branch(site)])]
        filled = {name.id for name in loads(blocks)}
        for start in own_nodes(site.function.body):
            match start:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if name in filled:
                    stores = [node for node in site.everywhere(ast.Name) if node.id == name and node not in loads(node)]
                    if len(stores) == 1 and isinstance(value, ast.Dict) and _holds_empty_lists(value):
                        yield _by_key(site, start, name, value)
                    elif len(stores) == 1 and starts_empty(start) and (width := _tuple_width(site, name)):
                        yield _by_place(site, start, name, width)


def _holds_empty_lists(table: ast.Dict) -> bool:
    has_plain_keys = all(isinstance(key, ast.Constant) for key in table.keys)
    return bool(table.keys) and has_plain_keys and all(ast.unparse(value) == "[]" for value in table.values)


def _tuple_width(site: Site, name: str) -> int | None:
    """Tuples of whole numbers need no help: they become the rows of one tensor."""
    items = [operand if is_single else None for _, operand, is_single in growths_of(site, name, site.function.body)]
    tuples = [each for each in items if isinstance(each, ast.Tuple)]
    parts = [part for each in tuples for part in each.elts]
    is_plain = len(tuples) == len(items) and not any(isinstance(part, ast.Starred) for part in parts)
    widths = {len(each.elts) for each in tuples}
    return widths.pop() if is_plain and len(widths) == 1 and not all(site.facts.is_a(p, int) for p in parts) else None


def _uses(site: Site, name: str) -> list[ast.Name]:
    return [use for use in loads(site.function.body) if use.id == name]


def _by_key(site: Site, start: ast.stmt, name: str, table: ast.Dict) -> Edit:
    keys = {ast.unparse(key): site.code(key) for key in table.keys if key}
    lists = {key: site.fresh(re.sub(r"\W+", "_", f"{name} {key}").strip("_")) for key in keys}
    edit = site.edit(f"`{name}` becomes one list for each key")
    for use in _uses(site, name):
        parent = site.parents[use]
        match parent:
            case ast.Subscript(_, key, ast.Load()) if ast.unparse(key) in lists:
                edit.replace(parent, lists[ast.unparse(key)])
                continue
            case ast.Attribute(_, "items" | "values" as method):
                rounds = [(keys[key], lists[key])[method == "values" :] for key in keys]
                if _write_out(site, edit, site.parents[parent], rounds):
                    continue
        raise Decline(f"`{ast.unparse(parent)}` needs the dict itself")
    return edit.replace_statements(start, start, lines(*(f"{each} = []" for each in lists.values())))


def _write_out(site: Site, edit: Edit, source: ast.expr, rounds: list[tuple[str, ...]]) -> bool:
    """Replace the comprehension over `source` by its items, with this code for its variables in each."""
    generator = site.parents[source]
    whole = site.parents[generator]
    if not isinstance(whole, ast.DictComp | ast.ListComp) or whole.generators != [generator] or generator.ifs:
        return False
    names = [ast.unparse(each) for each in getattr(generator.target, "elts", [generator.target])]
    if len(names) != len(rounds[0]):
        return False
    items = []
    for values in (dict(zip(names, each)) for each in rounds):
        parts = [whole.key, whole.value] if isinstance(whole, ast.DictComp) else [whole.elt]
        replace = {node: values[node.id] for node in loads(parts) if node.id in values}
        items.append(": ".join(site.code(part, replace) for part in parts))
    edit.replace(whole, f"{{{', '.join(items)}}}" if isinstance(whole, ast.DictComp) else f"[{', '.join(items)}]")
    return True


def _by_place(site: Site, start: ast.stmt, name: str, width: int) -> Edit:
    lists = [site.fresh(f"{name}_{place}") for place in range(width)]
    edit, done = site.edit(f"`{name}` becomes one list for each place"), set[ast.AST]()
    for statement, item, _ in growths_of(site, name, site.function.body):
        assert isinstance(item, ast.Tuple)
        appends = (f"{each}.append({site.code(part)})" for each, part in zip(lists, item.elts))
        edit.replace_statements(statement, statement, lines(*appends))
        done |= set(loads(statement)) - set(loads(item))
    for use in (each for each in _uses(site, name) if each not in done):
        parent = site.parents[use]
        whole = site.parents[parent]
        if site.calls(parent, len) or is_tested(site, use):
            edit.replace(use, lists[0])
        elif isinstance(parent, ast.Starred) and site.calls(whole, zip) and len(whole.args) == 1:
            edit.replace(whole, f"({', '.join(f'tuple({each})' for each in lists)},)")
        elif (place := _place_taken(whole, use)) is not None and -width <= place < width:
            edit.replace(whole, f"list({lists[place]})")
        else:
            raise Decline(f"`{ast.unparse(parent)}` needs the tuples themselves")
    return edit.replace_statements(start, start, lines(*(f"{each} = []" for each in lists)))


def _place_taken(whole: ast.AST, source: ast.expr) -> int | None:
    """The 1 of `[item[1] for item in source]` or `[b for a, b in source]`."""
    match whole:
        case ast.ListComp(element, [ast.comprehension(target, items, [])]) if items is source:
            match element, target:
                case ast.Subscript(ast.Name(name), ast.Constant(int(place))), ast.Name(same) if name == same:
                    return place
                case ast.Name(name), ast.Tuple(parts) if list(map(ast.unparse, parts)).count(name) == 1:
                    return list(map(ast.unparse, parts)).index(name)
    return None
