from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn
from torch.nn import functional

from autofix.analysis.names import argument
from autofix.patterns.operators import runtime
from autofix.patterns.operators.layers import calls_layer, is_blocked, spell_layers
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site

_KINDS = [(kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)]
_LAYERS = (nn.MaxPool1d, *(getattr(nn, f"Adaptive{kind.title()}Pool{rank}d") for kind, rank in _KINDS))


class DynamicPooling(Pattern):
    """Pooling that pins its length, its kernel or its output size is spelled out under export.

    `max_pool1d` runs as `max_pool2d`, a dynamic kernel gathers its windows, and adaptive pooling uses masks. It covers
    the functions, the layers, and layers inside an `nn.Sequential`. Eager mode calls torch's own.

    Why it is right: each form reduces the same windows as the operator does.
    """

    name = "dynamic-pooling"
    rank = 156
    kinds = (Kind.GUARD, Kind.DATA, Kind.TARGET)
    examples = (
        Example(
            """
            def forward(self, x):
                return self.stem(x)
            """,
            "torch.randn(2, 4, 9)",
            "({2: torch.export.Dim('t', min=6, max=64)},)",
            layers="stem=nn.Sequential(nn.Conv1d(4, 2, 1), nn.MaxPool1d(3, 2, 1))",
        ),
        Example(
            """
            def forward(self, x):
                peak = F.max_pool1d(x, x.shape[2])
                kept = x[:, :, (x[0, 0] > 0) | (torch.arange(x.shape[2]) == 0)]
                return peak, F.avg_pool2d(x, (2, x.shape[2])), F.adaptive_avg_pool1d(kept, 3)
            """,
            "torch.randn(2, 4, 9)",
            "({2: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return F.max_pool1d(x, 2)
            """,
            "torch.randn(2, 4, 9)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _spelled_out(self.stem, _pooled)(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        calls, edit = site.everywhere(ast.Call), site.edit("pooling is spelled out under export")
        layers = [call for call in calls if calls_layer(site, call, _LAYERS, runtime._pooled)]
        forms = {call: form for call in calls if call.args and (form := _form(site, call))}
        if any(is_blocked(site, call) for call in layers):
            yield spell_layers(site, edit, layers, _LAYERS, runtime._pooled)
        elif blocked := [forms[call][0] for call in forms if is_blocked(site, call)]:
            for call, (helper, first_argument) in forms.items():
                if helper in blocked:
                    edit.replace(call.func, helper).insert_at(call.args[0], first_argument)
            yield edit


def _form(site: Site, call: ast.Call) -> tuple[str, str] | None:
    """The helper, and what it takes before the call's own arguments."""
    mode, size = argument(call, 3, "mode"), argument(call, 1, "size")
    if site.calls(call, functional.interpolate) and size and getattr(mode, "value", None) == "area":
        return site.helper(runtime._area), ""
    for kind, rank in _KINDS:
        if site.calls(call, getattr(functional, name := f"adaptive_{kind}_pool{rank}d")):
            return site.helper(runtime._adaptive_pool), f'"{name}", '
        kernel = argument(call, 1, "kernel_size")
        if kernel and site.calls(call, getattr(functional, f"{kind}_pool{rank}d")) and not site.facts.is_static(kernel):
            return site.helper(runtime._window_max if kind == "max" else runtime._window_mean), f"{rank}, "
    return (site.helper(runtime._max_pool1d), "") if site.calls(call, functional.max_pool1d) else None
