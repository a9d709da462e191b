"""The whole batch is cropped, and encoded a window at a time along its time axis."""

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

    def forward(self, mel, lengths):
        mel = mel[..., : int(lengths.max())]
        outputs = []
        for start in range(0, mel.size(-1), self.window):
            chunk = mel[..., start : start + self.window]
            outputs.append(self.second(F.gelu(self.first(chunk))))
        x = torch.cat(outputs, dim=-1)
        return x * (torch.arange(x.size(-1)) < ((lengths + 1) // 2)[:, None, None])


def inputs(lengths, spare=0):
    batch, time = len(lengths), max(max(lengths) + spare, 2)
    return torch.randn(batch, 5, time), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    batch, time = Dim("batch", min=1, max=4), Dim("time", min=2, max=80)
    shapes = ({0: batch, 2: time}, {0: batch})
    return {"mod": Encoder().eval(), "args": inputs([37, 21, 30]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    lengths = [min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]
    return inputs(lengths, rng.choice([0, 0, 5])), {}
