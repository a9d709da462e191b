"""Complex numbers and spectra in real operations. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.backends.runtime import _atan2
from autofix.patterns.operators.runtime import _roll


def _parts(value):
    """Return the real and imaginary parts of any tensor or number."""
    if isinstance(value, torch.Tensor):
        return (value.real, value.imag) if value.is_complex() else (value, torch.zeros_like(value))
    return (value.real, value.imag) if isinstance(value, complex) else (value, 0)


def _needs_parts(*values):
    """Tell whether export is tracing, and one of the values is complex."""
    is_complex = [each.is_complex() if isinstance(each, torch.Tensor) else isinstance(each, complex) for each in values]
    return torch.compiler.is_exporting() and any(is_complex)


def _by_parts(function, *values):
    """Return `function(*values)`. Under export it moves or adds the real and the imaginary parts apart."""
    if not _needs_parts(*values):
        return function(*values)
    real, imag = [function(*parts) for parts in zip(*[_parts(value) for value in values])]
    return torch.complex(real, imag) if isinstance(real, torch.Tensor) else tuple(map(torch.complex, real, imag))


def _complex_product(function, first, second):
    """Return `function(first, second)`, a sum of products. Under export it is four real ones."""
    if not _needs_parts(first, second):
        return function(first, second)
    (a, b), (c, d) = _parts(first), _parts(second)
    return torch.complex(function(a, c) - function(b, d), function(a, d) + function(b, c))


def _angle(input):
    """Return the `angle` of a complex tensor, with its sign on the negative axis."""
    return _atan2(input.imag, input.real) if torch.compiler.is_exporting() else input.angle()


def _complex_exp(input):
    """Return the `exp` of a complex tensor."""
    if not torch.compiler.is_exporting():
        return input.exp()
    size = input.real.exp()
    return torch.complex(size * input.imag.cos(), torch.where(input.imag == 0, 0, size * input.imag.sin()))


def _complex_log(input):
    """Return the `log` of a complex tensor."""
    return torch.complex(input.abs().log(), _angle(input)) if torch.compiler.is_exporting() else input.log()


def _complex_power(input, exponent=0.5):
    """Return a complex tensor to a real power."""
    if not torch.compiler.is_exporting():
        return input**exponent
    if isinstance(exponent, int) and 2 <= exponent <= 3:
        return input * input if exponent == 2 else input * input * input
    return torch.polar(input.abs() ** exponent, _angle(input) * exponent)


def _complex_sign(input):
    """Return the `sgn` of a complex tensor."""
    if not torch.compiler.is_exporting():
        return input.sgn()
    size = input.abs()
    return torch.complex(*[part / size.masked_fill(size == 0, 1) for part in _parts(input)])


def _fftshift(input, dim=None, inverse=False):
    """Return `fftshift`, or its inverse; under export by an index, since the shift depends on the size."""
    if not torch.compiler.is_exporting():
        return (torch.fft.ifftshift if inverse else torch.fft.fftshift)(input, dim)
    dims = [*range(input.dim())] if dim is None else [dim] if isinstance(dim, int) else dim
    shifts = [(input.shape[axis] + int(inverse)) // 2 for axis in dims]
    return _by_parts(lambda part: _roll(part, shifts, dims), input)


def _ifftshift(input, dim=None):
    """Return `ifftshift`."""
    return _fftshift(input, dim, True)


def _istft(
    input,
    n_fft,
    hop_length=None,
    win_length=None,
    window=None,
    center=True,
    normalized=False,
    onesided=None,
    length=None,
    return_complex=False,
):
    """Return `torch.istft`. Under export a transposed convolution inverts the frames and adds them up."""
    if not torch.compiler.is_exporting() or return_complex:
        options = window, center, normalized, onesided, length, return_complex
        return torch.istft(input, n_fft, hop_length, win_length, *options)
    functional, hop, last = torch.nn.functional, hop_length or n_fft // 4, n_fft // 2 + 1
    parts = torch.cat([input.real[..., :last, :], input.imag[..., 1 : (n_fft + 1) // 2, :]], -2)
    shape = parts.new_ones(win_length or n_fft) if window is None else window
    shape = functional.pad(shape, ((n_fft - shape.shape[0]) // 2, (n_fft - shape.shape[0] + 1) // 2))
    places = torch.arange(n_fft, device=input.device)
    phase = (places[:last, None] * places % n_fft).to(parts.dtype) * (2 * torch.pi / n_fft)
    counted = 2 - (2 * places[:last, None] % n_fft == 0).to(parts.dtype)  # each bin stands for its mirror image too
    basis = torch.cat([counted * phase.cos(), -2 * phase[1 : (n_fft + 1) // 2].sin()])
    basis = basis * shape / n_fft ** (0.5 if normalized else 1)
    wave = functional.conv_transpose1d(parts.reshape(-1, *parts.shape[-2:]), basis[:, None], stride=hop)
    overlap = functional.conv_transpose1d(parts.new_ones(1, 1, parts.shape[-1]), shape.square()[None, None], stride=hop)
    wave, start = (wave / overlap).reshape(*parts.shape[:-2], -1), n_fft // 2 if center else 0
    size = wave.shape[-1] - 2 * start if length is None else length
    return functional.pad(wave, (0, size)).index_select(-1, start + torch.arange(size, device=input.device))
