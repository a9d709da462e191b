"""Exports one decoding step of distilgpt2, with the library's own cache. As it stands, this script fails."""

import torch
from torch.export import Dim, ShapesCollection
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
with torch.no_grad():
    cache = model(torch.tensor([[464, 2068, 7586]]), use_cache=True).cache

shapes, past = ShapesCollection(), Dim("past", max=1023)
for layer in cache.layers:
    shapes[layer.keys] = shapes[layer.values] = {2: past}
step = {"input_ids": torch.tensor([[21831]]), "cache": cache, "use_cache": True}
torch.onnx.export(model, (), "gpt2_step.onnx", kwargs=step, dynamic_shapes=shapes)
