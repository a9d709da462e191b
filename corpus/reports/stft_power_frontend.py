"""Computes a log power spectrogram and projects it."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Frontend(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(9, 4)
        self.register_buffer("window", torch.hann_window(12))

    def forward(self, wave):
        spectrum = torch.stft(wave, 16, hop_length=4, win_length=12, window=self.window, return_complex=True)
        return self.out(spectrum.abs().square().log1p().transpose(1, 2))


def build() -> dict:
    torch.manual_seed(0)
    model = Frontend().eval()
    return {
        "mod": model,
        "args": (torch.randn(2, 100),),
        "kwargs": {},
        "dynamic_shapes": ({1: Dim("samples", min=40, max=300)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(2, rng.randint(40, 300), generator=g),), {}
