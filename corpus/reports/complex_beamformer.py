"""Mixes microphones with one complex matrix for each frequency."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Beamformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixing = nn.Parameter(torch.randn(9, 2, 3, 2))

    def forward(self, block):
        bins = torch.fft.rfft(block, dim=1)
        mixed = (torch.view_as_complex(self.mixing) @ bins.unsqueeze(-1)).squeeze(-1)
        return torch.fft.irfft(mixed, n=16, dim=1)


def build() -> dict:
    torch.manual_seed(0)
    model = Beamformer().eval()
    return {
        "mod": model,
        "args": (torch.randn(2, 16, 3),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 16, 3, generator=g),), {}
