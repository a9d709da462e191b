"""Scores rows under a dataclass of plain settings passed as an argument."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import Dim


@dataclass
class Settings:
    temperature: float
    keep: int


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(5, 6)

    def forward(self, rows, settings):
        return (self.score(rows) / settings.temperature).softmax(-1)[:, : settings.keep]


def build() -> dict:
    torch.manual_seed(0)
    model = Scorer().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 5), Settings(2.0, 3)),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)}, None),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 5, generator=g), Settings(2.0, 3)), {}
