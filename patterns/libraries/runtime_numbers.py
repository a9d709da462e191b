"""numpy's arithmetic, which numpy-to-torch copies into the patched file. It may use nothing but torch."""

# mypy: ignore-errors
import torch


def _whole_quotient(dividend, divisor):
    """`dividend // divisor` for integers. As in numpy, a divisor of 0 gives 0."""
    return torch.where(divisor == 0, 0, dividend // (divisor + (divisor == 0)))


def _whole_remainder(dividend, divisor):
    """`dividend % divisor` for integers. As in numpy, a divisor of 0 gives 0."""
    return torch.remainder(dividend, divisor + (divisor == 0))


def _as_array(numbers):
    """Return a list as the tensor that numpy would make of it, in which floats are float64."""
    tensor = torch.tensor(numbers)
    return torch.tensor(numbers, dtype=torch.float64) if tensor.is_floating_point() else tensor


def _float_range(start, stop, step, dtype):
    """numpy's `arange` for floats, which steps by the distance between its first two values, and may be empty."""
    if not torch.fx.experimental.symbolic_shapes.statically_known_true(stop >= start if step > 0 else stop <= start):
        stop = (torch.sym_max if step > 0 else torch.sym_min)(stop, start)
    count = torch.arange(start, stop, step, dtype=torch.float64).shape[0]
    first, second = [torch.scalar_tensor(each, dtype=torch.float64).to(dtype) for each in (start, start + step)]
    return first + torch.arange(count, dtype=dtype) * (second - first)


def _sticking(factors, dim):
    """Return factors whose `cumprod` stays 0 or infinite once it is, as numpy's does. torch's runs in float64."""
    sizes = factors.cumprod(dim).abs()
    is_lost = (sizes == 0) | sizes.isinf()
    return torch.where(is_lost & (is_lost.cumsum(dim) == 1), factors * sizes, factors)


def _sign(values):
    """numpy's `sign`, which keeps NaN. torch's gives 0."""
    return values.sign() + values.clamp(0, 0)


def _peak_to_peak(values, *args, **kwargs):
    return values.amax(*args, **kwargs) - values.amin(*args, **kwargs)


def _or_nan(values, dim=None):
    """Return the values, with one NaN along `dim` if they have none. numpy's median of nothing is NaN."""
    size = values.numel() if dim is None else values.shape[dim]
    if torch.fx.experimental.symbolic_shapes.statically_known_true(size > 0):
        return values
    rows = values.flatten() if dim is None else values.movedim(dim, 0)
    length = torch.scalar_tensor(size, dtype=torch.long).clamp(min=1).item()
    torch._check(length >= 1)
    rows = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), torch.nan)])[torch.arange(length, device=rows.device)]
    return rows.view(-1, *[1] * (values.dim() - 1)) if dim is None else rows.movedim(0, dim)


def _quantile(values, q, dim=None, *, keepdim=False, midpoint=False):
    """numpy's `quantile`, for any number of values. torch's own takes at most 2**24."""
    rows = (values.flatten() if dim is None else values.movedim(dim, -1)).sort(-1).values
    places = (q.flatten() * (rows.shape[-1] - 1)).to(rows.device)
    # numpy reads the next value even where its weight is 0, so an infinite one gives NaN.
    following = places.ceil() if midpoint else (places.floor() + 1).clamp(max=rows.shape[-1] - 1)
    low, high = [rows.index_select(-1, each.long()) for each in (places.floor(), following)]
    found = (low + high) / 2 if midpoint else low.lerp(high, places - places.floor())
    found = torch.where(rows.isnan().any(-1, keepdim=True), torch.nan, found).movedim(-1, 0)
    if keepdim:
        found = found.view(-1, *[1] * values.dim()) if dim is None else found.unsqueeze(dim % values.dim() + 1)
    return found if q.dim() else found[0]


def _sorted_places(ordered, values, side="left"):
    """numpy's `searchsorted` in floats, for which NaN comes last. torch's own takes it for less than any value."""
    values = values if isinstance(values, torch.Tensor) else torch.scalar_tensor(values, dtype=torch.float64)
    known = (~ordered.isnan()).sum()
    places = torch.searchsorted(ordered.masked_fill(ordered.isnan(), torch.inf), values, side=side).minimum(known)
    return torch.where(values != values, known if side == "left" else known + ordered.isnan().sum(), places)


