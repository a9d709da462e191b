from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import bound, same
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
                        yield from _by_place(site, call, items, options["key"])
                case ast.Call(ast.Attribute(ast.Name() as keys, "index"), [ast.Call(pick, [listed], []) as best]):
                    is_fixed = site.facts.is_a(keys, list | tuple) and not site.facts.length_varies(keys)
                    if is_fixed and same(keys, listed) and site.calls(best, min, max):
                        require_plain_lookup(site, keys, "index")
                        edit = site.edit(f"`{ast.unparse(call)}` compares the items as one tensor")
                        yield edit.replace(
                            call, f"{site.helper(runtime._best_place, 'numbers')}({site.code(pick)}, {keys.id})"
                        )


def _by_place(site: Site, call: ast.Call, items: ast.expr, key: ast.expr) -> Iterator[Edit]:
    is_counted = site.calls(items, range) and len(items.args) == 1
    is_fixed = not site.facts.length_varies(items)
    is_listed = is_counted and not is_fixed and getattr(key, "attr", "") == "__getitem__"
    if is_listed or (site.calls(call, sorted) and (is_fixed or not is_counted)) or not (found := _key_of(site, key)):
        return
    require_plain_lookup(site, items, "__getitem__")
    require_movable(site, call)
    is_plain = isinstance(items, ast.Name) or (is_counted and is_repeatable(site, items))
    source, keys = site.code(items) if is_plain else site.fresh("items"), site.fresh("keys")
    listing = f"{keys} = [{found[1]} for {found[0]} in {source}]"
    edit = site.edit(f"the keys of `{ast.unparse(call.func)}` are listed first")
    given = f"list({site.code(items)})" if is_fixed and site.calls(items, range) else site.code(items)
    edit.insert_before(site.statement_of(call), lines("" if is_plain else f"{source} = {given}", listing))
    if is_fixed:
        place = f"{site.helper(runtime._best_place, 'numbers')}({site.code(call.func)}, {keys})"
    else:
        places = source if is_counted else f"range(len({source}))"
        place = site.code(call, {items: places, key: f"{keys}.__getitem__"})
    yield edit.replace(call, place if is_counted else f"{source}[{place}]")


def _key_of(site: Site, key: ast.expr) -> tuple[str, str] | None:
    """Return a name for the item and the code for its key, which stays a tensor where Python only reads one."""
    match key:
        case ast.Lambda(ast.arguments([], [item], None, [], _, None, []), body) if not bound(body):
            match body:
                case ast.Call(ast.Attribute(tensor, "item"), []) if site.facts.is_tensor(tensor):
                    body = tensor
            is_single = site.facts.is_tensor(body) or site.facts.is_number(body)
            return (item.arg, site.code(body)) if is_single and is_repeatable(site, body) else None
        case ast.Name() | ast.Attribute() if is_repeatable(site, ast.Call(key, [], [])):
            return (name := site.fresh("item")), f"{site.code(key)}({name})"
    return None
