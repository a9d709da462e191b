"""Predicts magnitude and phase for each frame and turns them into a waveform."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class WaveHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 18)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, frames):
        size, angle = self.out(frames).transpose(1, 2).chunk(2, 1)
        spectrum = torch.complex(size.exp() * angle.cos(), size.exp() * angle.sin())
        return torch.istft(spectrum, 16, hop_length=4, window=self.window)


def build() -> dict:
    torch.manual_seed(0)
    model = WaveHead().eval()
    return {
        "mod": model,
        "args": (torch.randn(2, 9, 6),),
        "kwargs": {},
        "dynamic_shapes": ({1: Dim("frames", min=4, max=30)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(2, rng.randint(4, 30), 6, generator=g),), {}
