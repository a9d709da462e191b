"""Zeroes the scores below the fourth smallest of each row."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(10, 12)

    def forward(self, x):
        y = self.mix(x)
        floor = y.kthvalue(4, dim=1, keepdim=True).values
        return y * (y >= floor)


def build() -> dict:
    torch.manual_seed(0)
    model = Gate().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 10),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 10, generator=g),), {}
