"""Gives each picture its own kernel by folding the batch into convolution groups."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Styled(nn.Module):
    def __init__(self):
        super().__init__()
        self.make = nn.Linear(4, 3 * 2 * 9)

    def forward(self, picture, code):
        n = picture.shape[0]
        kernels = self.make(code).reshape(n * 3, 2, 3, 3)
        merged = F.conv2d(picture.reshape(1, n * 2, 6, 6), kernels, padding=1, groups=n)
        return merged.reshape(n, 3, 6, 6)


def build() -> dict:
    torch.manual_seed(0)
    model = Styled().eval()
    batch = Dim("batch", min=1, max=8)
    return {
        "mod": model,
        "args": (torch.randn(3, 2, 6, 6), torch.randn(3, 4)),
        "kwargs": {},
        "dynamic_shapes": ({0: batch}, {0: batch}),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = rng.randint(1, 8)
    return (torch.randn(n, 2, 6, 6, generator=g), torch.randn(n, 4, generator=g)), {}
