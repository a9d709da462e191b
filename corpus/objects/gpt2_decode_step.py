"""One decoding step of GPT-2, with the cache as the library hands it out."""

import functools
import random

import torch
from torch.export import Dim, ShapesCollection
from transformers import GPT2Config, GPT2LMHeadModel


def make():
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=2,
        n_head=2,
        n_embd=16,
        vocab_size=64,
        n_positions=64,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    return GPT2LMHeadModel(config).eval()


prefill = functools.cache(make)


def step(batch, past):
    with torch.no_grad():
        cache = prefill()(torch.randint(64, (batch, past)), use_cache=True).cache
    return {"input_ids": torch.randint(64, (batch, 1)), "cache": cache, "use_cache": True}


def build():
    model, kwargs = make(), step(2, 5)
    batch, past, shapes = Dim("batch", min=1, max=4), Dim("past", min=2, max=24), ShapesCollection()
    shapes[kwargs["input_ids"]] = {0: batch}
    for layer in kwargs["cache"].layers:
        shapes[layer.keys] = shapes[layer.values] = {0: batch, 2: past}
    return {"mod": model, "args": (), "kwargs": kwargs, "dynamic_shapes": shapes}


def draw(rng: random.Random):
    return (), step(rng.randint(1, 4), rng.randint(2, 24))
