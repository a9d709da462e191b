"""Overlapping windows come from `unfold`, and those that start past a clip's end are dropped."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

OPTIONS = {"sizes": "padded"}


class Encoder(nn.Module):
    def __init__(self, window=16):
        super().__init__()
        self.window = window
        self.first, self.second = nn.Conv1d(5, 6, 3, 2, 1), nn.Conv1d(6, 6, 3, padding=1)
        self.norm = nn.GroupNorm(2, 6)

    def forward(self, features, lengths):
        features = features[:, : lengths.max()]
        hop = self.window // 2
        count = (features.shape[1] + hop - 1) // hop
        features = F.pad(features, (0, 0, 0, (count + 1) * hop - features.shape[1]))
        windows = features.unfold(1, self.window, hop)
        kept = torch.arange(count)[None] * hop < lengths[:, None]
        x = self.second(F.gelu(self.first(windows[kept])))
        return self.norm(x).mean(-1), kept.sum(1)


def inputs(lengths, spare=0):
    batch, time = len(lengths), max(max(lengths) + spare, 2)
    return torch.randn(batch, time, 5), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    batch, time = Dim("batch", min=1, max=4), Dim("time", min=2, max=80)
    shapes = ({0: batch, 1: time}, {0: batch})
    return {"mod": Encoder().eval(), "args": inputs([37, 21, 30]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    lengths = [min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]
    return inputs(lengths, rng.choice([0, 0, 5])), {}
