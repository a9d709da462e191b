"""Repairs facebook/dinov2-small, with its real weights, for any batch, height and width."""

import torch
from transformers import AutoModel

import autofix

model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
dynamic = torch.export.Dim.DYNAMIC
shapes = {"pixel_values": {0: dynamic, 2: dynamic, 3: dynamic}}
example = {"pixel_values": torch.randn(2, 3, 56, 84)}

fixed = autofix.repair(model, (), example, dynamic_shapes=shapes, outputs="last_hidden_state", examples=50)
report = autofix.report(fixed)
print(report.diff, report, sep="\n")

program = torch.export.export(fixed, (), example, dynamic_shapes=report.dynamic_shapes).module()
for size in ((224, 224), (518, 518), (140, 308)):
    image = torch.randn(1, 3, *size)
    with torch.no_grad():
        error = (program(pixel_values=image) - model(image).last_hidden_state).abs().max()
    print(f"{size[0]} x {size[1]}: largest difference {error:.1e}")
