"""Makes facebook/wav2vec2-base-960h static, with its real weights, for up to one second of audio.

Its first layer normalises over time, so plain zeros in the padding would change every frame.
"""

import torch
from transformers import AutoModelForCTC

import autofix

model = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
shapes = ({1: torch.export.Dim.DYNAMIC(min=800, max=16_000)},)
fixed = autofix.repair(
    model, (torch.randn(1, 4000),), dynamic_shapes=shapes, sizes="static", outputs="logits", examples=10
)
report = autofix.report(fixed)
print(report)

program = report.exported_program.module()
for samples in (800, 1039, 1040, 5001, 12_345, 16_000):
    audio = torch.randn(1, samples)
    args, kwargs = autofix.pad(fixed, (audio,))
    with torch.no_grad():
        error = (autofix.trim(*program(*args, **kwargs)) - model(audio).logits).abs().max()
    print(f"{samples} samples: largest difference {error:.1e}")
