from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from autofix.analysis.closures import Closure
from autofix.analysis.effects import single_growth
from autofix.analysis.liveness import Liveness, jumps
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.forms import is_tested
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.record_fields import Fields, constants_in, table_fields
from autofix.patterns.loops.records import by_field, list_names, only_value, records_in, start_lists
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class SeparateLists(Pattern):
    """A dict or tuple of lists, or a list of tuples, dicts or dataclasses, becomes one list for each key or field.

    Each list that a loop fills can then become a buffer. The lists may be read by constant keys, or by a loop or
    comprehension over them, and their dict may be returned. The items may be counted, or read by `zip(*items)`, by a
    loop over their fields, as `items[-1][key]`, or in a dict comprehension over their keys. An item may be a variable,
    or the result of a helper.

    Why it is right: every use of the container is one of those, and reads the same items from the separate lists. A
    dict or dataclass is new when it is appended, and no code can replace a field of it. Where the code does not show a
    tuple's length, each reader always runs and does not depend on that length.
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
        for name, start in ((name, value) for name in sorted(filled) if (value := only_value(site, name))):
            if (table := table_fields(site, start)) and all(map(_is_empty_list, table.values())):
                yield _unrolled(site, start, name, table) or _by_key(site, start, name, table)
            elif _is_empty_list(start):
                yield from filter(None, [_for_each_key(site, name) or by_field(site, start, name)])


def _is_empty_list(node: ast.expr) -> bool:
    return ast.unparse(node) in ("[]", "list()")


def _for_each_key(site: Site, name: str) -> Edit | None:
    """Write out each comprehension that reads the list once for each key of its dicts."""
    record, edit, is_changed = records_in(site, name), site.edit(f"`{name}` is read for each key in turn"), False
    if not record or record.is_tuple or record.attributes:
        return None
    for source in (each.generators[0].iter for each in site.everywhere(ast.DictComp)):
        keys: Sequence[object] = ()
        if re.fullmatch(rf"{name}\[(0|-1)\](\.keys\(\))?", ast.unparse(source)):
            is_fixed = record.is_certain and all(_keeps_keys(site, use) for use in site.reads_of(name))
            keys = record.keys if is_fixed else ()
        elif name in read(site.parents[site.parents[source]]):
            keys = constants_in(site, source)
        is_changed |= bool(keys) and _write_out(site, edit, source, [(repr(key),) for key in keys])
    return edit if is_changed else None


def _keeps_keys(site: Site, use: ast.Name) -> bool:
    """Tell whether this use of a list of dicts can neither add a key to an item, nor an item of another kind."""

    def is_read(item: ast.AST) -> bool:
        match site.parents[item]:
            case ast.Subscript(owner, _, ast.Load()) | ast.comprehension(iter=owner):
                return owner is item
            case ast.Attribute(_, method):
                return method in ("get", "items", "keys", "values")
        return False

    match parent := site.parents[use]:
        case ast.Subscript():
            return is_read(parent)
        case ast.For(ast.Name(item)) | ast.comprehension(ast.Name(item)):
            return all(is_read(each) for each in site.everywhere(ast.Name) if each.id == item and not bound(each))
    growth = single_growth(statement := site.statement_of(use), site.facts)
    is_growth = growth is not None and growth[0] is use and statement in own_nodes(site.function.body)
    return is_growth or site.calls(parent, len) or is_tested(site, use)


def _unrolled(site: Site, start: ast.expr, name: str, table: Fields) -> Edit | None:
    """Write out each `for` statement over the dict's keys or items, if no other use of it could add a key."""
    edit, loops = site.edit(f"each loop over `{name}` is written out for each key"), dict[ast.For, list[str]]()
    for loop in site.everywhere(ast.For) if isinstance(start, ast.Dict | ast.DictComp | ast.Call) else ():
        names = [each.id for each in getattr(loop.target, "elts", [loop.target]) if isinstance(each, ast.Name)]
        forms = {name: 1, f"{name}.keys()": 1, f"{name}.items()": 2}
        if forms.get(ast.unparse(loop.iter)) == len(names) == len(bound(loop.target)):
            is_kept = {*names} & {*Liveness(site.function).after[loop], *bound(loop.body)} or loop.orelse
            has_closure = any(isinstance(each, Closure | ast.For) for each in own_nodes(loop.body))
            # A later statement would read the entry anew, after an earlier one has replaced it.
            is_stale = names[1:] and [type(each) for each in loop.body] not in ([ast.Assign], [ast.Expr])
            if is_kept or has_closure or is_stale or jumps(loop.body, ast.Break, ast.Continue, ast.Return):
                return None
            loops[loop] = names

    def has_known_key(use: ast.Name) -> bool:
        around = next((each for each in site.ancestors(use) if each in loops), None)
        match site.parents[use]:
            case ast.Subscript(_, key, ast.Load() | ast.Store()):
                return getattr(key, "value", key) in table or bool(around and ast.unparse(key) == loops[around][0])
        is_last = site.statement_of(use) in jumps(site.function.body, ast.Return) and not around
        return is_last or bool(around and use in ast.walk(around.iter))

    if not loops or not all(map(has_known_key, site.reads_of(name))):
        return None
    for loop, names in loops.items():
        keys = (_key_code(site, table, key) for key in table)
        rounds = (dict(zip(names, (key, f"{name}[{key}]"))) for key in keys)
        blocks = (site.block(loop.body, {x: each[x.id] for x in loads(loop.body) if x.id in each}) for each in rounds)
        edit.replace_statements(loop, loop, lines(*blocks))
    return edit


def _by_key(site: Site, start: ast.expr, name: str, table: Fields) -> Edit:
    lists, is_dict = list_names(site, name, table), isinstance(start, ast.Dict | ast.DictComp | ast.Call)
    edit = site.edit(f"`{name}` becomes one list for each key")
    own = {*own_nodes(site.function.body)}
    for use in site.reads_of(name):
        parent = site.parents[use]
        # A comprehension that is written out copies its item as it is.
        whole = next((each for each in site.ancestors(use) if isinstance(each, ast.DictComp | ast.ListComp)), use)
        is_alone = sum(each.id == name for each in loads(whole)) == 1
        match parent:
            case ast.Subscript(_, ast.Constant(key), ast.Load() | ast.Store() as context) if key in lists:
                if use in own or isinstance(context, ast.Load):
                    edit.replace(parent, lists[key])
                    continue
            case ast.Attribute(_, "items" | "values" as method) if is_dict and is_alone:
                rounds = [(_key_code(site, table, key), lists[key])[method == "values" :] for key in table]
                if _write_out(site, edit, site.parents[parent], rounds):
                    continue
            case ast.Return() if is_dict and use in own:
                edit.replace(use, f"{{{', '.join(f'{_key_code(site, table, key)}: {lists[key]}' for key in table)}}}")
                continue
            case ast.comprehension() if not is_dict and is_alone:
                if _write_out(site, edit, use, [(each,) for each in lists.values()]):
                    continue
        raise Decline(f"`{ast.unparse(parent)}` needs the container itself")
    return start_lists(site, edit, start, lists.values())


def _key_code(site: Site, table: Fields, key: object) -> str:
    """In the quotes that the user chose."""
    holder = site.parents[table[key]]
    written = holder.keys[holder.values.index(table[key])] if isinstance(holder, ast.Dict) else None
    return site.code(written) if written else repr(key)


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
