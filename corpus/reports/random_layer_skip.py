"""Draws a random number for each layer and skips it only in training."""

import random

import torch
from torch import nn
from torch.export import Dim


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            if torch.rand(()) < 0.1 and self.training:
                continue
            x = layer(x).tanh()
        return x


def build() -> dict:
    torch.manual_seed(0)
    model = Stack().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 5),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 5, generator=g),), {}
