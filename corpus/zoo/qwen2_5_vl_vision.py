"""transformers' qwen2_5_vl_vision architecture with tiny weights.

Known blockers (model-labelled, and perhaps not all): window indices built in a loop over images.
"""

import random

import torch
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

D = torch.export.Dim.DYNAMIC


def _inputs(rng, grids):
    g = torch.Generator().manual_seed(rng.getrandbits(31))
    return {
        "hidden_states": torch.randn(sum(t * h * w for t, h, w in grids), 24, generator=g),
        "grid_thw": torch.tensor(grids),
    }


def build() -> dict:
    torch.manual_seed(0)
    model = Qwen2_5_VisionTransformerPretrainedModel._from_config(
        Qwen2_5_VLVisionConfig(
            depth=2,
            num_heads=2,
            patch_size=2,
            hidden_size=16,
            out_hidden_size=12,
            intermediate_size=24,
            window_size=8,
            fullatt_block_indexes=[1],
        )
    )
    with torch.no_grad():  # unit-scale weights, so that a wrong result shows
        for p in model.parameters():
            if p.dim() > 1:
                p.normal_(0, p[0].numel() ** -0.5)
            else:
                p.add_(0.05 * torch.randn_like(p))
    kwargs = _inputs(random.Random(0), [(1, 4, 6), (1, 6, 2)])
    shapes = {"hidden_states": {0: D}, "grid_thw": {0: D}}
    return {"mod": model.eval(), "args": (), "kwargs": kwargs, "dynamic_shapes": shapes}


def draw(rng: random.Random) -> tuple[tuple, dict]:
    grids = [(rng.choice([1, 1, 2]), 2 * rng.randint(1, 5), 2 * rng.randint(1, 5)) for _ in range(rng.randint(1, 3))]
    return (), _inputs(rng, grids)
