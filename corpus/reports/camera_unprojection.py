"""Lifts pixels to rays with the inverse of each 3 by 3 camera matrix."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Rays(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 4)

    def forward(self, pixels, camera):
        return self.embed(pixels @ torch.linalg.inv(camera).transpose(1, 2))


def build() -> dict:
    torch.manual_seed(0)
    model = Rays().eval()
    batch = Dim("batch", min=1, max=8)
    return {
        "mod": model,
        "args": (torch.randn(2, 6, 3), 3 * torch.eye(3) + torch.rand(2, 3, 3)),
        "kwargs": {},
        "dynamic_shapes": ({0: batch}, {0: batch}),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = rng.randint(1, 8)
    return (torch.randn(n, 6, 3, generator=g), 3 * torch.eye(3) + torch.rand(n, 3, 3, generator=g)), {}
