"""Makes sentence-transformers/all-MiniLM-L6-v2 static, with its real weights, for up to 2 texts of 64 tokens.

Give a target as the argument, such as `executorch` or `onnx`, to have it verified there too.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import autofix

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model, tokenizer = AutoModel.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)


def tokens(*texts):
    return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))


example = tokens("An accelerator takes one shape.", "So pad.")
axes = {0: torch.export.Dim("batch", min=1, max=2), 1: torch.export.Dim("length", min=2, max=64)}
fixed = autofix.repair(
    model,
    (),
    example,
    dynamic_shapes=dict.fromkeys(example, axes),
    sizes="static",
    target=sys.argv[1] if len(sys.argv) > 1 else "export",
    outputs=["last_hidden_state", "pooler_output"],
    examples=20,
)
report = autofix.report(fixed)
print(report)

program, errors = report.exported_program.module(), []
for words in range(63):
    given = tokens("word " * words)
    args, kwargs = autofix.pad(fixed, (), given)
    with torch.no_grad():
        hidden, _ = autofix.trim(*program(*args, **kwargs))
        errors.append((hidden - model(**given).last_hidden_state).abs().max())
print(f"every length from 2 to 64: largest difference {max(errors):.1e}")
