"""Reads a parameter through its data attribute."""

import random

import torch
from torch import nn
from torch.export import Dim


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(7, 5))

    def forward(self, x):
        return (x @ self.codes.data.t()).softmax(-1)


def build() -> dict:
    torch.manual_seed(0)
    model = Codebook().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 5),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 5, generator=g),), {}
