"""Window sizes come from `repeat_interleave`, and the valid frames are packed again."""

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

    def forward(self, frames, lengths):
        counts = (lengths + self.window - 1) // self.window
        clip = torch.repeat_interleave(torch.arange(len(lengths)), counts)
        place = torch.arange(clip.numel()) - (counts.cumsum(0) - counts)[clip]
        sizes = (lengths[clip] - place * self.window).clamp(max=self.window)
        x = pad_sequence(list(frames.split(sizes.tolist())), batch_first=True).transpose(1, 2)
        x = self.second(F.gelu(self.first(x))).transpose(1, 2)
        valid = torch.arange(x.shape[1])[None] < ((sizes + 1) // 2)[:, None]
        return x[valid], clip


def inputs(lengths):
    return torch.randn(sum(lengths), 5), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    shapes = ({0: Dim("frames", min=1, max=300)}, {0: Dim("clips", min=1, max=4)})
    return {"mod": Encoder().eval(), "args": inputs([37, 21]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    return inputs([min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]), {}
