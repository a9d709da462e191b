"""A selective state-space recurrence, one time step in each iteration."""

import random

import torch
from torch import nn
from torch.export import Dim

SIZES = (200, 2000)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(-torch.rand(256, 16))
        self.select = nn.Linear(256, 33)

    def forward(self, x):
        step, write, read = self.select(x).split([1, 16, 16], -1)
        state, outputs = x.new_zeros(256, 16), []
        for t in range(x.shape[0]):
            state = (step[t].sigmoid() * self.rate).exp() * state + x[t, :, None] * write[t]
            outputs.append(state @ read[t])
        return torch.stack(outputs)


class ByHand(Recurrence):
    def forward(self, x):
        from torch._higher_order_ops.scan import scan

        def one_step(state, row):
            frame, selected = row
            step, write, read = selected.split([1, 16, 16], -1)
            state = (step.sigmoid() * self.rate).exp() * state + frame[:, None] * write
            return state, state @ read

        return scan(one_step, x.new_zeros(256, 16), (x, self.select(x)))[1]


def sized(n, rng):
    return (torch.randn(n, 256),), {}


def draw(rng):
    return sized(rng.randint(2, 40), rng)


def build(kind=Recurrence):
    torch.manual_seed(0)
    steps = Dim("steps", min=2, max=4000)
    return {"mod": kind().eval(), "args": sized(9, random.Random(0))[0], "dynamic_shapes": ({0: steps},)}
