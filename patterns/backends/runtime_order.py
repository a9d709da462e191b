"""Order statistics and running reductions, for back ends that lack them. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _ranked(input, rank, dim):
    """Return the value with `rank` others before it along `dim`. NaN ranks last."""
    if not input.is_floating_point():
        return input.topk(input.shape[dim], dim, largest=False).values.gather(dim, rank)
    values = input.masked_fill(input.isnan(), torch.inf).topk(input.shape[dim], dim, largest=False).values
    return values.gather(dim, rank).masked_fill(rank >= (input == input).long().sum(dim, keepdim=True), torch.nan)


def _entry_at(kind, input, rank, dim, keepdim):
    """Return the value at one rank and its place in a stable order, as torch's result of this kind."""
    value = _ranked(input, rank, dim)
    is_tied, is_before = (input == value) | ((input != input) & (value != value)), (input == input) & ~(input >= value)
    place = (is_tied.long().cumsum(dim) + is_before.long().sum(dim, True) <= rank).long().sum(dim, True)
    return kind((value, place) if keepdim else (value.squeeze(dim), place.squeeze(dim)))


def _kthvalue(input, k, dim=-1, keepdim=False):
    """Return `torch.kthvalue`, through `topk` under export."""
    if not torch.compiler.is_exporting():
        return torch.kthvalue(input, k, dim, keepdim)
    rank = torch.zeros_like(input.narrow(dim, 0, 1), dtype=torch.long) + (k - 1)
    return _entry_at(torch.return_types.kthvalue, input, rank, dim, keepdim)


def _median(function, input, dim=None, keepdim=False):
    """Return `torch.median` or `torch.nanmedian`, through `topk` under export."""
    if not torch.compiler.is_exporting():
        return function(input) if dim is None else function(input, dim, keepdim)
    values, axis = (input.flatten(), 0) if dim is None else (input, dim)
    count = (values == values).long().sum(axis, keepdim=True)
    middle = (count.masked_fill(count == 0, values.shape[axis]) - 1).clamp(min=0) // 2
    rank = middle if function is torch.nanmedian else torch.where(count < values.shape[axis], count, middle)
    if dim is None:
        spare = [values.new_full((1,), torch.nan)] if input.is_floating_point() else []  # the median of nothing
        return _ranked(torch.cat([values, *spare]), rank, 0)[0]
    return _entry_at(getattr(torch.return_types, function.__name__), input, rank, dim, keepdim)


def _mode(input, dim=-1, keepdim=False):
    """Return `torch.mode` of integers; under export, by comparing each pair of entries."""
    if not torch.compiler.is_exporting() or input.is_floating_point():
        return torch.mode(input, dim, keepdim)
    values = input.movedim(dim, -1).long()
    counts = (values[..., None] == values[..., None, :]).long().sum(-1)
    value = torch.where(counts == counts.amax(-1, True), values, values.amax(-1, True)).amin(-1, True)
    place = ((values == value) * torch.arange(values.shape[-1], device=input.device)).amax(-1, True)
    found = [each.movedim(-1, dim) if keepdim else each[..., 0] for each in (value.to(input.dtype), place)]
    return torch.return_types.mode(found)


def _running(combine, input, dim):
    """Combine each entry with all before it along `dim`, in steps that double."""
    values, places = input.movedim(dim, -1), torch.arange(input.shape[dim], device=input.device)
    for shift in [2**step for step in range(32)]:
        if torch.fx.experimental.symbolic_shapes.statically_known_true(input.shape[dim] <= shift):
            break
        earlier = values.index_select(-1, (places - shift).clamp(min=0))
        values = torch.where(places >= shift, combine(earlier, values), values)
    return values.movedim(-1, dim)


def _cumprod(input, dim, *, dtype=None):
    """Return `torch.cumprod`, by repeated doubling under export."""
    if not torch.compiler.is_exporting():
        return torch.cumprod(input, dim, dtype=dtype)
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.long)
    wide = torch.float64 if dtype.is_floating_point else dtype  # as torch's kernel, and no early part overflows
    values = input.to(dtype).to(wide)
    products, zeros = _running(torch.mul, values, dim), (values == 0).long()
    # After a zero the product stays what it is there, even if the later entries alone would overflow.
    is_after = zeros.cumsum(dim) > zeros
    rest = torch.where(is_after, values * 0, torch.where(values == 0, products, 0)).cumsum(dim)
    return torch.where(is_after, rest, products).to(dtype)


def _running_extreme(function, input, dim):
    """Return `torch.cummax` or `torch.cummin`, by repeated doubling under export."""
    if not torch.compiler.is_exporting():
        return function(input, dim)
    values = input.movedim(dim, -1)

    def better(earlier, later):
        old, new = values.gather(-1, earlier), values.gather(-1, later)
        return torch.where((new >= old if function is torch.cummax else new <= old) | (new != new), later, earlier)

    places = torch.arange(values.shape[-1], device=input.device).expand_as(values)
    places = _running(better, places, -1).movedim(-1, dim)
    return getattr(torch.return_types, function.__name__)((input.gather(dim, places), places))


def _unique_consecutive(input, return_inverse=False, return_counts=False):
    """Return `torch.unique_consecutive`; under export, from the places where the value changes."""
    if not torch.compiler.is_exporting():
        return torch.unique_consecutive(input, return_inverse=return_inverse, return_counts=return_counts)
    values, places = input.flatten(), torch.arange(input.numel(), device=input.device)
    is_first = (values != values[(places - 1).clamp(min=0)]) | (places == 0)
    found, runs = values[is_first], is_first.long().cumsum(0) - 1
    extras = [runs.view(input.shape)] if return_inverse else []
    extras += [runs.new_zeros(found.shape[0]).scatter_add(0, runs, torch.ones_like(runs))] if return_counts else []
    return (found, *extras) if extras else found


def _bincount(input, weights=None, minlength=0):
    """Return `torch.bincount`, by `scatter_add` under export."""
    if not torch.compiler.is_exporting():
        return torch.bincount(input, weights, minlength)
    length = torch.cat([input.long() + 1, input.new_full((1,), minlength, dtype=torch.long)]).max().item()
    torch._check(length >= 0)
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.long)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).scatter_add(0, input.long(), weights)
