from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from torch import nn

from autofix.patterns.operators import runtime_layers as runtime
from autofix.patterns.operators.layers import calls_layer, is_blocked, spell_layers
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site

_FORMS: dict[str, tuple[tuple[type, ...], Any]] = {
    "batch_norm": ((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm), runtime._batch_normed),
    "instance_norm": ((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), runtime._instance_normed),
}
"""For each function of torch, the layers that call it, and their form."""


class PlainNorms(Pattern):
    """Batch and instance normalisation of rows that the data selects are spelled out under export.

    torch's own ask whether the input is empty. It covers the layers, also inside an `nn.Sequential`, and
    `F.batch_norm`. Eager mode calls torch's own, and so does a layer that updates its statistics.

    Why it is right: each form is the documented formula, which gives no entries for none.
    """

    name = "plain-norms"
    rank = 152
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x):
                return self.head(x[x[:, 0] > 0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="head=nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU())",
        ),
        Example(
            """
            def forward(self, x):
                return self.norm(x)[x[:, 0] > 0]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="norm=nn.BatchNorm1d(4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _spelled_out(self.head, _batch_normed)(x[x[:, 0] > 0])
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if (name := site.obstacle.operator) not in _FORMS:
            return
        kinds, form = _FORMS[name]
        # Later calls mostly get the same rows, and each would cost an export.
        later = [call for call in site.everywhere(ast.Call) if call.lineno >= site.statement.lineno]
        layers = [call for call in later if calls_layer(site, call, kinds, form)]
        functions = [call for call in later if name == "batch_norm" and site.calls(call, nn.functional.batch_norm)]
        if any(is_blocked(site, call) for call in (*layers, *functions)):
            edit = site.edit(f"`{name}` is spelled out under export")
            edit.replace_all({call.func: site.helper(runtime._batch_norm) for call in functions})
            yield spell_layers(site, edit, layers, kinds, form)
