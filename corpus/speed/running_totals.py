"""A running total within each segment of a packed batch."""

import random

import torch
from torch import nn
from torch.export import Dim

SIZES = (50, 500)


class RunningTotals(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(128, 128)

    def forward(self, rows, counts):
        return torch.cat([self.project(segment).cumsum(0) for segment in rows.split(counts.tolist())])


def sized(n, rng):
    counts = torch.tensor([rng.randint(5, 40) for _ in range(n)])
    return (torch.randn(int(counts.sum()), 128), counts), {}


def draw(rng):
    return sized(rng.randint(2, 12), rng)


def build():
    torch.manual_seed(0)
    shapes = {0: Dim("rows", min=2, max=40000)}, {0: Dim("segments", min=2, max=1000)}
    return {"mod": RunningTotals().eval(), "args": sized(3, random.Random(0))[0], "dynamic_shapes": shapes}
