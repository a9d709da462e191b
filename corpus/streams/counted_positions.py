"""Frames get a position signal that goes on from the previous call, counted in a Python integer."""

import random

import torch
from torch import nn
from torch.export import Dim


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.offset = 0

    def forward(self, frames):
        positions = torch.arange(frames.shape[0]) + self.offset
        self.offset += frames.shape[0]
        return self.project(frames) + torch.sin(positions[:, None] / 10)


def build():
    torch.manual_seed(0)
    return {
        "mod": Positions().eval(),
        "args": (torch.randn(5, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("frames", min=2, max=32)},),
    }


def stream(rng: random.Random):
    return [((torch.randn(rng.randint(2, 32), 4),), {}) for _ in range(rng.randint(2, 9))]
