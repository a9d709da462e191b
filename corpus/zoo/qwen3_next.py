"""transformers' qwen3_next architecture with tiny weights.

Known blockers (model-labelled, and perhaps not all): a recurrence over chunks of the sequence.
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
    model = T.Qwen3NextModel(
        T.Qwen3NextConfig(
            vocab_size=64,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=8,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
            moe_intermediate_size=8,
            shared_expert_intermediate_size=8,
            num_experts=4,
            num_experts_per_tok=2,
            layer_types=["linear_attention", "full_attention"],
            use_cache=False,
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
    return (), _inputs(rng, rng.randint(1, 3), rng.choice([rng.randint(2, 40), rng.randint(60, 140)]))
