"""An export script that fails as it stands. Repair it with `autofix fix examples/export_encoder.py -o out`."""

import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pad_sequence


class ClipEncoder(nn.Module):
    """Takes the frames of several clips end to end, with each clip's length."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(16, 32, 3, padding=1)

    def forward(self, frames, lengths):
        clips = frames.split(lengths.tolist())
        batch = pad_sequence(clips, batch_first=True)
        return self.conv(batch.transpose(1, 2)).relu()


program = torch.export.export(
    ClipEncoder().eval(),
    (torch.randn(430, 16), torch.tensor([290, 140])),
    dynamic_shapes=({0: Dim("frames", min=1, max=3000)}, {0: Dim("clips", min=1, max=16)}),
)
result = program.module()(torch.randn(100, 16), torch.tensor([20, 50, 30]))
print(f"exported; three other clips give a result of shape {tuple(result.shape)}")
