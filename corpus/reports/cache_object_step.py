"""One decoding step that takes a key/value cache object and returns a longer one."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import Dim


@dataclass
class Past:
    keys: list
    values: list


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 12)

    def forward(self, token, past):
        q, k, v = self.project(token).chunk(3, -1)
        k, v = torch.cat([past.keys[0], k], 1), torch.cat([past.values[0], v], 1)
        return (q @ k.transpose(1, 2)).softmax(-1) @ v, Past([k], [v])


def build() -> dict:
    torch.manual_seed(0)
    model = Step().eval()
    past = Dim("past", min=1, max=20)
    return {
        "mod": model,
        "args": (torch.randn(2, 1, 4), Past([torch.randn(2, 5, 4)], [torch.randn(2, 5, 4)])),
        "kwargs": {},
        "dynamic_shapes": (None, [[{1: past}], [{1: past}]]),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = rng.randint(1, 20)
    past = Past([torch.randn(2, n, 4, generator=g)], [torch.randn(2, n, 4, generator=g)])
    return (torch.randn(2, 1, 4, generator=g), past), {}
