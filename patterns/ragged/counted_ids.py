from __future__ import annotations

import ast
import collections
import statistics
from collections.abc import Iterator

from autofix.analysis.names import own_nodes
from autofix.patterns.order import require_movable
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.ids import ids_of, is_iterated, sole_variable
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.ragged.seen_ids import without_repeats
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent

_READERS = (list, tuple, sorted, sum, min, max, len, enumerate)


class CountedIds(Pattern):
    """`Counter`, `dict.fromkeys` and a loop that skips the ids it has seen take the distinct ids from the tensor.

    So do `max(ids, key=ids.count)` and `statistics.mode`. The code may read the counts, but not change them.

    Why it is right: a dict keeps its keys in the order in which they first came, and so does the helper. Like `max` and
    `most_common`, `argmax` and a stable sort put the first of equal counts first.
    """

    name = "counted-ids"
    rank = 107
    examples = (
        Example(
            """
            def forward(self, x):
                label = collections.Counter(x.argmax(1).tolist()).most_common(1)[0][0]
                return x[:, label]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                seen, kept = set(), []
                for token in x.argmax(1).tolist():
                    if token not in seen:
                        seen.add(token)
                        kept.append(token)
                return torch.tensor(kept)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * len(collections.Counter(x[:, 0].tolist()))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            keys, counts = _tally(x.argmax(1).long())
            label = keys[counts.argmax()].item()
            return x[:, label]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in own_nodes(site.function.body):
            if isinstance(node, ast.For):
                yield from without_repeats(site, node)
            elif isinstance(node, ast.Call) and (counted := _counted(site, node)) and site.runs_once(node):
                resolver = Resolver(site, statement := site.statement_of(node))
                if (ids := ids_of(site, resolver, counted)) and resolver.touches_blocker():
                    require_movable(site, node)
                    if isinstance(node.func, ast.Name) and node.keywords:
                        resolver.resolve(node.keywords[0].value.value)  # type: ignore[attr-defined]
                    yield resolver.finish(_Tally(site, node).edit(statement, ids))


def _counted(site: Site, call: ast.Call) -> ast.expr | None:
    """Return the list whose distinct ids the call works on."""
    match call:
        case ast.Call(_, [ast.Name(name) as ids], [ast.keyword("key", ast.Attribute(ast.Name(same), "count"))]):
            return ids if name == same and site.calls(call, min, max) else None
        case ast.Call(ast.Attribute(owner, "fromkeys"), [ids], []):
            return ids if site.resolve(owner) in (dict, collections.OrderedDict) else None
        case ast.Call(_, [ids], []) if site.calls(call, collections.Counter, statistics.mode):
            return ids
    return None


class _Tally:
    """Rewrites the uses of one such call."""

    def __init__(self, site: Site, call: ast.Call) -> None:
        self._site, self._call, self._new = site, call, dict[ast.AST, str]()
        self._keys, self._counts = site.fresh("keys"), site.fresh("counts")
        self._has_counts = site.calls(call, collections.Counter)

    def edit(self, statement: ast.stmt, ids: str) -> Edit:
        site, call = self._site, self._call
        edit = site.edit(f"`{ast.unparse(call)}` reads the tensor that its list came from")
        tally = f"{self._keys}, {self._counts} = {site.helper(runtime._tally)}({ids})"
        if site.calls(call, min, max, statistics.mode):
            return edit.insert_before(statement, tally).replace(call, self._extreme(call))
        name = sole_variable(site, call) if site.parents[call] is statement else None
        for use in sorted(site.reads_of(name) if name else [call], key=extent, reverse=True):
            self._read(use)
        edit.replace_statements(statement, statement, tally) if name else edit.insert_before(statement, tally)
        return edit.replace_all(self._new)

    def _extreme(self, call: ast.Call) -> str:
        return f"{self._keys}[{self._counts}.arg{'min' if self._site.calls(call, min) else 'max'}()].item()"

    def _read(self, use: ast.expr) -> None:
        site, parent, keys, counts = self._site, self._site.parents[use], self._keys, self._counts
        outer = site.parents[parent]
        match parent:
            case ast.Compare(item, [ast.In() | ast.NotIn()], [table]) if table is use and site.facts.is_a(item, int):
                self._new[use] = f"{keys}.tolist()"
            case _ if self._is_listed(use):
                self._new[use] = f"{keys}.tolist()"
            case ast.Attribute(_, "keys") if self._is_listed(outer):
                self._new[outer] = f"{keys}.tolist()"
            case _ if not self._has_counts:
                self._decline(use)
            case ast.Attribute(_, "values") if self._is_listed(outer):
                self._new[outer] = f"{counts}.tolist()"
            case ast.Attribute(_, "items") if isinstance(outer, ast.Call) and is_iterated(site, outer):
                self._new[outer] = f"zip({keys}.tolist(), {counts}.tolist())"
            case ast.Attribute(_, "most_common") if isinstance(outer, ast.Call):
                self._most_common(use, outer)
            case ast.Subscript(owner, key, ast.Load()) if owner is use and site.facts.is_a(key, int):
                self._new[parent] = f"({counts} * ({keys} == ({site.code(key, self._new)}))).sum().item()"
            case ast.Attribute(_, "get") if isinstance(outer, ast.keyword) and self._is_by_count(site.parents[outer]):
                pass
            case ast.Call() if self._is_by_count(parent):
                self._new[parent] = self._extreme(parent)
            case _:
                self._decline(use)

    def _is_listed(self, node: ast.expr) -> bool:
        parent = self._site.parents[node]
        is_read = self._site.calls(parent, *_READERS) and parent.args == [node] and not parent.keywords
        return is_read or is_iterated(self._site, node) or isinstance(parent, ast.Starred)

    def _is_by_count(self, call: ast.AST) -> bool:
        match call:
            case ast.Call(_, [ast.Name(name)], [ast.keyword("key", ast.Attribute(ast.Name(same), "get"))]):
                return name == same and self._site.calls(call, min, max)
        return False

    def _most_common(self, use: ast.expr, call: ast.Call) -> None:
        site, keys, counts = self._site, self._keys, self._counts
        most = "".join(map(ast.unparse, [*call.args, *call.keywords]))
        first = site.parents[call]
        if most and not (most.isdigit() and int(most)):
            self._decline(use)
        elif is_iterated(site, call):
            order = f"{counts}.argsort(descending=True, stable=True){f'[:{most}]' * bool(most)}"
            self._new[call] = f"zip({keys}[{order}].tolist(), {counts}[{order}].tolist())"
        elif isinstance(first, ast.Subscript) and ast.unparse(first.slice) == "0":
            pair, part = [self._extreme(call), f"{counts}.max().item()"], site.parents[first]
            place = ast.unparse(part.slice) if isinstance(part, ast.Subscript) and part.value is first else ""
            self._new |= {part: pair[int(place)]} if place in ("0", "1") else {first: f"({', '.join(pair)})"}
        else:
            self._decline(use)

    def _decline(self, use: ast.expr) -> None:
        code = ast.unparse(self._site.parents[use])
        raise Decline(f"`{code}` needs a dict, and not only its ids and their counts")
