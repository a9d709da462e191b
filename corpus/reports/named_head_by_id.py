"""Picks a head from a ModuleDict by a name formatted from a tensor."""

import random

import torch
from torch import nn
from torch.export import Dim


class Sites(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({f"site_{i}": nn.Linear(5, 2) for i in range(3)})

    def forward(self, x, site):
        return self.heads[f"site_{site.item()}"](x)


def build() -> dict:
    torch.manual_seed(0)
    model = Sites().eval()
    return {
        "mod": model,
        "args": (torch.randn(3, 5), torch.tensor(1)),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)}, None),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 5, generator=g), torch.tensor(rng.randrange(3))), {}
