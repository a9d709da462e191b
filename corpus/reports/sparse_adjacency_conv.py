"""Builds a sparse adjacency matrix from edges and multiplies by it."""

import random

import torch
from torch import nn
from torch.export import Dim

TARGET = "onnx"


class GraphLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 3)

    def forward(self, nodes, edges, strength):
        adjacency = torch.sparse_coo_tensor(edges, strength, (6, 6), check_invariants=True)
        return torch.sparse.mm(adjacency, self.mix(nodes)).relu()


def build() -> dict:
    torch.manual_seed(0)
    model = GraphLayer().eval()
    edges = Dim("edges", min=2, max=30)
    return {
        "mod": model,
        "args": (torch.randn(6, 4), torch.randint(6, (2, 9)), torch.rand(9)),
        "kwargs": {},
        "dynamic_shapes": (None, {1: edges}, {0: edges}),
    }


def draw(rng: random.Random) -> tuple[tuple, dict]:
    g = torch.Generator().manual_seed(rng.getrandbits(32))
    n = rng.randint(2, 30)
    return (torch.randn(6, 4, generator=g), torch.randint(6, (2, n), generator=g), torch.rand(n, generator=g)), {}
