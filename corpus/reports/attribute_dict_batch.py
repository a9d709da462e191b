"""Takes its batch as a dict subclass whose entries are read as attributes."""

import random

import torch
from torch import nn


class Record(dict):
    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)


class TripModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(9, 6)
        self.read = nn.Linear(6, 9)

    def forward(self, trip):
        return self.read((self.places(trip.place) * trip.hour[..., None]).mean(1))


def build() -> dict:
    torch.manual_seed(0)
    model = TripModel().eval()
    return {
        "mod": model,
        "args": (Record(place=torch.randint(9, (3, 4)), hour=torch.rand(3, 4)),),
        "kwargs": {},
        "dynamic_shapes": None,
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    return (Record(place=torch.randint(9, (3, 4), generator=g), hour=torch.rand(3, 4, generator=g)),), {}
