"""A causal filter keeps its last samples in a buffer, and is quiet for its first three chunks."""

import random

import torch
from torch import nn
from torch.export import Dim


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3)
        self.register_buffer("tail", torch.zeros(1, 2, 2))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, chunk):
        x = torch.cat([self.tail, chunk], -1)
        self.tail.copy_(x[..., -2:])
        self.calls += 1
        y = self.conv(x)
        if self.calls <= 3:
            y = y * 0.1
        return y


def build():
    torch.manual_seed(0)
    return {
        "mod": Filter().eval(),
        "args": (torch.randn(1, 2, 8),),
        "kwargs": {},
        "dynamic_shapes": ({2: Dim("samples", min=2, max=64)},),
    }


def stream(rng: random.Random):
    return [((torch.randn(1, 2, rng.randint(2, 64)),), {}) for _ in range(rng.randint(2, 9))]
