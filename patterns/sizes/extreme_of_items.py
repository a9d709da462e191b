from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.forms import shared_option
from autofix.patterns.integers.kinds import items_of
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class ExtremeOfItems(Pattern):
    """`min` or `max` of a list or generator of fixed length compares its items in turn, as Python does.

    Export stops at floats from tensors, and lets a NaN among tensors win wherever it stands.

    Why it is right: `max([a, b])` is `max(a, b)`. Other lists must hold floats of one kind, shape and dtype, and each
    replaces the best so far only if it is strictly better. If the result is later written in place, the verdict is
    `inconclusive`, since Python returns the item itself.
    """

    name = "extreme-of-items"
    rank = 170
    kinds = (Kind.DATA, Kind.MISMATCH)
    examples = (
        Example(
            """
            def forward(self, x):
                return x / max(part.norm().item() for part in (x, self.linear(x)))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * max([0.5, x.mean().item()])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * max(x[:, 0].tolist())
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return x / _extreme(max, *(part.norm().item() for part in (x, self.linear(x))))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.everywhere(ast.Call) if site.is_innermost else ():
            if not site.calls(call, min, max) or len(call.args) != 1 or call.keywords or not site.frame.covers(call):
                continue
            (items,), name = call.args, site.code(call.func)
            edit = site.edit(f"`{ast.unparse(call)}` compares its items in turn")
            listed = items.elts if isinstance(items, ast.List | ast.Tuple) else []
            if len(listed) > 1 and not any(isinstance(each, ast.Starred) for each in listed):
                yield edit.replace(call, f"{name}({', '.join(map(site.code, listed))})")
            elif _are_alike_floats(site, items):
                edit.doubts += filter(None, [shared_option(site, call, items_of(site, items))])
                yield edit.replace(call, f"{site.helper(runtime._extreme)}({name}, *{site.atom(items)})")


def _are_alike_floats(site: Site, items: ast.expr) -> bool:
    held = [item for value in site.facts.values(items) for item in value.items]
    held += [value for each in items_of(site, items) for value in site.facts.values(each)]
    is_alike = len({(each.type, each.dtype, each.shape) for each in held}) == 1
    return is_alike and (held[0].dtype.is_floating_point if held[0].is_tensor else held[0].type is float)
