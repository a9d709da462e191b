"""A conditional UNet from diffusers, on latents whose sides need not be even."""

import random

import torch
from diffusers import UNet2DConditionModel
from torch.export import Dim


def make(height, width):
    return torch.randn(1, 2, height, width), torch.randint(1000, (1,)), torch.randn(1, 3, 4)


def build():
    torch.manual_seed(0)
    mod = UNet2DConditionModel(
        in_channels=2,
        out_channels=2,
        block_out_channels=(4, 4),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=4,
        attention_head_dim=2,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        mid_block_type=None,
    )
    height = Dim("height", min=4, max=16)
    width = Dim("width", min=4, max=16)
    return {"mod": mod.eval(), "args": make(8, 10), "kwargs": {}, "dynamic_shapes": ({2: height, 3: width}, None, None)}


def draw(rng: random.Random):
    return make(rng.randint(4, 16), rng.randint(4, 16)), {}
