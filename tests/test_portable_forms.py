"""The forms that stand in for operators which a back end lacks, against torch's own over shapes and edge values."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autofix.patterns.backends import runtime
from autofix.patterns.backends import runtime_layers as layers
from autofix.patterns.backends import runtime_linalg as systems
from autofix.patterns.backends import runtime_order as order
from autofix.patterns.backends import runtime_pointwise as pointwise
from autofix.patterns.backends import runtime_spectra as spectra

EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.0, torch.inf, -torch.inf, torch.nan, 1e30, 1e-30])
ATTENTION = torch.nn.MultiheadAttention(6, 2).eval()
torch.nn.init.constant_(ATTENTION.out_proj.bias, 0.5)


def ids(x):
    return x.nan_to_num(0, 3, -3).clamp(-3, 3).abs().long()


def kth(x, k, dim):
    """Among ties, any index will do."""
    found = order._kthvalue(x, k, dim, True)
    return found.values, x.gather(dim, found.indices)


def square(x):
    return x @ x.T + torch.eye(len(x))


def picture(x):
    return x.repeat(2, 4, 1, 1) + torch.arange(8.0).view(2, 4, 1, 1)


def kernels(*shape):
    return torch.arange(float(torch.Size(shape).numel())).sin().view(shape)


def spectrum(x, bins):
    return torch.complex(kernels(len(x), bins, 6) * x[:, None], kernels(bins, 6).flip(0))


ON_ANY_VALUES = {
    "kthvalue": lambda x: (kth(x, 2, 1), kth(x, 6, -1), kth(x, len(x), 0), kth(ids(x), 1, 0)),
    "median": lambda x: [
        (order._median(kind, each), order._median(kind, each, 0), order._median(kind, each, -1, True))
        for kind in (torch.median, torch.nanmedian)
        for each in (x, ids(x))
    ],
    "median_of_nothing": lambda x: order._median(torch.median, x[:0]),
    "mode": lambda x: (order._mode(ids(x)).values, order._mode(ids(x) > 0, 0, True).values),
    "cumprod": lambda x: (order._cumprod(x, -1), order._cumprod(ids(x).int(), 0)),
    "cummax": lambda x: [order._running_extreme(f, x, dim) for f in (torch.cummax, torch.cummin) for dim in (0, -1)],
    "unique_consecutive": lambda x: (
        order._unique_consecutive(x, True, True),
        order._unique_consecutive(ids(x)[:0], return_counts=True),
    ),
    "bincount": lambda x: (order._bincount(ids(x[0]), x[0], 2), order._bincount(ids(x[0, :0]), minlength=3)),
    "fftshift": lambda x: (
        spectra._fftshift(x),
        spectra._ifftshift(x, 0),
        spectra._fftshift(torch.complex(x, -x), [-2]),
    ),
    "hypot": lambda x: pointwise._hypot(x, x.flip(1)),
    "logarithm": lambda x: [pointwise._logarithm(f, each) for f in (torch.log2, torch.log10) for each in (x, ids(x))],
    "float64": lambda x: [pointwise._through_float64(*each) for each in ((torch.log, ids(x)), (torch.cumsum, x, 1))],
    "sigmoid": lambda x: pointwise._sigmoid(x * 20),
    "signs": lambda x: [pointwise._copysign(x, each) for each in (x.flip(1).nan_to_num(), -2, torch.tensor(-0.0))],
    "fmax": lambda x: [pointwise._extreme_number(kind, x, x.flip(1)) for kind in (torch.fmax, torch.fmin)],
    "lgamma": lambda x: (pointwise._lgamma(x), pointwise._lgamma(ids(x))),
    "digamma": lambda x: pointwise._digamma(x.double()),
    "scatter_mean": lambda x: [
        layers._scatter_reduce(each, 1, ids(x)[:, :4], each.flip(1), "mean", include_self=own)
        for each in (x, -ids(x))
        for own in (True, False)
    ],
    "index_reduce": lambda x: [layers._index_reduce(x, -1, ids(x[0]), x, kind) for kind in ("mean", "amax")],
    "by_parts": lambda x: spectra._by_parts(lambda a, b: a.masked_fill(x > 0, b).chunk(2, 1), torch.complex(x, -x), 2),
}
ON_PLAIN_VALUES = {
    "inverse": lambda x: (systems._inverse(square(x).flip(0)), systems._inverse(torch.eye(3).flip(0).expand(2, 3, 3))),
    "solve": lambda x: (
        systems._solve(square(x), x.expand(2, -1, -1)),
        systems._solve(square(x), x[:, 0]),
        systems._solve(square(x).expand(6, -1, -1), x.T),
        systems._solve(square(x), x.T, left=False),
    ),
    "slogdet": lambda x: (systems._slogdet(square(x).flip(0)), systems._slogdet(square(x) * 0)),
    "cholesky": lambda x: (systems._cholesky(square(x).tril()), systems._cholesky(square(x), upper=True)),
    "triangular": lambda x: (
        systems._solve_triangular(square(x), x, upper=True),
        systems._solve_triangular(square(x) / 9, x.T, upper=False, left=False, unitriangular=True),
        systems._cholesky_solve(x, square(x), True),
        systems._cholesky_inverse(square(x).tril()),
    ),
    "pdist": lambda x: (runtime._pdist(x), runtime._pdist(x, 1)),
    "istft": lambda x: (
        spectra._istft(spectrum(x, 5), 8, 2, window=torch.hann_window(8)),
        spectra._istft(spectrum(x, 4)[0], 7, 3, 5, torch.hamming_window(5), normalized=True, length=9),
        spectra._istft(spectrum(x, 8), 8, center=False, length=25),
    ),
    "complex": lambda x: [
        *(form(spectrum(x, 2)) for form in (spectra._complex_exp, spectra._complex_log, spectra._complex_sign)),
        *(spectra._complex_power(spectrum(x, 2), power) for power in (2, 0.3, -1)),
        spectra._complex_product(torch.matmul, spectrum(x, 2), spectrum(x, 6)),
        spectra._angle(torch.complex(x, x * 0)),
    ],
    "conv": lambda x: (
        layers._grouped_conv(F.conv2d, picture(x), kernels(6, 2, 2, 3), kernels(6), (2, 1), 1, (1, 2), 2),
        layers._grouped_conv(F.conv1d, x, kernels(len(x), 1, 4), padding="same", groups=len(x)),
    ),
    "deconv": lambda x: (
        layers._grouped_deconv(
            F.conv_transpose2d, picture(x), kernels(4, 3, 3, 2), kernels(6), 2, 1, (0, 1), 2, (1, 2)
        ),
        layers._grouped_deconv(F.conv_transpose1d, x, kernels(len(x), 2, 3), groups=len(x)),
    ),
    "attention": lambda x: [
        layers._attend(ATTENTION, x[:, None], *[picture(x)[0, :3, :1]] * 2, key_padding_mask=mask, need_weights=False)
        for mask in (torch.tensor([[True] * 3]), torch.tensor([[False, True, False]]), torch.full((1, 3), -torch.inf))
    ],
    "divisor": lambda x: layers._average_pool(F.avg_pool2d, picture(x), (2, 3), 2, 1, divisor_override=2),
    "cross_entropy": lambda x: [
        layers._cross_entropy(x, ids(x[:, 0]), kernels(6) + 2, ignore_index=2, reduction=reduction, label_smoothing=0.2)
        for reduction in ("mean", "sum", "none")
    ],
}


def samples(with_edges):
    generator = torch.Generator().manual_seed(0)
    for rows in (1, 2, 3, 7) * (4 if with_edges else 1):
        x = 2 * torch.randn(rows, 6, generator=generator)
        edges = EDGES[torch.randint(len(EDGES), x.shape, generator=generator)]
        yield torch.where(torch.rand(x.shape, generator=generator) < 0.4 * with_edges, edges, x)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*ON_ANY_VALUES, *ON_PLAIN_VALUES])
def test_form_under_export_equals_torchs_own(name):
    call = {**ON_ANY_VALUES, **ON_PLAIN_VALUES}[name]
    for x in samples(name in ON_ANY_VALUES):
        with mock.patch("torch.compiler.is_exporting", return_value=True):
            got = call(x)
        torch.testing.assert_close(got, call(x), equal_nan=True, rtol=1e-4, atol=1e-5)
