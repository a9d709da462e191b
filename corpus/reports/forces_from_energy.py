"""Returns an energy and its gradient with respect to the positions."""

import random

import torch
from torch import nn
from torch.export import Dim


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.site = nn.Linear(3, 4)

    def forward(self, positions):
        with torch.enable_grad():
            where = positions.detach().requires_grad_(True)
            energy = (self.site(where).square().sum(-1) + 1).sqrt().sum()
            (slope,) = torch.autograd.grad(energy, where)
        return energy.detach(), -slope


def build() -> dict:
    torch.manual_seed(0)
    model = Potential().eval()
    return {
        "mod": model,
        "args": (torch.randn(5, 3),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("atoms", min=2, max=12)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(2, 12), 3, generator=g),), {}
