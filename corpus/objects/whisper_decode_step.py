"""One decoding step of Whisper, whose cache holds a self-attention and a cross-attention part."""

import functools
import random

import torch
from torch.export import Dim, ShapesCollection
from transformers import WhisperConfig, WhisperForConditionalGeneration


def make():
    torch.manual_seed(0)
    config = WhisperConfig(
        d_model=16,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        vocab_size=64,
        max_source_positions=6,
        max_target_positions=64,
        decoder_start_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    return WhisperForConditionalGeneration(config).eval()


prefill = functools.cache(make)


def step(batch, past):
    memory = torch.randn(batch, 6, 16)
    with torch.no_grad():
        prompt = torch.randint(64, (batch, past))
        cache = prefill()(encoder_outputs=(memory,), decoder_input_ids=prompt, use_cache=True).cache
    token = torch.randint(64, (batch, 1))
    return {"encoder_outputs": (memory,), "decoder_input_ids": token, "cache": cache, "use_cache": True}


def build():
    model, kwargs = make(), step(2, 5)
    batch, past, shapes = Dim("batch", min=1, max=4), Dim("past", min=2, max=24), ShapesCollection()
    shapes[kwargs["decoder_input_ids"]] = shapes[kwargs["encoder_outputs"][0]] = {0: batch}
    for layer in kwargs["cache"].self_attention_cache.layers:
        shapes[layer.keys] = shapes[layer.values] = {0: batch, 2: past}
    for layer in kwargs["cache"].cross_attention_cache.layers:
        shapes[layer.keys] = shapes[layer.values] = {0: batch}
    return {"mod": model, "args": (), "kwargs": kwargs, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    return (), step(rng.randint(1, 4), rng.randint(2, 24))
