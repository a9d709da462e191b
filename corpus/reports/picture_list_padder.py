"""Pads pictures of different sizes to the largest, found through a tensor of sizes."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim


class Collate(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 3, 1)

    def forward(self, pictures):
        largest = torch.stack([torch.as_tensor(p.shape[1:]) for p in pictures]).amax(0)
        padded = [F.pad(p, (0, largest[1] - p.shape[2], 0, largest[0] - p.shape[1])) for p in pictures]
        return self.stem(torch.stack(padded))


def build() -> dict:
    torch.manual_seed(0)
    model = Collate().eval()
    return {
        "mod": model,
        "args": ([torch.randn(2, 5, 7), torch.randn(2, 6, 4)],),
        "kwargs": {},
        "dynamic_shapes": ([{1: Dim(f"h{i}", min=2, max=12), 2: Dim(f"w{i}", min=2, max=12)} for i in range(2)],),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return ([torch.randn(2, rng.randint(2, 12), rng.randint(2, 12), generator=g) for _ in range(2)],), {}
