"""Exports whisper-tiny as a first step and a later one, with the library's own cache. As it stands, this fails."""

import torch
from torch.export import Dim, ShapesCollection
from transformers import WhisperForConditionalGeneration

model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
prompt = torch.tensor([[50258, 50259, 50359, 50363]])
first = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": prompt, "use_cache": True}
with torch.no_grad():
    result = model(**first)
torch.onnx.export(model, (), "whisper_first.onnx", kwargs=first)

shapes, past = ShapesCollection(), Dim("past", min=1, max=447)
for layer in result.cache.self_attention_cache.layers:
    shapes[layer.keys] = shapes[layer.values] = {2: past}
memory, token = result.encoder_last_hidden_state, torch.tensor([[440]])
step = {"encoder_outputs": (memory,), "decoder_input_ids": token, "cache": result.cache, "use_cache": True}
torch.onnx.export(model, (), "whisper_step.onnx", kwargs=step, dynamic_shapes=shapes)
