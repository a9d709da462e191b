"""Pads a blur kernel to the picture, centres it by rolling, and divides spectra."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Deblur(nn.Module):
    def __init__(self):
        super().__init__()
        self.blur = nn.Parameter(torch.rand(3, 3))

    def forward(self, picture):
        canvas = torch.zeros_like(picture)
        canvas[:, :3, :3].copy_(self.blur)
        response = torch.fft.fftn(canvas.roll((-1, -1), (1, 2)), dim=(1, 2))
        spectrum = torch.fft.fftn(picture, dim=(1, 2)) * response.conj() / (response.abs().square() + 1)
        return torch.fft.ifftn(spectrum, dim=(1, 2)).real


def build() -> dict:
    torch.manual_seed(0)
    model = Deblur().eval()
    return {
        "mod": model,
        "args": (torch.randn(1, 10, 12),),
        "kwargs": {},
        "dynamic_shapes": ({1: Dim("h", min=6, max=20), 2: Dim("w", min=6, max=20)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(1, rng.randint(6, 20), rng.randint(6, 20), generator=g),), {}
