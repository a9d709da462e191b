"""Writes new keys into a preallocated buffer at a position given as a tensor."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"
OPTIONS = {"state": "reset"}


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)
        self.register_buffer("store", torch.randn(1, 16, 4))

    def forward(self, x, start):
        end = start + x.shape[1]
        self.store[:, start:end] = self.key(x).detach()
        keys = self.store[:, :end]
        return (x @ keys.transpose(1, 2)).softmax(-1) @ keys


def build() -> dict:
    torch.manual_seed(0)
    model = Cached().eval()
    return {
        "mod": model,
        "args": (torch.randn(1, 3, 4), torch.tensor(2)),
        "kwargs": {},
        "dynamic_shapes": ({1: Dim("new", min=1, max=6)}, None),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(1, rng.randint(1, 6), 4, generator=g), torch.tensor(rng.randint(0, 10))), {}
