"""A causal convolution keeps its left context in a plain attribute, which starts as None."""

import random

import torch
from torch import nn
from torch.export import Dim


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 4)
        self.context = None

    def forward(self, chunk):
        if self.context is None:
            self.context = chunk[..., :1].repeat(1, 1, 3)
        x = torch.cat([self.context, chunk], -1)
        self.context = x[..., -3:].detach()
        return self.conv(x).tanh()


def build():
    torch.manual_seed(0)
    return {
        "mod": CausalBlock().eval(),
        "args": (torch.randn(1, 3, 6),),
        "kwargs": {},
        "dynamic_shapes": ({2: Dim("frames", min=2, max=32)},),
    }


def stream(rng: random.Random):
    return [((torch.randn(1, 3, rng.randint(2, 32)),), {}) for _ in range(rng.randint(2, 9))]
