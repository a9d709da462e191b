"""Scores actions under a normal distribution that a policy predicts."""

import random

import torch
from torch import nn
from torch.export import Dim


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 4)

    def forward(self, observation, action):
        centre, spread = self.head(observation).chunk(2, -1)
        belief = torch.distributions.Normal(centre, spread.exp())
        return belief.log_prob(action).sum(-1), belief.entropy()


def build() -> dict:
    torch.manual_seed(0)
    model = Policy().eval()
    batch = Dim("batch", min=1, max=8)
    return {
        "mod": model,
        "args": (torch.randn(3, 5), torch.randn(3, 2)),
        "kwargs": {},
        "dynamic_shapes": ({0: batch}, {0: batch}),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = rng.randint(1, 8)
    return (torch.randn(n, 5, generator=g), torch.randn(n, 2, generator=g)), {}
