"""Following the axis of rows through operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autofix.analysis.rows import ConvolutionTracker, Rows, RowTracker
from autofix.torch_private import with_symbolic_size

CONV, POINTWISE, LINEAR = nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 1), nn.Linear(6, 6)
ENCODER = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
ALONE = {
    "layers": lambda x: F.gelu(LINEAR(F.layer_norm(x, [6]))).softmax(-1),
    "convolution and pooling": lambda x: F.max_pool1d(F.pad(CONV(x), (1, 1), mode="reflect"), 2),
    "norms": lambda x: F.group_norm(F.batch_norm(x, torch.zeros(4), torch.ones(4)), 2),
    "kernel of one along the rows": lambda x: POINTWISE(x[..., 0].T[None])[0].T,
    "merged and split again": lambda x: x.transpose(0, 1).flatten(0, 1).sin().view(4, -1, 6).transpose(0, 1),
    "attention within a row": lambda x: F.scaled_dot_product_attention(x, x, x) + x @ x.mT @ x,
    "encoder layer": ENCODER,
    "lookups": lambda x: F.embedding(x.argmax(-1), torch.ones(6, 2)) + torch.ones(6, 2)[x.argmax(-1)],
    "gather within a row": lambda x: x.gather(2, x.argsort(2)),
    "joined with a constant": lambda x: torch.cat([x, torch.ones(1, 1, 6).expand(x.shape[0], -1, -1)], 1).cumsum(1),
    "squeeze of another axis": lambda x: x[:, :1].squeeze(1),
    "squeeze to one entry for each row": lambda x: x[:, :1, :1].squeeze() * torch.ones(1),
    "squeezed weights that meet their rows": lambda x: x[:, :1, :1].squeeze().sigmoid().unsqueeze(-1) * x[:, 0],
    "statistic that is not used": lambda x: (x.mean(), x * 2)[1],
}
MIXED = {
    "cumsum": lambda x: x.cumsum(0),
    "mean": lambda x: x - x.mean(0),
    "max of all": lambda x: x / x.max(),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "shift by padding": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "count as a number": lambda x: x / x.shape[0],
    "positions": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "reshape that reorders": lambda x: x.transpose(0, 1).reshape(-1, 4, 6),
    "view that deals the rows into groups": lambda x: (x.view(2, -1, 12) * torch.ones(2, 1, 1)).view(-1, 4, 6),
    "table that is read by position": lambda x: torch.ones(64, 6).gather(1, x.argmax(-1)),
    "product over the rows": lambda x: x[:, 0] @ x[:, 0].T @ x[:, 0],
    "convolution along the rows": lambda x: F.conv1d(x[..., 0].T, CONV.weight, padding=1).T,
    "training statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "write of a statistic": lambda x: (y := x * 1, y[:, 0].sub_(x.mean()))[0],
    "write to the first row": lambda x: (y := x * 1, y[0].zero_())[0],
    "squeeze that would drop a single row": lambda x: x[:, :1].squeeze(),
    "axis in the place of a squeezed row": lambda x: x[:, :1, :1].squeeze().unsqueeze(-1) * torch.ones(3),
    "noise": lambda x: x + torch.randn_like(x),
    "operator outside the table": lambda x: x.cummax(1).values,
}


def why_mixed(function):
    with with_symbolic_size(13) as count, torch.no_grad():
        (tracker := RowTracker()).mark(x := torch.empty(count, 4, 6), Rows())
        with tracker:
            result = function(x)
    return tracker.why_mixed(result, 0, count)


@pytest.mark.parametrize("function", ALONE.values(), ids=ALONE)
def test_rows_that_stay_apart_are_shown_to(function):
    assert why_mixed(function) is None
    x = torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(function(x), torch.cat([function(part) for part in x.split(2)]))


@pytest.mark.parametrize("function", MIXED.values(), ids=MIXED)
def test_anything_else_mixes_them(function):
    assert why_mixed(function)


@pytest.mark.parametrize(
    ("function", "is_kept_apart"),
    [
        (lambda x: F.conv1d(F.conv1d(x, torch.ones(4, 4, 3), padding=1).relu(), torch.ones(4, 4, 1)), True),
        (lambda x: F.conv1d(x, torch.ones(4, 4, 3), padding="same", dilation=2), True),
        (lambda x: F.conv1d(x, torch.ones(4, 4, 3)), False),
        (lambda x: F.conv1d(F.pad(x, (1, 1), mode="reflect"), torch.ones(4, 4, 3)), False),
        (lambda x: F.conv_transpose1d(x, torch.ones(4, 4, 3), padding=1), False),
        (lambda x: x * F.conv1d(torch.ones(1, 4, 3), torch.ones(4, 4, 3)), False),
    ],
)
def test_only_convolutions_that_keep_the_length_run_with_gaps(function, is_kept_apart):
    with with_symbolic_size(13) as count, torch.no_grad():
        (tracker := ConvolutionTracker()).mark(x := torch.empty(1, 4, count), Rows())
        with tracker:
            result = function(x)
    assert (tracker.why_mixed(result, 2, count) is None) == is_kept_apart
