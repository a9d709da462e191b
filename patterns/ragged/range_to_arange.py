from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import own_nodes
from autofix.patterns.order import is_repeatable
from autofix.patterns.ragged.list_dtypes import doubts_if_empty
from autofix.patterns.ragged.representation import Items, Range, Reversed
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site, atom


class RangeToArange(Pattern):
    """A `range` that indexes a tensor or becomes one, as in `x[range(n), ids]`, becomes `torch.arange`.

    It may be listed, reversed or held in a variable on the way.

    Why it is right: torch makes the same tensor of the range, for an index too.
    """

    name = "range-to-arange"
    rank = 196
    examples = (
        Example(
            """
            def forward(self, x):
                best = x[range(x.shape[0]), x.argmax(1)]
                return best * torch.tensor(list(range(x.shape[0]))[::-1])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x[tuple(range(x.shape[0] % 3))]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            best = x[torch.arange(x.shape[0], device=x.device), x.argmax(1)]
            return best * (x.shape[0] - 1 - torch.arange(x.shape[0]))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for statement in (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt)):
            resolver, edit = Resolver(site, statement), site.edit("the range becomes `torch.arange`")
            for node in site.header(statement):
                match node:
                    case ast.Subscript(owner, index) if site.facts.is_tensor(owner):
                        is_known = isinstance(owner, ast.Name | ast.Attribute) and is_repeatable(site, owner)
                        for part in getattr(index, "elts", ()) if isinstance(index, ast.Tuple) else [index]:
                            if items := _range(site, resolver, part):
                                edit.replace(part, _arange(site, items, f"{site.atom(owner)}.device" * is_known))
                    case ast.Call(_, [data], keywords) if site.calls(node, torch.tensor, torch.as_tensor):
                        options = {each.arg: site.code(each.value) for each in keywords}
                        if options.keys() <= {"dtype", "device"} and (items := _range(site, resolver, data)):
                            code = _arange(site, items, options.get("device", ""))
                            edit.replace(
                                node, f"{atom(code)}.to(dtype={options['dtype']})" if "dtype" in options else code
                            )
                            edit.doubts += doubts_if_empty(site, node)
            if edit.new_code and resolver.touches_blocker():
                yield resolver.finish(edit)


def _range(site: Site, resolver: Resolver, node: ast.expr) -> Items | None:
    """A tuple is left out, since as an index it has one entry for each axis."""
    if site.facts.is_a(node, list | range) and _is_range(Resolver(site, resolver.consumer).resolve(node)):
        return resolver.resolve(node)
    return None


def _is_range(items: Items | None) -> bool:
    return _is_range(items.inner) if isinstance(items, Reversed) else isinstance(items, Range)


def _arange(site: Site, items: Items, device: str) -> str:
    return items.item(site, f"torch.arange({items.length()}{f', device={device}' * bool(device)})")
