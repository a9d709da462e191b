"""Runs torch's own transformer encoder under a causal mask."""

import random

import torch
from torch import nn
from torch.export import Dim


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, history):
        n = history.shape[1]
        future = torch.full((n, n), float("-inf")).triu(1)
        return self.encoder(history, mask=future)


def build() -> dict:
    torch.manual_seed(0)
    model = Forecaster().eval()
    return {
        "mod": model,
        "args": (torch.randn(2, 5, 8),),
        "kwargs": {},
        "dynamic_shapes": ({1: Dim("steps", min=2, max=16)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(2, rng.randint(2, 16), 8, generator=g),), {}
