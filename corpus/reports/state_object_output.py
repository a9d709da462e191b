"""Returns its logits together with a state object of its own class."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import Dim


@dataclass
class MixerState:
    tail: torch.Tensor
    total: torch.Tensor


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        y = self.mix(x.transpose(1, 2)).tanh()
        return {"logits": y.transpose(1, 2), "state": MixerState(tail=y[:, :, -1], total=y.sum(2))}


def build() -> dict:
    torch.manual_seed(0)
    model = Mixer().eval()
    return {
        "mod": model,
        "args": (torch.randn(2, 7, 4),),
        "kwargs": {},
        "dynamic_shapes": ({0: Dim("batch", min=1, max=8), 1: Dim("steps", min=3, max=20)},),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (torch.randn(rng.randint(1, 8), rng.randint(3, 20), 4, generator=g),), {}
