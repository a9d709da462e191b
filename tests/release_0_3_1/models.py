"""The pickles beside this file hold its text, and refuse to load once it changes."""

import torch
from torch import nn


def settle(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([1.0, 2.0, 3.0, 4.0]))

    def forward(self, x):
        if x.sum() > 0:
            x = x * self.scale
        return settle(x), x.sum()


class Positive(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0].softmax(0)


def build():
    rows = torch.export.Dim("n", min=1, max=9)
    return {"mod": Gate().eval(), "args": (torch.ones(5, 4),), "dynamic_shapes": ({0: rows},)}


def draw(rng):
    return (3 * torch.randn(rng.randint(1, 9), 4),), {}
