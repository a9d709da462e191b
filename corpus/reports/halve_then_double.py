"""Halves a map, doubles it again and adds the original."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        coarse = self.mix(F.interpolate(x, scale_factor=0.5, mode="bilinear"))
        return x - F.interpolate(coarse, scale_factor=2.0, mode="bilinear")


def build() -> dict:
    torch.manual_seed(0)
    model = Pyramid().eval()
    side = Dim("side", min=8, max=32)
    return {
        "mod": model,
        "args": (torch.randn(1, 2, 12, 12),),
        "kwargs": {},
        "dynamic_shapes": ({2: side, 3: side},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = 2 * rng.randint(4, 16)
    return (torch.randn(1, 2, n, n, generator=g),), {}
