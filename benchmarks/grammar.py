"""A Hypothesis grammar of small models that nest branches, loops and Python arithmetic on sizes.

Every statement maps `x`, of shape (rows, 4), to a new `x` of that shape.
"""

import textwrap

from hypothesis import strategies

TEMPLATE = """
import math
import random

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def limit(self, x):
        F.hardtanh(x, -2, 2, inplace=True)

    def forward(self, x):
{body}
        return x


def build():
    torch.manual_seed(0)
    rows = torch.export.Dim("rows", min=1, max=12)
    return {{"mod": Model().eval(), "args": (torch.randn(5, 4),), "kwargs": {{}}, "dynamic_shapes": ({{0: rows}},)}}


def draw(rng):
    return (torch.randn(rng.randint(1, 12), 4) * rng.choice([0.1, 1, 1, 5]) + rng.choice([0, 0, 1, -1]),), {{}}
"""

PLAIN = ["x = self.linear(x)", "x = x * 0.5 + torch.sin(x)", "x = x - 0.5 * x.mean(0)", "x = x.flip(1)", "x = -x"]
PINNED = [
    "x = x / math.sqrt(len(x))",
    "x = x + int(x.shape[0] / 2) * 0.1",
    "x = x * (1 + min(x.shape[0], 4) / 8)",
    "x = x - float(x.detach().sum()) / x.numel()",
    "x = x + 0.1 * round(x.shape[0] / 3)",
    "x = x + x[-3:].mean(0)",
    "x = x.clone()\nx[: len(x) // 2] = 0.25",
    "kept = x[x[:, 0] > 0]\nif len(kept) > 0:\n    x = x - kept.mean(0)",
    "assert not torch.isnan(x).any()",
    "x = x * min(2.0, x.norm() / x[0].norm())",
    "x = x + 0.1 * int(len(x) * 0.7)",
    "x = x.clone()\ntail = x[-3:]\ntail *= 0.5",
    "x = x + torch.tensor([(i * 2654435761**2) % 7 for i in x.argmax(1).tolist()])[:, None]",
    "x = x + x[: 1 if x.shape[0] > 1 else None]",
    "try:\n    assert x.max() < 2\nexcept AssertionError:\n    x = x.tanh()",
    "x = x.clone()\nif x.max() > 2:\n    self.limit(x)",
]
TESTS = [
    "x.sum() > 0", "x[0, 0] < x[-1, 1]", "x[:, 0].mean().item() > x[:, 1].mean().item()", "(x[0] > 0).sum() >= 2",
    "x[0, 2] > 0 and x[0, 3] > 0", "not x[-1, 0] > 0 or x.shape[0] > 9", "x.shape[0] > 6", "len(x) % 2 == 0",
    "x.size(0) == 1", "x.shape[0] > 1",
]  # fmt: skip
COMPOUND = [
    "if {test}:\n{a}",
    "if {test}:\n{a}\nelse:\n{b}",
    "if {test}:\n{a}\nelif x[0, 1] > x[0, 2]:\n{b}",
    "x = self.linear(x) if {test} else x * 0.9",
    "for _ in range(2):\n{a}",
    "for _ in range(x.shape[0] // 4):\n{a}",
    "count{level} = 0\nwhile x[0, 0] < x[0, 3] and count{level} < 3:\n{a}\n    count{level} += 1",
    "for _ in range(3):\n{a}\n    if {test}:\n        break",
    "for _ in range(2):\n    if {test}:\n        continue\n{a}",
    "state, rows = x.new_zeros(4), []\nfor row in x:\n"
    "    state = 0.5 * state + row\n    rows.append(state)\nx = torch.stack(rows)",
    "x = torch.cat([part - part.mean(0) / 2 for part in x.split(3)])",
    "y = x.clone()\nfor t in range(1, len(x)):\n    y[t] += 0.5 * x[t - 1]\nx = y",
]
EARLY_RETURN = "if {test}:\n    return x * 2"


@strategies.composite
def block(draw, level, most):
    parts = []
    for _ in range(draw(strategies.integers(1, most))):
        forms = (
            [PLAIN, PINNED]
            if level == 2
            else [PLAIN, PLAIN, PINNED, COMPOUND]
            if level
            else [COMPOUND, COMPOUND + [EARLY_RETURN] * 3, PINNED]
        )
        form = draw(strategies.sampled_from(draw(strategies.sampled_from(forms))))
        holes = {key: textwrap.indent(draw(block(level + 1, 1)), "    ") for key in "ab" if f"{{{key}}}" in form}
        test = draw(strategies.sampled_from(TESTS)) if "{test}" in form else ""
        parts.append(form.format(test=test, level=level, **holes))
    return "\n".join(parts)


models = block(0, 2).map(lambda body: TEMPLATE.format(body=textwrap.indent(body, " " * 8)))
