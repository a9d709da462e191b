from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.analysis.names import argument, bound, parameters
from autofix.patterns.failures import has_unbacked_size
from autofix.patterns.integers.signs import definition
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site


class FixedCount(Pattern):
    """`bincount(ids, minlength=n)` whose ids stay below `n` gets the fixed length `n` under export.

    Export otherwise takes the length for data-dependent, and cannot turn the counts into a list. That no id reaches
    `n` is checked at run time, and listed as an assumption unless the ids are places along an axis of at most `n`.

    Why it is right: for ids below `n` the counts are the same, and the program checks that they are.
    """

    name = "fixed-count"
    rank = LAST_RESORT - 2
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x):
                first, second = torch.bincount(x[:, :2].argmax(1), minlength=2).tolist()
                return x * first - second
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, ids):
                return torch.tensor(ids.bincount(minlength=2).tolist())
            """,
            "torch.tensor([0, 1, 5])",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            first, second = _counts(x[:, :2].argmax(1), 2).tolist()
            return x * first - second
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in site.everywhere(ast.Call):
            call = site.operation(node, "bincount")
            least = call and argument(call, 2, "minlength")
            if not call or not least or argument(call, 1, "weights") or not site.facts.is_static(least):
                continue
            test = f"fits = len({site.code(node)}) == {site.atom(least)}"
            if not all(
                site.run(test, scope)["fits"] for _, scope in site.scopes_by_case(site.statement_of(node), True)
            ):
                raise Decline(f"`{ast.unparse(call.args[0])}` can reach `{ast.unparse(least)}`")
            edit = site.edit(f"`{ast.unparse(node)}` gets a fixed length")
            if not _are_places(site, call.args[0], min(value.plain for value in site.facts.values(least))):
                edit.assumptions.append(
                    f"`{ast.unparse(call.args[0])}` stays below `{ast.unparse(least)}`; "
                    "the program raises otherwise (excluded no input)"
                )
            yield edit.replace(node, f"{site.helper(runtime._counts)}({site.code(call.args[0])}, {site.code(least)})")


def _are_places(site: Site, ids: ast.expr, limit: int) -> bool:
    """Tell whether the ids come from `argmax`, `topk` or their kin, along a fixed axis that is no longer than that."""
    if reshaped := site.operation(ids, "flatten", "view", "reshape", "squeeze", "long"):
        return _are_places(site, reshaped.args[0], limit)
    if isinstance(ids, ast.Name):
        binding = [each for each in site.everywhere(ast.stmt) if ids.id in bound(each) and each is not site.function]
        if len(binding) != 1 or ids.id in parameters(site.function) or site.is_written_later(ids):
            return False
        match binding[0]:
            case ast.Assign([ast.Tuple([_, ast.Name(name)])], value) if name == ids.id:
                return _are_places(site, ast.Attribute(value, "indices"), limit)
            case ast.Assign([ast.Name()], value):
                return _are_places(site, value, limit)
        return False
    is_second = isinstance(ids, ast.Attribute) and ids.attr == "indices"
    names = ("max", "min", "topk") if is_second else ("argmax", "argmin")
    call = site.operation(ids.value if is_second else ids, *names)  # type: ignore[attr-defined]
    if call is None:
        return False
    is_topk = ast.unparse(call.func) == "topk"
    given = argument(call, 1 + is_topk, "dim")
    axis = site.facts.constant(given) if given else -1 if is_topk else None
    if axis is None or site.facts.length_varies(call.args[0], axis) or _may_grow(site, call.args[0], axis):
        return False
    return site.facts.always(call.args[0], lambda value: value.shape and value.shape[axis] <= limit)


def _may_grow(site: Site, scores: ast.expr, axis: int) -> bool:
    """Tell whether the data may decide the length of that axis, although it was the same for every input."""
    made = definition(site, scores)
    if call := site.operation(made, "softmax", "log_softmax", "sigmoid", "float"):
        return _may_grow(site, call.args[0], axis)
    is_linear = isinstance(made, ast.Call) and site.facts.always(made.func, lambda value: value.type is nn.Linear)
    is_last = axis in (-1, (site.facts.rank(scores) or 0) - 1)
    return not (is_linear and is_last) and has_unbacked_size(scores, site)
