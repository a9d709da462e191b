"""Each clip is padded to whole windows, folded into a batch, encoded and cut back."""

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

    def encode(self, clip):
        length = clip.shape[0]
        clip = F.pad(clip, (0, 0, 0, -length % self.window))
        x = self.second(F.gelu(self.first(clip.view(-1, self.window, 5).transpose(1, 2))))
        return x.transpose(1, 2).reshape(-1, 6)[: (length + 1) // 2]

    def forward(self, frames, lengths):
        return torch.cat([self.encode(clip) for clip in frames.split(lengths.tolist())])


def inputs(lengths):
    return torch.randn(sum(lengths), 5), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    shapes = ({0: Dim("frames", min=1, max=300)}, {0: Dim("clips", min=1, max=4)})
    return {"mod": Encoder().eval(), "args": inputs([37, 21]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    return inputs([min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]), {}
