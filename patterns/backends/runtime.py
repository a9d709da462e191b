"""Functions that the back-end patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _searchsorted(sorted_sequence, input, *, out_int32=False, right=False, side=None):
    """`torch.searchsorted`; under export, by counting the entries that come before each value."""
    if not torch.compiler.is_exporting():
        return torch.searchsorted(sorted_sequence, input, out_int32=out_int32, right=right, side=side)
    if isinstance(input, torch.Tensor) and input.dim() == 0:  # with an axis it would promote the entries
        input = input.to(torch.result_type(sorted_sequence, input))
    values = input[..., None] if isinstance(input, torch.Tensor) else input
    entries = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence[..., None, :]
    comes_after = entries > values if right or side == "right" else entries >= values
    return (~comes_after).long().sum(-1).to(torch.int32 if out_int32 else torch.long)


def _bucketize(input, boundaries, *, out_int32=False, right=False):
    """`torch.bucketize`, through `_searchsorted`."""
    return _searchsorted(boundaries, input, out_int32=out_int32, right=right)


def _stable_argsort(input, dim=-1, descending=False, stable=True):
    """A stable `argsort`; under export, by counting the entries that come before each one."""
    if not torch.compiler.is_exporting():
        return torch.argsort(input, dim=dim, descending=descending, stable=True)
    keys = input.movedim(dim, -1)
    keys = keys.long() if keys.dtype == torch.bool else keys
    places = torch.arange(keys.shape[-1], device=keys.device)
    own, other = keys[..., None], keys[..., None, :]
    low, high = (own, other) if descending else (other, own)
    is_before = (low < high) | ((low == low) & (high != high))  # NaN sorts last
    is_tied = (low == high) | ((low != low) & (high != high))
    ranks = (is_before | (is_tied & (places < places[:, None]))).long().sum(-1)
    return torch.zeros_like(ranks).scatter(-1, ranks, places.expand_as(ranks)).movedim(-1, dim)


def _stable_sort(input, dim=-1, descending=False, stable=True):
    """A stable `sort`, through `_stable_argsort`."""
    order = _stable_argsort(input, dim, descending)
    return torch.return_types.sort((input.gather(dim, order), order))


def _repeat_each(input, repeats, dim=None, *, output_size=None):
    """`repeat_interleave` by a tensor of counts; under export, by comparing positions with their running sum."""
    if not torch.compiler.is_exporting():
        return torch.repeat_interleave(input, repeats, dim, output_size=output_size)
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    counts = repeats.reshape(-1).expand(input.shape[dim])
    total = counts.sum().item() if output_size is None else output_size
    torch._check(total >= 0)
    return input.index_select(
        dim, (torch.arange(total, device=input.device)[:, None] >= counts.cumsum(0)).long().sum(1)
    )


def _atan2(y, x):
    """`torch.atan2`, by `atan` under export."""
    if not torch.compiler.is_exporting():
        return torch.atan2(y, x)
    is_below, is_left = (y < 0) | (1 / y < 0), (x < 0) | (1 / x < 0)
    slope = torch.where(y == 0, y * x.sign(), torch.where(y.isinf() & x.isinf(), y.sign() * x.sign(), y / x))
    angle = torch.where(x.isnan(), x, slope).atan()
    return torch.where(is_left, torch.where(is_below, angle - torch.pi, angle + torch.pi), angle)


def _floor_divide(values, divisor):
    """`values // divisor` for floats, from the exact remainder as torch computes it."""
    if not torch.compiler.is_exporting():
        return values // divisor
    rest = values.fmod(divisor)
    quotient = ((values - rest) / divisor).round() - (rest.sign() * divisor < 0).to(rest.dtype)
    return torch.where(rest.isnan() & values.isfinite(), values / divisor, quotient)  # by zero


def _remainder(values, divisor):
    """`values % divisor` for floats, from the exact remainder as torch computes it."""
    if not torch.compiler.is_exporting():
        return values % divisor
    rest = values.fmod(divisor)
    return torch.where(rest.sign() * divisor < 0, rest + divisor, rest)


def _floored(number, divisor):
    """`number // divisor` for Python integers, also where a back end rounds the quotient towards zero."""
    return (number - number % divisor) // divisor


def _reduced(reduction, input, *args, **kwargs):
    """An average or `any`, which is NaN or False for an empty input. ONNX Runtime gives 0 or True."""
    result = reduction(input, *args, **kwargs)
    if not torch.compiler.is_exporting():
        return result
    has_entries = torch.scalar_tensor(input.numel() > 0, dtype=torch.bool, device=input.device)
    if result.is_floating_point():
        return torch.where(has_entries, result, torch.nan)
    return result.logical_and(has_entries).to(result.dtype)


def _masked_select(input, mask):
    """Return `torch.masked_select`, by indexing."""
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


def _pdist(input, p=2):
    """Return `pdist`; under export, from the differences of the pairs of rows."""
    if not torch.compiler.is_exporting():
        return torch.pdist(input, p)
    rows = torch.arange(input.shape[0], device=input.device)
    first, second = (rows[:, None] < rows).nonzero().unbind(1)
    return torch.linalg.vector_norm(input[first] - input[second], p, dim=-1)


def _copy(target, source):
    """Return `target.copy_(source)`, with the broadcast spelled out."""
    return target.copy_(source.expand_as(target))
