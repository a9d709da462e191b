"""Repairs each transformers architecture that builds from a shrunk configuration, and checks it on fresh inputs."""

import argparse
import collections
import contextlib
import inspect
import multiprocessing
import random
import time
from pathlib import Path

import corpus_cases as corpus
import torch
import transformers
from torch.export import Dim
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import autofix

SMALL = {
    32: "hidden_size d_model n_embd embed_dim embedding_size dim word_embed_proj_dim output_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size hidden_dim",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts_per_tok",
    4: "num_local_experts num_experts n_routed_experts",
    16: "head_dim d_kv",
}
MOST_PARAMETERS, DRAWS = 15e6, 6


def shrunk(config):
    for size, names in SMALL.items():
        for name in (each for each in names.split() if type(getattr(config, each, None)) is int):
            with contextlib.suppress(Exception):  # some are computed from others
                setattr(config, name, size)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            setattr(config, name, ([*dict.fromkeys(value)] * 2)[:2])
        elif name == "conv_dim":
            setattr(config, name, [16] * len(value))
    config.use_cache = False
    return config


def inputs_of(model):
    """Return a function that draws inputs for a batch and a length from 0 to 1, and their dynamic shapes."""
    config, name, batch = model.config, model.main_input_name, Dim("batch", min=1, max=4)
    if name == "input_ids":
        keys = [name, "attention_mask", "decoder_input_ids"][: 3 if config.is_encoder_decoder else 2]
        keys = [each for each in keys if each in inspect.signature(model.forward).parameters]

        def tokens(rows, length):
            count = 1 + int(39 * length)
            ids, lengths = torch.randint(3, 20, (rows, count)), torch.randint(1, count + 1, (rows, 1))
            return dict(zip(keys, (ids, (torch.arange(count) < lengths).long(), ids.flip(1))))

        return tokens, dict.fromkeys(keys, {0: batch, 1: Dim("tokens", min=1, max=40)})
    if name == "input_values":
        shapes = {name: {0: batch, 1: Dim("samples", min=2000, max=8000)}}
        return lambda rows, length: {name: torch.randn(rows, 2000 + int(6000 * length))}, shapes
    side = getattr(config, "image_size", 64)
    sides = [side, side] if isinstance(side, int) else side
    return lambda rows, _: {name: torch.randn(rows, getattr(config, "num_channels", 3), *sides)}, {name: {0: batch}}


def built(name):
    """Return the model, its inputs and their shapes, or None if this script cannot make it run."""
    torch.manual_seed(0)
    with contextlib.suppress(Exception), torch.no_grad():
        config = shrunk(transformers.AutoConfig.for_model(name))
        with torch.device("meta"):
            outline = transformers.AutoModel.from_config(config)
        if outline.num_parameters() < MOST_PARAMETERS:
            draw, shapes = inputs_of(model := transformers.AutoModel.from_config(config).eval())
            inspect.signature(model.forward).bind(**draw(2, 0.3))
            model(**draw(2, 0.3))
            return model, draw, shapes
    return None


def outcome(name, seconds):
    torch.set_num_threads(1)
    if (found := built(name)) is None:
        return name, "not built", 0, ""
    (model, draw, shapes), start, rng = found, time.perf_counter(), random.Random(0)
    try:
        fixed = autofix.repair(model, (), draw(2, 0.3), dynamic_shapes=shapes, examples=12, timeout=seconds)
    except autofix.RepairError as error:
        return name, error.report.verdict if error.report else "error", time.perf_counter() - start, str(error)
    report, taken = autofix.report(fixed), time.perf_counter() - start
    program = report.exported_program.module()
    for inputs in (draw(rng.randint(1, 4), rng.random()) for _ in range(DRAWS)):
        with contextlib.suppress(Exception), torch.no_grad():  # the original may reject the input
            want = torch.manual_seed(0) and model(**inputs)
            try:
                corpus.assert_equal(torch.manual_seed(0) and program(**inputs), want)
            except Exception as error:
                return name, "WRONG", taken, f"{error}\n{report}"
    return name, report.verdict, taken, f"{report}\n{report.diff}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_MAPPING_NAMES), help="model types; default: all")
    parser.add_argument("--seconds", type=float, default=120, help="for each repair")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--reports", type=Path, help="a folder for each model's report")
    options, counts = parser.parse_args(), collections.Counter()
    transformers.logging.set_verbosity_error()
    autofix.repair, transformers.PreTrainedModel  # noqa: B018 (imported once, before the forks)
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for pending in [pool.apply_async(outcome, (name, options.seconds)) for name in options.names]:
            name, verdict, seconds, text = pending.get()
            counts[verdict] += 1
            if verdict != "not built":
                print(f"{name}: {verdict} in {seconds:.0f} s", flush=True)
            if text and options.reports:
                (options.reports / f"{name}.txt").write_text(text)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
