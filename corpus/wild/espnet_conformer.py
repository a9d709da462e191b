"""The ESPnet Conformer encoder on a padded batch."""

import random

import torch
from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
from torch.export import Dim


def make(batch, length):
    lengths = torch.randint(8, length + 1, (batch,)).sort(descending=True).values
    lengths[0] = length
    return torch.randn(batch, length, 12), lengths


def build():
    torch.manual_seed(0)
    mod = ConformerEncoder(
        12, output_size=8, attention_heads=2, linear_units=8, num_blocks=1, rel_pos_type="latest", cnn_module_kernel=3
    )
    batch = Dim("batch", min=1, max=4)
    length = Dim("length", min=16, max=64)
    return {"mod": mod.eval(), "args": make(3, 24), "kwargs": {}, "dynamic_shapes": ({0: batch, 1: length}, {0: batch})}


def draw(rng: random.Random):
    return make(rng.randint(1, 4), rng.randint(16, 64)), {}
