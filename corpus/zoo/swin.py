"""transformers' swin architecture with tiny weights.

Known blockers (model-labelled, and perhaps not all): padding to the window, and a window that shrinks for small images.
"""

import random

import torch
import transformers as T

D = torch.export.Dim.DYNAMIC


def _inputs(rng, b, h, w):
    g = torch.Generator().manual_seed(rng.getrandbits(31))
    return {"pixel_values": torch.randn(b, 3, h, w, generator=g)}


def build() -> dict:
    torch.manual_seed(0)
    model = T.SwinModel(
        T.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    )
    with torch.no_grad():  # unit-scale weights, so that a wrong result shows
        for p in model.parameters():
            if p.dim() > 1:
                p.normal_(0, p[0].numel() ** -0.5)
            else:
                p.add_(0.05 * torch.randn_like(p))
    kwargs = _inputs(random.Random(0), 3, 38, 44)
    shapes = {"pixel_values": {0: D, 2: D, 3: D}}
    return {"mod": model.eval(), "args": (), "kwargs": kwargs, "dynamic_shapes": shapes}


def draw(rng: random.Random) -> tuple[tuple, dict]:
    return (), _inputs(rng, rng.randint(1, 3), rng.randint(20, 56), rng.randint(20, 56))
