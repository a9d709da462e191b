"""Branches on the batch size around a custom autograd function that has a symbolic method."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, grad):
        return grad

    @staticmethod
    def symbolic(g, x):
        return g.op("local::Squash", x)


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        y = self.mix(x)
        if torch.tensor(y.shape[0] < 2):
            return y * 0.5
        return Squash.apply(y - y.mean(0))


def build() -> dict:
    torch.manual_seed(0)
    model = Quantised().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.choice([1, rng.randint(1, 8)]), 4, generator=g),), {}
