"""A time-major batch is trimmed row by row, split into windows and padded time-major again."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pad_sequence

OPTIONS = {"sizes": "padded"}


class Encoder(nn.Module):
    def __init__(self, window=16):
        super().__init__()
        self.window = window
        self.first, self.second = nn.Conv1d(5, 6, 3, 2, 1), nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, features, lengths):
        clips = [features[:n, row] for row, n in enumerate(lengths.tolist())]
        windows = [window for clip in clips for window in clip.split(self.window)]
        x = pad_sequence(windows).permute(1, 2, 0)
        return self.second(F.relu(self.first(x))).permute(2, 0, 1)


def inputs(lengths, spare=0):
    batch, time = len(lengths), max(max(lengths) + spare, 2)
    return torch.randn(time, batch, 5), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    batch, time = Dim("batch", min=1, max=4), Dim("time", min=2, max=80)
    shapes = ({1: batch, 0: time}, {0: batch})
    return {"mod": Encoder().eval(), "args": inputs([37, 21, 30]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    lengths = [min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]
    return inputs(lengths, rng.choice([0, 0, 5])), {}
