"""Holds a scripted submodule that branches on its input."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Limiter(nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        if peak > 1.0:
            x = x / peak
        return x


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.limit = torch.jit.script(Limiter())

    def forward(self, x):
        return self.limit(self.mix(x))


def build() -> dict:
    torch.manual_seed(0)
    model = Outer().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (rng.choice([0.2, 1, 3]) * torch.randn(rng.randint(1, 8), 4, generator=g),), {}
