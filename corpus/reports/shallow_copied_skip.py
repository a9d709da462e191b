"""Keeps a skip connection with copy.copy."""

import copy
import random

import torch
from torch import nn
from torch.export import Dim


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 5)

    def forward(self, x):
        skip = copy.copy(x)
        return self.mix(x).relu() + skip


def build() -> dict:
    torch.manual_seed(0)
    model = Residual().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 5),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 5, generator=g),), {}
