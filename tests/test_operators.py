"""The spelled-out forms of torch's operators, against torch's own."""

from unittest import mock

import pytest
import torch
from torch import nn

from autofix.patterns.operators import runtime as own
from autofix.patterns.operators import runtime_layers as layers
from autofix.patterns.sizes.runtime import _bit_length

CALLS = {
    "triu_indices": lambda x: own._triu_indices(len(x), 4, 1),
    "tril_indices": lambda x: own._tril_indices(3, len(x), -1),
    "combinations": lambda x: (own._combinations(x[:, 0]), own._combinations(x[:, 0], with_replacement=True)),
    "windows": lambda x: [
        window(len(x), periodic)
        for window in (own._hamming_window, own._blackman_window, own._bartlett_window)
        for periodic in (True, False)
    ],
    "logspace": lambda x: own._logspace(-1, 2, len(x), 3),
    "frequencies": lambda x: (own._rfftfreq(len(x), 0.5), own._fftfreq(len(x))),
    "fft": lambda x: [
        own._fft(transform, x, length, dim=0, norm="ortho")
        for transform in (torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft)
        for length in (2, 7, 16)
    ],
    "affine_grid": lambda x: [own._affine_grid(x[0].view(1, 2, 3), (1, 1, len(x), 3), each) for each in (True, False)],
    "cdist": lambda x: (own._cdist(x, x[:2] + 1), own._cdist(x, x, 1)),
    "unravel_index": lambda x: own._unravel_index(x.argmax(), x.shape),
    "unravel_index of int32": lambda x: own._unravel_index(x.argmax()[None].int(), x.shape),
    "fill_diagonal_": lambda x: own._fill_diagonal_(x.clone(), 7),
    "roll": lambda x: (own._roll(x, 2), own._roll(x, (-9, 1), (0, 1)), own._roll(x[:0], 1, 0)),
    "diff": lambda x: (own._diff(x, 2, 0), own._diff(x > 0, prepend=x[:, :1] > 1)),
    "cummax": lambda x: (own._running_extreme("cummax", -x.abs(), 0), own._running_extreme("cummin", x[:0], dim=-2)),
    "chunk": lambda x: [part for part in own._chunk(x, 3) if len(part)],
    "tensor_split": lambda x: (own._tensor_split(x, 3), own._tensor_split(x, [2, -1])),
    "kernel": lambda x: (own._window_max(1, x.T, len(x)), own._window_mean(2, x[None], (len(x), 2), (1, 3))),
    "max_pool1d": lambda x: own._max_pool1d(x.T, 3, 2, 1, ceil_mode=True, return_indices=True),
    "adaptive": lambda x: [
        own._adaptive_pool(name, x[None], (4, 5)) for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d")
    ],
    "adaptive with indices": lambda x: layers._spelled_out(nn.AdaptiveMaxPool1d(2, True), own._pooled)(x.T),
    "cosine_similarity": lambda x: [own._cosine_similarity(x, other) for other in (x[:1], x[:, :1], x.double() * 0)],
    "batch_norm": lambda x: [layers._batch_norm(y, x[0], x[-1].exp(), x[-1], x[0]) for y in (x, x[:0], x.T[None])],
    "batch_norm in float16": lambda x: layers._batch_norm(x.half(), x[0], x[0].exp() * 1e5),
    "norm layers": lambda x: [
        layers._spelled_out(layer, layers._batch_normed, layers._instance_normed)(x.view(-1, 2, 3))
        for layer in (nn.BatchNorm1d(2), nn.BatchNorm1d(2, 0.5).eval(), nn.InstanceNorm1d(2), nn.InstanceNorm2d(len(x)))
    ],
    "adaptive in float16": lambda x: own._adaptive_pool("adaptive_avg_pool1d", (x.abs().T * 99 + 6e4).half(), 2),
    "bit_length": lambda x: [_bit_length(len(x) * factor) for factor in (0, 1, -3, 2**40)],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_form_under_export_equals_torchs_own(call):
    for rows in (1, 2, 3, 7, 8, 26):
        x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(rows))
        with mock.patch("torch.compiler.is_exporting", return_value=True):
            got = call(x)
        torch.testing.assert_close(got, call(x))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2), (1, 0, 2, 3)])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_spelled_out_norm_has_torchs_strides(kind, order):
    x, layer = torch.randn(3, 3, 3, 3).permute(order), kind(3).eval()
    with mock.patch("torch.compiler.is_exporting", return_value=True):
        got = layers._spelled_out(layer, layers._batch_normed, layers._instance_normed)(x)
    torch.testing.assert_close(got, layer(x), check_stride=True)


def test_hook_that_comes_after_the_repair_still_runs():
    layer = nn.Sequential(nn.AdaptiveAvgPool1d(1))
    layer[0].register_forward_hook(lambda *given: -given[-1])
    with mock.patch("torch.compiler.is_exporting", return_value=True):
        assert layers._spelled_out(layer, own._pooled)(torch.ones(1, 3)).item() == -1
