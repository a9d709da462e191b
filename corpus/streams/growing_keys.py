"""Attention over everything seen so far, with the keys and values kept on the module."""

import random

import torch
from torch import nn
from torch.export import Dim

OPTIONS = {"state": "explicit"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)
        self.keys = self.values = None

    def forward(self, tokens):
        q, k, v = self.project(tokens).chunk(3, -1)
        if self.keys is not None:
            k, v = torch.cat([self.keys, k]), torch.cat([self.values, v])
        self.keys, self.values = k, v
        return (q @ k.T).softmax(-1) @ v


def build():
    torch.manual_seed(0)
    return {
        "mod": Attention().eval(),
        "args": (torch.randn(3, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("tokens", min=1, max=8)},),
    }


def stream(rng: random.Random):
    return [((torch.randn(rng.randint(1, 8), 4),), {}) for _ in range(rng.randint(2, 9))]
