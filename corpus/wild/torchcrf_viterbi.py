"""pytorch-crf finds the best tags of one sentence with the Viterbi algorithm."""

import random

import torch
from torch.export import Dim
from torchcrf import CRF


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crf = CRF(5, batch_first=True)

    def forward(self, emissions):
        return torch.tensor(self.crf.decode(emissions)[0])


def make(length):
    return (torch.randn(1, length, 5),)


def build():
    torch.manual_seed(0)
    mod = Tagger()
    length = Dim("length", min=2, max=24)
    return {"mod": mod.eval(), "args": make(6), "kwargs": {}, "dynamic_shapes": ({1: length},)}


def draw(rng: random.Random):
    return make(rng.randint(2, 24)), {}
