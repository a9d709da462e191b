"""A submodule cuts and pads the windows; attention with a key mask and a mean follow."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pad_sequence

OPTIONS = {"sizes": "padded"}


class Chunker(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, frames, lengths):
        sizes = []
        for length in lengths:
            count = math.ceil(length.item() / self.window)
            sizes += [self.window] * (count - 1) + [length.item() - (count - 1) * self.window]
        pieces = torch.split(frames, sizes)
        return pad_sequence(pieces, batch_first=True), torch.tensor(sizes)


class Encoder(nn.Module):
    def __init__(self, window=16):
        super().__init__()
        self.window = window
        self.first, self.second = nn.Conv1d(5, 6, 3, 2, 1), nn.Conv1d(6, 6, 3, padding=1)
        self.chunker, self.attention = Chunker(window), nn.MultiheadAttention(6, 2, batch_first=True)
        self.positions = nn.Parameter(torch.randn(8, 6))

    def forward(self, frames, lengths):
        x, sizes = self.chunker(frames, lengths)
        x = self.second(F.gelu(self.first(x.transpose(1, 2)))).transpose(1, 2)
        sizes = torch.div(sizes - 1, 2, rounding_mode="floor") + 1
        is_padding = torch.arange(int(sizes.max()))[None] >= sizes[:, None]
        x = x + self.positions[: x.size(1)]
        x = self.attention(x, x, x, key_padding_mask=is_padding, need_weights=False)[0]
        return x.masked_fill(is_padding[..., None], 0).sum(1) / sizes[:, None]


def inputs(lengths):
    return torch.randn(sum(lengths), 5), torch.tensor(lengths)


def build():
    torch.manual_seed(0)
    shapes = ({0: Dim("frames", min=1, max=300)}, {0: Dim("clips", min=1, max=4)})
    return {"mod": Encoder().eval(), "args": inputs([37, 21]), "kwargs": {}, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    top = rng.choice([9, 70])
    return inputs([min(top, rng.choice([1, 16, 17, rng.randint(1, top)])) for _ in range(rng.randint(1, 4))]), {}
