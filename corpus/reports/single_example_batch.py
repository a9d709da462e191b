"""An ordinary classifier, exported from an example whose dynamic batch is 1."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.read = nn.Linear(4, 3)

    def forward(self, picture):
        return self.read(self.features(picture).flatten(1))


def build() -> dict:
    torch.manual_seed(0)
    model = Classifier().eval()
    return {
        "mod": model,
        "args": (torch.randn(1, 3, 8, 8),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), 3, 8, 8, generator=g),), {}
