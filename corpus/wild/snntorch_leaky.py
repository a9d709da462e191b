"""A leaky integrate-and-fire layer from snnTorch, stepped over time as its tutorials do."""

import random

import snntorch
import torch
from torch.export import Dim


class Spiking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 6)
        self.lif = snntorch.Leaky(beta=0.9, threshold=0.5)

    def forward(self, x):
        mem = self.lif.reset_mem()
        spikes = []
        for step in range(x.size(0)):
            spike, mem = self.lif(self.fc(x[step]), mem)
            spikes.append(spike)
        return torch.stack(spikes), mem


def make(batch, length):
    return (torch.randn(length, batch, 4),)


def build():
    torch.manual_seed(0)
    mod = Spiking()
    batch = Dim("batch", min=1, max=4)
    length = Dim("length", min=2, max=24)
    return {"mod": mod.eval(), "args": make(3, 5), "kwargs": {}, "dynamic_shapes": ({0: length, 1: batch},)}


def draw(rng: random.Random):
    return make(rng.randint(1, 4), rng.randint(2, 24)), {}
