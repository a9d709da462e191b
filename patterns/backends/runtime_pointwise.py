"""Functions of single elements that a back end lacks. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _hypot(input, other):
    """Return `torch.hypot`; under export, from the ratio of the sides, which cannot overflow."""
    if not torch.compiler.is_exporting():
        return torch.hypot(input, other)
    long, short = torch.maximum(input.abs(), other.abs()), torch.minimum(input.abs(), other.abs())
    length = long * (1 + (short / long.masked_fill(long == 0, 1)).square()).sqrt()
    return length.masked_fill(input.isinf() | other.isinf(), torch.inf)


def _signbit(input):
    """Return `torch.signbit`, which is true for -0.0."""
    return (input < 0) | (1 / input < 0) if torch.compiler.is_exporting() else torch.signbit(input)


def _copysign(input, other):
    """Return `torch.copysign`, through `_signbit` under export."""
    if not torch.compiler.is_exporting():
        return torch.copysign(input, other)
    other = other if isinstance(other, torch.Tensor) else input.new_full((), other, dtype=torch.float32)
    return input.abs() * (1 - 2 * _signbit(other).to(torch.result_type(input * 1.0, other)))


def _extreme_number(function, input, other):
    """Return `torch.fmax` or `torch.fmin`, which pass over NaN."""
    if not torch.compiler.is_exporting():
        return function(input, other)
    return torch.where((input > other if function is torch.fmax else input < other) | (other != other), input, other)


def _lgamma(input):
    """Return `torch.lgamma`; under export by Stirling's series, eight steps further along, in float64."""
    if not torch.compiler.is_exporting():
        return torch.lgamma(input)
    x = input.double()
    y, pi = torch.where(x > 0, x, 1 - x), x.new_tensor(torch.pi)
    z, w = y + 8, 1 / (y + 8).square()
    series = (1 - w * (1 - w * (2 - w * (1.5 - w * 70 / 33)) / 7) / 30) / (12 * z)
    value = (z - 0.5) * z.log() - z + (2 * pi).log() / 2 + series - sum([(y + step).log() for step in range(8)])
    value = torch.where(x > 0, value, (pi / (pi * (x - x.round())).sin().abs()).log() - value)
    return value.masked_fill(x.isinf(), torch.inf).to(torch.result_type(input, 1.0))


def _digamma(input):
    """Return `torch.digamma`; under export by its series, eight steps further along, in float64."""
    if not torch.compiler.is_exporting():
        return torch.digamma(input)
    x = input.double()
    y, pi = torch.where(x >= 0, x, 1 - x), x.new_tensor(torch.pi)
    z, w, turn = y + 8, 1 / (y + 8).square(), pi * (x - x.round())
    series = w * (1 - w * (1 - w * (10 / 21 - w * (0.5 - w * 10 / 11))) / 10) / 12
    value = z.log() - 0.5 / z - series - 1 / y - sum([1 / (y + step) for step in range(1, 8)])
    mirrored = (value - pi * (turn + pi / 2).sin() / turn.sin()).masked_fill(turn == 0, torch.nan)
    return torch.where(x >= 0, value, mirrored).to(torch.result_type(input, 1.0))


def _logarithm(function, input):
    """Return `torch.log2` or `torch.log10`; under export in float64, and whole at each power of the base."""
    if not torch.compiler.is_exporting():
        return function(input)
    dtype = torch.result_type(input, 1.0)
    x = input.to(dtype).double()
    base = torch.full_like(x, 2 if function is torch.log2 else 10)
    value = x.log() / base.log()
    return torch.where(base ** value.round() == x, value.round(), value).to(dtype)


def _through_float64(function, input, *args, **kwargs):
    """Return the function's result in floats; under export rounded only once, as torch's kernel rounds it."""
    if not torch.compiler.is_exporting():
        return function(input, *args, **kwargs)
    dtype = torch.result_type(input, 1.0)
    return function(input.to(dtype).double(), *args, **kwargs).to(dtype)


def _sigmoid(input):
    """Return `torch.sigmoid`; under export from `exp`, which keeps small results precise."""
    return 1 / (1 + (-input).exp()) if torch.compiler.is_exporting() else torch.sigmoid(input)
