from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import plain_lambda, same
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.lists import runtime
from autofix.patterns.order import is_repeatable, require_movable
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines

_SEQUENCES = list | tuple | range | torch.Tensor | torch.nn.ModuleList


class ListedKeys(Pattern):
    """`min`, `max` or `sorted` with a `key` lists the keys first, and then picks an item by its place.

    In a list of fixed length, `scores.index(max(scores))` finds its place in the same way.

    Why it is right: Python also computes each key once, in order, and keeps the first of the best. A NaN wins only
    if it comes first. The key may change nothing, and export fails unless all keys have one dtype.
    """

    name = "listed-keys"
    rank = 169
    kinds = (Kind.DATA, Kind.GUARD)
    examples = (
        Example(
            """
            def forward(self, x):
                guesses = [self.linear(x * scale) for scale in (-1, 0.5, 2)]
                return max(guesses, key=lambda guess: guess.mean().item())
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return min(x, key=lambda row: row.norm().item())
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return max((x, -x), key=lambda side: (side[0, 0] > 0, side.sum()))
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            guesses = [self.linear(x * scale) for scale in (-1, 0.5, 2)]
            keys = [guess.mean() for guess in guesses]
            return _item_at(guesses, _best_place(max, keys))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call) if site.is_innermost else ():
            options = {each.arg: each.value for each in call.keywords}
            match call:
                case ast.Call(_, [items]) if site.calls(call, min, max, sorted) and {*options} - {"reverse"} == {"key"}:
                    if site.facts.is_a(items, _SEQUENCES) and site.runs_once(call):
                        among = _among_dynamic if site.facts.length_varies(items) else _among_fixed
                        yield from among(site, call, items, options["key"])
                case ast.Call(ast.Attribute(ast.Name() as keys, "index"), [ast.Call(pick, [listed], []) as best]):
                    is_fixed = site.facts.is_a(keys, list | tuple) and not site.facts.length_varies(keys)
                    if is_fixed and same(keys, listed) and site.calls(best, min, max):
                        require_plain_lookup(site, keys, "index")
                        edit = site.edit(f"`{ast.unparse(call)}` compares the items as one tensor")
                        yield edit.replace(
                            call, f"{site.helper(runtime._best_place, 'numbers')}({site.code(pick)}, {keys.id})"
                        )


def _among_fixed(site: Site, call: ast.Call, items: ast.expr, key: ast.expr) -> Iterator[Edit]:
    given = f"list({site.code(items)})" if site.calls(items, range) else site.code(items)
    if not site.calls(call, sorted) and (listed := _keys_first(site, call, given, key)):
        edit, source, keys = listed
        place = f"{site.helper(runtime._best_place, 'numbers')}({site.code(call.func)}, {keys})"
        yield edit.replace(call, place if _is_counted(site, items) else f"{source}[{place}]")


def _among_dynamic(site: Site, call: ast.Call, items: ast.expr, key: ast.expr) -> Iterator[Edit]:
    is_counted = _is_counted(site, items)
    applies = getattr(key, "attr", "") != "__getitem__" if is_counted else not site.calls(call, sorted)
    if applies and (listed := _keys_first(site, call, site.code(items), key)):
        edit, source, keys = listed
        place = site.code(call, {items: source if is_counted else f"range(len({source}))", key: f"{keys}.__getitem__"})
        yield edit.replace(call, place if is_counted else f"{source}[{place}]")


def _is_counted(site: Site, items: ast.expr) -> bool:
    """Tell whether each item is its own place."""
    return site.calls(items, range) and len(items.args) == 1


def _keys_first(site: Site, call: ast.Call, given: str, key: ast.expr) -> tuple[Edit, str, str] | None:
    """Return an edit that lists the keys before the call, with the code for the items and for the keys."""
    if not (found := _key_of(site, key)):
        return None
    require_plain_lookup(site, items := call.args[0], "__getitem__")
    require_movable(site, call)
    is_plain = isinstance(items, ast.Name) or (_is_counted(site, items) and is_repeatable(site, items))
    source, keys = site.code(items) if is_plain else site.fresh("items"), site.fresh("keys")
    listing = lines("" if is_plain else f"{source} = {given}", f"{keys} = [{found[1]} for {found[0]} in {source}]")
    edit = site.edit(f"the keys of `{ast.unparse(call.func)}` are listed first")
    return edit.insert_before(site.statement_of(call), listing), source, keys


def _key_of(site: Site, key: ast.expr) -> tuple[str, str] | None:
    """Return a name for the item and the code for its key, which stays a tensor where Python only reads one."""
    if found := plain_lambda(key, 1):
        [item], body = found
        match body:
            case ast.Call(ast.Attribute(tensor, "item"), []) if site.facts.is_tensor(tensor):
                body = tensor
        is_single = site.facts.is_tensor(body) or site.facts.is_number(body)
        return (item, site.code(body)) if is_single and is_repeatable(site, body) else None
    if isinstance(key, ast.Name | ast.Attribute) and is_repeatable(site, ast.Call(key, [], [])):
        return (name := site.fresh("item")), f"{site.code(key)}({name})"
    return None
