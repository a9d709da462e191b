"""transformers' canine architecture with tiny weights.

Known blockers (model-labelled, and perhaps not all): local attention over a Python list of chunks.
"""

import random

import torch
import transformers as T

D = torch.export.Dim.DYNAMIC


def _inputs(rng, b, n):
    g = torch.Generator().manual_seed(rng.getrandbits(31))
    return {"input_ids": torch.randint(5, 60, (b, n), generator=g)}


def build() -> dict:
    torch.manual_seed(0)
    model = T.CanineModel(
        T.CanineConfig(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            num_hash_buckets=64,
            max_position_embeddings=64,
            local_transformer_stride=8,
        )
    )
    with torch.no_grad():  # unit-scale weights, so that a wrong result shows
        for p in model.parameters():
            if p.dim() > 1:
                p.normal_(0, p[0].numel() ** -0.5)
            else:
                p.add_(0.05 * torch.randn_like(p))
    kwargs = _inputs(random.Random(0), 3, 21)
    shapes = {"input_ids": {0: D, 1: D}}
    return {"mod": model.eval(), "args": (), "kwargs": kwargs, "dynamic_shapes": shapes}


def draw(rng: random.Random) -> tuple[tuple, dict]:
    return (), _inputs(rng, rng.randint(1, 4), rng.randint(8, 48))
