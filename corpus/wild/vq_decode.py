"""vector-quantize-pytorch turns residual codes back into vectors."""

import random

import torch
from torch.export import Dim
from vector_quantize_pytorch import ResidualVQ


class Decode(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vq = ResidualVQ(dim=8, num_quantizers=2, codebook_size=16)

    def forward(self, codes):
        return self.vq.get_output_from_indices(codes)


def make(batch, length):
    return (torch.randint(16, (batch, length, 2)),)


def build():
    torch.manual_seed(0)
    mod = Decode()
    batch = Dim("batch", min=1, max=4)
    length = Dim("length", min=2, max=32)
    return {"mod": mod.eval(), "args": make(3, 7), "kwargs": {}, "dynamic_shapes": ({0: batch, 1: length},)}


def draw(rng: random.Random):
    return make(rng.randint(1, 4), rng.randint(2, 32)), {}
