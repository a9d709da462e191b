"""Decodes greedily with the exported files in ONNX Runtime, and checks the tokens against torch's."""

import numpy
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, WhisperForConditionalGeneration

TOKENS = 30


def run(session, inputs):
    """Return the likeliest token, and the results by the names under which the next step takes them."""
    results = session.run(None, {slot.name: inputs[slot.name] for slot in session.get_inputs()})
    named = {slot.name.removeprefix("next_"): result for slot, result in zip(session.get_outputs(), results)}
    return int(named["logits"][0, -1].argmax()), named


def in_torch(logits_of, prompt):
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(TOKENS):
            tokens.append(int(logits_of(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def gpt2():
    tokenizer, step = (
        AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
        onnxruntime.InferenceSession("gpt2_step.onnx"),
    )
    prompt, tokens = tokenizer("The history of the city begins").input_ids, []
    held = {slot.name: numpy.zeros((1, 12, 0, 64), "float32") for slot in step.get_inputs()[1:]}  # an empty cache
    for place in range(len(prompt) + TOKENS - 1):
        token, held = run(step, held | {"input_ids": numpy.array([[(prompt + tokens)[place]]])})
        tokens += [token] if place >= len(prompt) - 1 else []
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return tokenizer, tokens, in_torch(lambda ids: model(ids).logits, prompt)


def whisper():
    processor, prompt = AutoProcessor.from_pretrained("openai/whisper-tiny"), [50258, 50259, 50359, 50363]
    first, step = (onnxruntime.InferenceSession(f"whisper_{name}.onnx") for name in ("first", "step"))
    sound = numpy.sin(numpy.linspace(0, 150, 48000) ** 2)  # a rising tone
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    token, held = run(first, {"input_features": features.numpy(), "decoder_input_ids": numpy.array([prompt])})
    tokens, memory = [token], held["encoder_last_hidden_state"]
    while len(tokens) < TOKENS:
        token, held = run(step, held | {"encoder_outputs_0": memory, "decoder_input_ids": numpy.array([[token]])})
        tokens.append(token)
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    with torch.no_grad():
        encoded = model.get_encoder()(features)
    return processor, tokens, in_torch(lambda ids: model(encoder_outputs=encoded, decoder_input_ids=ids).logits, prompt)


for decode in (gpt2, whisper):
    tokenizer, tokens, wanted = decode()
    assert tokens == wanted, f"{decode.__name__}: ONNX Runtime gives {tokens}, and torch {wanted}"
    print(f"{decode.__name__}: the same {len(tokens)} tokens as torch: {tokenizer.decode(tokens)!r}")
