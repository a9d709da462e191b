"""pytorch-crf scores padded tag sequences with the forward algorithm."""

import random

import torch
from torch.export import Dim
from torchcrf import CRF


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crf = CRF(5, batch_first=True)

    def forward(self, emissions, tags, mask):
        return self.crf(emissions, tags, mask, reduction="none")


def make(batch, length):
    lengths = torch.randint(1, length + 1, (batch,)).sort(descending=True).values
    lengths[0] = length
    mask = torch.arange(length) < lengths[:, None]
    return torch.randn(batch, length, 5), torch.randint(5, (batch, length)), mask


def build():
    torch.manual_seed(0)
    mod = Scorer()
    batch = Dim("batch", min=1, max=4)
    length = Dim("length", min=2, max=24)
    return {"mod": mod.eval(), "args": make(3, 6), "kwargs": {}, "dynamic_shapes": ({0: batch, 1: length},) * 3}


def draw(rng: random.Random):
    return make(rng.randint(1, 4), rng.randint(2, 24)), {}