def _norm(values, ord, dim=None, keepdim=False):
    """numpy's `norm`, which is 0 for no entries. One more zero along each axis changes no norm of a positive order."""
    axes = range(values.dim()) if dim is None else dim if isinstance(dim, tuple) else [dim]
    for axis in axes if isinstance(ord, (int, float)) and ord > 0 else ():
        sizes = list(values.shape)
        sizes[axis] = 1
        values = torch.cat([values, values.new_zeros(sizes)], axis)
    return torch.linalg.norm(values, ord, dim, keepdim)


def _padded(values, widths, mode="constant", constant_values=0):
    """numpy's `pad`, whose widths may exceed the array's size."""
    widths = widths if isinstance(widths, (tuple, list)) else [widths]
    pairs = widths if isinstance(widths[0], (tuple, list)) else [widths]
    for axis, size in enumerate(values.shape):
        before, after = pairs[axis % len(pairs)][0], pairs[axis % len(pairs)][-1]
        if mode == "constant":
            parts = [
                values.new_full((*values.shape[:axis], n, *values.shape[axis + 1 :]), constant_values)
                for n in (before, after)
            ]
            values = torch.cat([parts[0], values, parts[1]], axis)
            continue
        places = torch.arange(-before, size + after, device=values.device)
        if mode == "edge":
            places = places.clamp(0, size - 1)
        else:
            period = {"wrap": size, "symmetric": 2 * size, "reflect": torch.sym_max(2 * size - 2, 1)}[mode]
            places = places % torch.scalar_tensor(period, dtype=torch.long)
            places = torch.where(places < size, places, period - places - (1 if mode == "symmetric" else 0))
        values = values.index_select(axis, places)
    return values


def _convolved(values, kernel, mode="full"):
    """numpy's `convolve`. Padding with zeros would make NaN of an infinite weight."""
    size, width = values.shape[0], kernel.shape[0]
    short, long = torch.sym_min(size, width), torch.sym_max(size, width)
    start, count = {
        "full": (0, size + width - 1),
        "same": ((short - 1) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    places = torch.arange(count, device=values.device)[:, None] + start - torch.arange(width, device=values.device)
    terms = values[places.clamp(0, size - 1)] * kernel.to(values.device)
    return torch.where((places >= 0) & (places < size), terms, 0).sum(1)


def _interpolated(points, knots, values):
    """numpy's `interp`, which starts from the other knot if the first gives NaN."""
    knots, values, last = knots.to(points.device), values.to(points.device), knots.shape[0] - 1
    torch._check((knots >= knots.cummax(0).values).all().long().item() > 0)
    flat = points.flatten()
    passed = torch.searchsorted(knots.contiguous(), flat.contiguous(), right=True)
    low, high = (passed - 1).clamp(min=0), passed.clamp(max=last)
    slope = (values[high] - values[low]) / (knots[high] - knots[low])
    line, other = [slope * (flat - knots[end]) + values[end] for end in (low, high)]
    line = torch.where(
        line.isnan(), torch.where(other.isnan() & (values[low] == values[high]), values[low], other), line
    )
    line = torch.where((low == high) | (flat == knots[low]), values[low], line)
    return torch.where(flat.isnan() & (torch.full_like(passed, last) > 0), flat, line).view(points.shape)


def _digitized(values, edges, right=False):
    """numpy's `digitize`, whose edges may rise or fall."""
    are_whole = not values.is_floating_point() and not edges.is_floating_point()
    values, edges = [x.to(values.device, torch.long if are_whole else torch.float64) for x in (values, edges)]
    # There may be no edges. numpy takes them to fall unless they are all equal or rise, which NaN never does.
    first = torch.cat([edges, edges.new_zeros(1)])[0]
    falls = ((edges != first).sum() > first.isnan()) & ~(edges > first).any()
    search = torch.searchsorted if are_whole else _sorted_places
    places = search(torch.where(falls, edges.flip(0), edges), values, side="left" if right else "right")
    return torch.where(falls, edges.shape[0] - places, places)


def _deleted(values, places, dim=None):
    """numpy's `delete`."""
    values, dim = (values.flatten(), 0) if dim is None else (values, dim)
    kept = values.new_ones(values.shape[dim], dtype=torch.long)
    kept = kept.index_put((places.to(values.device).reshape(-1),), kept.new_zeros(()))
    return values.index_select(dim, kept.nonzero()[:, 0])
