from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import list_growth
from autofix.patterns.ragged import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site

_MAKERS = (torch.tensor, torch.as_tensor)


class PassedNumbers(Pattern):
    """A list from `tolist()` that leaves its function stays a tensor under export, until `torch.tensor` takes it.

    On the way it may be returned, passed on, measured or put in another container. The same goes for `list(range(n))`,
    which may also be sliced, indexed and joined to other integers. Any other use stops the export.

    Why it is right: the stand-in holds the same numbers, and raises on every use that it does not define.
    """

    name = "passed-numbers"
    rank = 580
    examples = (
        Example(
            """
            def decode(self, x):
                if x.dim() == 2:
                    return [x.argmax(1).tolist()]

            def forward(self, x):
                return torch.tensor(self.decode(x)[0]) + 1
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def pooled(self, places):
                if self.training:
                    return places
                return [-1] + places[1:][::2]

            def forward(self, x):
                places = list(range(x.shape[0]))
                kept = self.pooled(places)
                return x * len(kept) + kept[-1] - places[0]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def decode(self, x):
                return x.argmax(1).tolist()

            def forward(self, x):
                return torch.tensor(self.decode(x) * 2)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def decode(self, x):
            if x.dim() == 2:
                return [_held_numbers(x.argmax(1))]

        def forward(self, x):
            return _tensor_of(self.decode(x)[0]) + 1
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        stand_in = runtime._held_numbers.__name__
        is_started = any(stand_in in each.helpers for each in site.patches.files.values())
        for call in site.nearby(ast.Call) if site.is_innermost else ():
            if site.frame.within(call) and (ends := _kept_range(site, call)):
                code = f"{site.helper(runtime._held_range, 'parts')}({', '.join(ends)})"
                yield site.edit("the list is a tensor under export").replace(call, code)
            elif is_started and call is site.node and site.calls(call, len) and site.facts.is_a(call.args[0], list):
                edit = site.edit("the list's length is that of its tensor")
                yield edit.replace(call.func, site.helper(runtime._length_of))
            elif (listed := site.operation(call, "tolist")) and site.facts.rank(listed.args[0]) == 1:
                if site.facts.length_varies(call) and len(site.obstacle.frames) > 1 and _leaves(site, call):
                    edit = site.edit("the list stays a tensor under export")
                    yield edit.replace(call, f"{site.helper(runtime._held_numbers)}({site.code(listed.args[0])})")
            elif is_started and site.calls(call, *_MAKERS) and call.args and site.facts.is_a(call.args[0], list):
                yield site.edit("the list's tensor is taken as it is").replace(
                    call.func, site.helper(runtime._tensor_of)
                )


def _kept_range(site: Site, call: ast.Call) -> list[str]:
    """Return the ends of a `list(range(...))` that a variable takes, unless a loop runs over it."""
    match site.parents[call], call.args:
        case ast.Assign([ast.Name(name)]), [inner] if site.calls(call, list) and site.calls(inner, range):
            if not any(isinstance(site.parents[use], ast.For | ast.comprehension) for use in site.reads_of(name)):
                return ["0"] * (len(inner.args) == 1) + [*map(site.code, inner.args)]
    return []


def _leaves(site: Site, call: ast.Call) -> bool:
    """Tell whether the list is returned or appended as it is."""
    holder = site.parents[call]
    while isinstance(holder, ast.List | ast.Tuple | ast.Dict):
        holder = site.parents[holder]
    growth = list_growth(site.parents.get(holder, holder), site.facts)
    return isinstance(holder, ast.Return) or bool(growth and growth[2])
