from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import loads, own_nodes
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.records import Fields, by_field, dict_fields, list_names
from autofix.patterns.ragged.resolver import starts_empty
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class SeparateLists(Pattern):
    """A dict of lists, or a list of tuples or dicts, that a loop fills becomes one list for each key or field.

    Each can then become a buffer. The dict may be read by constant keys, or by a comprehension over its items or
    values. The items may be counted, or read by `zip(*items)`, by a loop over their fields, or as `items[-1][key]`.
    An item may be the result of a function whose every `return` spells out a tuple of one length, or the same keys.

    Why it is right: every use of the container is one of those, and reads the same items from the separate lists.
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
            if torch.compiler.is_exporting():
                seen_rows.append({"rows": x.tanh()})
                seen_sums.append({"rows": torch.vmap(lambda row: row.sum())(x)})
            else:
                for row in x:
                    seen_rows.append(row.tanh())
                    seen_sums.append(row.sum())
            return {"rows": _joined(seen_rows), "sums": _joined(seen_sums)}
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        blocks = [*(loop for loop, _, _ in blocked_loops(site)), *filter(None, [blocked_branch(site)])]
        filled = {name.id for name in loads(blocks)}
        for start in own_nodes(site.function.body):
            match start:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if name in filled:
                    stores = [node for node in site.everywhere(ast.Name) if node.id == name and node not in loads(node)]
                    table = dict_fields(site, value)
                    if len(stores) == 1 and table and all(ast.unparse(v) in ("[]", "list()") for v in table.values()):
                        yield _by_key(site, start, name, table)
                    elif len(stores) == 1 and starts_empty(start) and (edit := by_field(site, start, name)):
                        yield edit


def _by_key(site: Site, start: ast.stmt, name: str, table: Fields) -> Edit:
    lists = list_names(site, name, table)
    edit = site.edit(f"`{name}` becomes one list for each key")
    for use in site.reads_of(name):
        parent = site.parents[use]
        match parent:
            case ast.Subscript(_, ast.Constant(key), ast.Load()) if key in lists:
                edit.replace(parent, lists[key])
                continue
            case ast.Attribute(_, "items" | "values" as method):
                rounds = [(_key_code(site, table, key), lists[key])[method == "values" :] for key in table]
                if _write_out(site, edit, site.parents[parent], rounds):
                    continue
        raise Decline(f"`{ast.unparse(parent)}` needs the dict itself")
    return edit.replace_statements(start, start, lines(*(f"{each} = []" for each in lists.values())))


def _key_code(site: Site, table: Fields, key: object) -> str:
    """In the quotes that the user chose."""
    holder = site.parents[table[key]]
    written = holder.keys[holder.values.index(table[key])] if isinstance(holder, ast.Dict) else None
    return site.code(written) if written else f'"{key}"'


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
