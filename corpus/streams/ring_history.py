"""Scores are averaged over the last three calls, which a deque holds."""

import collections
import random

import torch
from torch import nn
from torch.export import Dim


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 3)
        self.history = collections.deque(maxlen=3)

    def forward(self, frames):
        self.history.append(self.score(frames).mean(0))
        return torch.stack(list(self.history)).mean(0)


def build():
    torch.manual_seed(0)
    return {
        "mod": Smoother().eval(),
        "args": (torch.randn(5, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("frames", min=2, max=32)},),
    }


def stream(rng: random.Random):
    return [((torch.randn(rng.randint(2, 32), 4),), {}) for _ in range(rng.randint(2, 9))]
