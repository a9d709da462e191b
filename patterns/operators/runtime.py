"""Functions that the operator patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.sizes.runtime import _linspace, _one_hot, _span


def _triu_indices(row, col, offset=0, *, dtype=torch.long, device=None):
    """`torch.triu_indices` for dynamic sizes."""
    if not torch.compiler.is_exporting():
        return torch.triu_indices(row, col, offset, dtype=dtype, device=device)
    diagonals = torch.arange(col, device=device) - torch.arange(row, device=device)[:, None]
    return (diagonals >= offset).nonzero().T.to(dtype)


def _tril_indices(row, col, offset=0, *, dtype=torch.long, device=None):
    """`torch.tril_indices` for dynamic sizes."""
    if not torch.compiler.is_exporting():
        return torch.tril_indices(row, col, offset, dtype=dtype, device=device)
    diagonals = torch.arange(col, device=device) - torch.arange(row, device=device)[:, None]
    return (diagonals <= offset).nonzero().T.to(dtype)


def _open_one_hot(tensor, num_classes):
    """`one_hot` for a number of classes from the data, where -1 asks for as many as the tensor needs."""
    if not torch.compiler.is_exporting():
        return torch.nn.functional.one_hot(tensor, num_classes)
    given, needed = tensor.new_zeros(()) + num_classes, torch.cat([tensor.flatten(), tensor.new_zeros(1)]).max() + 1
    return _one_hot(tensor, torch.where(given == -1, needed, given))


def _combinations(input, r=2, with_replacement=False):
    """`torch.combinations`; pairs work for a dynamic length."""
    if not torch.compiler.is_exporting() or r != 2:
        return torch.combinations(input, r, with_replacement)
    return input[_triu_indices(input.shape[0], input.shape[0], int(not with_replacement), device=input.device).T]


def _window(shape, end, length, periodic, dtype, device):
    """`shape` maps the phase, from 0 to `end`, to the window's value. It rounds as torch does, so zeros stay zeros."""
    places = torch.arange(length, device=device)
    last = torch.ones_like(places).sum() - 1
    step = last.new_full((), end, dtype=torch.float64) / (last + periodic).clamp(min=1)
    dtype = dtype or torch.get_default_dtype()
    phase = places.to(dtype) * step.to(dtype)
    return torch.where(last == 0, 1, shape(phase, 2 * places > last + periodic))


def _hann_window(length, periodic=True, *, dtype=None, device=None):
    """`torch.hann_window` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.hann_window(length, periodic, dtype=dtype, device=device)
    return _window(lambda phase, _: 0.5 - 0.5 * phase.cos(), 2 * torch.pi, length, periodic, dtype, device)


def _hamming_window(length, periodic=True, alpha=0.54, beta=0.46, *, dtype=None, device=None):
    """`torch.hamming_window` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.hamming_window(length, periodic, alpha, beta, dtype=dtype, device=device)
    return _window(lambda phase, _: alpha - beta * phase.cos(), 2 * torch.pi, length, periodic, dtype, device)


def _blackman_window(length, periodic=True, *, dtype=None, device=None):
    """`torch.blackman_window` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.blackman_window(length, periodic, dtype=dtype, device=device)

    def shape(phase, _):
        return 0.08 * (4 * phase).cos() - 0.5 * (2 * phase).cos() + 0.42

    return _window(shape, torch.pi, length, periodic, dtype, device)


def _bartlett_window(length, periodic=True, *, dtype=None, device=None):
    """`torch.bartlett_window` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.bartlett_window(length, periodic, dtype=dtype, device=device)
    return _window(lambda phase, is_late: torch.where(is_late, 2 - phase, phase), 2, length, periodic, dtype, device)


def _logspace(start, end, steps, base=10.0, *, dtype=None, device=None):
    """`torch.logspace` for a dynamic number of steps."""
    if not torch.compiler.is_exporting():
        return torch.logspace(start, end, steps, base, dtype=dtype, device=device)
    dtype, zero = dtype or torch.get_default_dtype(), torch.zeros((), dtype=torch.float64, device=device)
    start, end = [(zero + each).to(dtype) for each in (start, end)]  # as torch's kernel rounds them
    return (base ** _linspace(start, end, steps, torch.float64, device)).to(dtype)


def _rfftfreq(n, d=1.0, *, dtype=None, device=None):
    """`torch.fft.rfftfreq` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.fft.rfftfreq(n, d, dtype=dtype, device=device)
    step = 1 / torch.scalar_tensor(n * d, dtype=torch.float64)  # as a number it would raise for no samples
    return torch.arange(n // 2 + 1, device=device).to(dtype or torch.get_default_dtype()) * step


def _fft(transform, input, n, dim=-1, norm=None):
    """Call a transform of `torch.fft`, whose input export could not tell whether to pad or to crop to length `n`."""
    if not torch.compiler.is_exporting():
        return transform(input, n, dim, norm)
    torch._check(n >= 1)
    places = torch.arange(n // 2 + 1 if transform is torch.fft.irfft else n, device=input.device)
    rows = input.movedim(dim, -1)  # along another axis, export would compare the length with other sizes
    fitted = torch.nn.functional.pad(rows, (0, 1)).index_select(-1, places.clamp(max=rows.shape[-1]))
    return transform(fitted, n, -1, norm).movedim(-1, dim)


def _fftfreq(n, d=1.0, *, dtype=None, device=None):
    """`torch.fft.fftfreq` for a dynamic length."""
    if not torch.compiler.is_exporting():
        return torch.fft.fftfreq(n, d, dtype=dtype, device=device)
    places, step = torch.arange(n, device=device), 1 / torch.scalar_tensor(n * d, dtype=torch.float64)
    return torch.where(2 * places < n, places, places - n).to(dtype or torch.get_default_dtype()) * step


def _affine_grid(theta, size, align_corners=None):
    """`affine_grid` for a dynamic size."""
    if not torch.compiler.is_exporting():
        return torch.nn.functional.affine_grid(theta, size, align_corners)
    axes = []
    for count in size[2:]:
        places = torch.arange(count, device=theta.device).to(theta.dtype)
        span = places.max().clamp(min=1) if align_corners else places.max() + 1
        axes.append((2 * places - places.max()) / span)
    base = [*torch.meshgrid(*axes, indexing="ij")[::-1], theta.new_ones(list(size[2:]))]
    return torch.einsum("...j,nij->n...i", torch.stack(base, -1), theta)


def _cdist(x1, x2, p=2.0, compute_mode="use_mm_for_euclid_dist_if_necessary"):
    """`torch.cdist`, which asks whether there are no rows, and uses a matrix product above 25 of them."""
    if not torch.compiler.is_exporting():
        return torch.cdist(x1, x2, p, compute_mode)

    def direct():  # unlike a norm, cdist passes over NaN for an infinite p, and keeps it for 0
        gaps = x1[..., None, :] - x2[..., None, :, :]
        gaps = gaps.masked_fill(gaps.isnan(), 0) if p == torch.inf else gaps if p else gaps.abs().ceil().clamp(max=1)
        return torch.linalg.vector_norm(gaps, p or 1, dim=-1)

    if p != 2 or compute_mode.startswith("donot"):
        return direct()
    first, second = x1.pow(2).sum(-1, keepdim=True), x2.pow(2).sum(-1, keepdim=True)
    left, right = [-2 * x1, first, torch.ones_like(first)], [x2, torch.ones_like(second), second]
    by_product = (torch.cat(left, -1) @ torch.cat(right, -1).mT).clamp(min=0).sqrt()
    is_large = (x1.shape[-2] > 25) | (x2.shape[-2] > 25) | (compute_mode == "use_mm_for_euclid_dist")
    if torch.fx.experimental.symbolic_shapes.statically_known_true(is_large):
        return by_product
    return torch.where(torch.full((), is_large, dtype=torch.bool, device=x1.device), by_product, direct())


def _cosine_similarity(x1, x2, dim=1, eps=1e-8):
    """`cosine_similarity`, which asks whether a size is 1 before it broadcasts."""
    if not torch.compiler.is_exporting():
        return torch.cosine_similarity(x1, x2, dim, eps)
    dtype = torch.result_type(x1, x2)  # for integers: torch normalises floats in their own dtype
    operands = [each if each.is_floating_point() else each.to(dtype) for each in torch.broadcast_tensors(x1, x2)]
    x1, x2 = [each / torch.linalg.vector_norm(each, dim=dim, keepdim=True).clamp(min=eps) for each in operands]
    return (x1 * x2).sum(dim)


def _multi_dot(tensors):
    """Return `multi_dot`; under export from left to right, since the best order depends on the sizes."""
    if not torch.compiler.is_exporting():
        return torch.linalg.multi_dot(tensors)
    product = tensors[0]
    for factor in tensors[1:]:
        product = product @ factor
    return product


def _cov(input, *, correction=1):
    """Return `torch.cov` for dynamic sizes."""
    if not torch.compiler.is_exporting():
        return torch.cov(input, correction=correction)
    centred = input - input.mean(-1, keepdim=True)
    return torch.inner(centred, centred) / torch.sym_max(input.shape[-1] - correction, 0)


def _unravel_index(indices, shape):
    """`torch.unravel_index` for dynamic sizes."""
    if not torch.compiler.is_exporting():
        return torch.unravel_index(indices, shape)
    places, indices = [], indices.long()
    for size in shape[::-1]:
        size = torch.full((), size, device=indices.device)
        places, indices = [indices % size, *places], indices // size
    return tuple(places)


def _fill_diagonal_(input, fill_value):
    """`fill_diagonal_` of a matrix with dynamic sizes."""
    if not torch.compiler.is_exporting() or input.dim() != 2:
        return input.fill_diagonal_(fill_value)
    rows, columns = [torch.arange(size, device=input.device) for size in input.shape]
    return input.masked_fill_(rows[:, None] == columns, fill_value)


def _roll(input, shifts, dims=None):
    """`roll` along axes that may be empty."""
    if not torch.compiler.is_exporting():
        return input.roll(shifts, () if dims is None else dims)
    if dims is None:
        return _roll(input.flatten(), shifts, 0).reshape(input.shape)
    for shift, dim in zip(*[each if isinstance(each, (tuple, list)) else [each] for each in (shifts, dims)]):
        size = torch.full((), input.shape[dim], device=input.device).clamp(min=1)
        input = input.index_select(dim, (torch.arange(input.shape[dim], device=input.device) - shift) % size)
    return input


def _diff(input, n=1, dim=-1, prepend=None, append=None):
    """`diff` along an axis that may be empty."""
    if not torch.compiler.is_exporting():
        return torch.diff(input, n, dim, prepend, append)
    input = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    for _ in range(n):
        places = torch.arange(torch.sym_max(input.shape[dim] - 1, 0), device=input.device)
        later, earlier = input.index_select(dim, places + 1), input.index_select(dim, places)
        input = later ^ earlier if input.dtype == torch.bool else later - earlier
    return input


def _running_extreme(name, input, dim):
    """`cummax` or `cummin` along an axis that may be empty."""
    if not torch.compiler.is_exporting():
        return getattr(input, name)(dim)
    sizes = list(input.shape)
    sizes[dim] = 1
    found = getattr(torch.cat([input, input.new_zeros(sizes)], dim), name)(dim)
    return getattr(torch.return_types, name)([each.narrow(dim, 0, input.shape[dim]) for each in found])


def _logsumexp(input, dim, keepdim=False):
    """`logsumexp` of a tensor that may be empty."""
    if not torch.compiler.is_exporting() or not input.is_floating_point():
        return input.logsumexp(dim, keepdim)
    top = input.detach()
    for axis in dim if isinstance(dim, (tuple, list)) else [dim]:
        sizes = list(top.shape)
        sizes[axis] = 1
        top = torch.cat([top, top.new_full(sizes, -torch.inf)], axis).amax(axis, keepdim=True)
    top = top.masked_fill(top.isinf(), 0)
    result = (input - top).exp().sum(dim, keepdim=True).log() + top
    return result if keepdim else result.squeeze(dim)


def _chunk(input, chunks, dim=0):
    """`chunk` along a dynamic axis. Under export, the chunks that a short axis lacks are empty."""
    if not torch.compiler.is_exporting():
        return input.chunk(chunks, dim)
    size = (input.shape[dim] + chunks - 1) // chunks
    return tuple([input.index_select(dim, _span(input, dim, at * size, (at + 1) * size)) for at in range(chunks)])


def _all_chunks(input, chunks, dim=0):
    """`_chunk` for an axis that export knows to give that many."""
    size, is_known = input.shape[dim], torch.fx.experimental.symbolic_shapes.statically_known_true
    if torch.compiler.is_exporting() and not is_known(size > (chunks - 1) ** 2) and not is_known(size % chunks == 0):
        raise NotImplementedError("at some sizes, `chunk` may give fewer chunks than it is asked for")
    return _chunk(input, chunks, dim)


def _tensor_split(input, sections, dim=0):
    """`tensor_split` along a dynamic axis."""
    if not torch.compiler.is_exporting():
        return input.tensor_split(sections, dim)
    size = input.shape[dim]
    if isinstance(sections, int):
        sections = [at * (size // sections) + torch.sym_min(at, size % sections) for at in range(1, sections)]
    ends = [0, *sections, size]
    return tuple([input.index_select(dim, _span(input, dim, start, stop)) for start, stop in zip(ends, ends[1:])])


def _pool_windows(input, rank, kernel_size, stride):
    """The last `rank` axes as windows, whose own axes come last."""
    kernels, strides = [
        (list(each) * rank)[:rank] if isinstance(each, (tuple, list)) else [each] * rank
        for each in (kernel_size, kernel_size if stride is None or stride in ((), []) else stride)
    ]
    first = input.dim() - rank
    for axis, (kernel, step) in enumerate(zip(kernels, strides), first):
        starts = step * torch.arange((input.shape[axis] - kernel) // step + 1, device=input.device)
        places = starts[:, None] + torch.arange(kernel, device=input.device)
        input = input[(slice(None),) * axis + (places,)].movedim(axis + 1, -1)
    return input


def _window_max(rank, input, kernel_size, stride=None):
    """`max_pool` over `rank` axes with a dynamic kernel."""
    if not torch.compiler.is_exporting():
        return getattr(torch.nn.functional, f"max_pool{rank}d")(input, kernel_size, stride)
    return _pool_windows(input, rank, kernel_size, stride).amax(list(range(-rank, 0)))


def _window_mean(rank, input, kernel_size, stride=None):
    """`avg_pool` over `rank` axes with a dynamic kernel."""
    if not torch.compiler.is_exporting():
        return getattr(torch.nn.functional, f"avg_pool{rank}d")(input, kernel_size, stride)
    return _pool_windows(input, rank, kernel_size, stride).mean(list(range(-rank, 0)))


def _max_pool1d(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    """`max_pool1d`, which pins its length. `max_pool2d` does not."""
    functional = torch.nn.functional
    if not torch.compiler.is_exporting():
        return functional.max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    options = [kernel_size, kernel_size if stride is None else stride, padding, dilation]
    options = [each[0] if isinstance(each, (tuple, list)) else each for each in options]
    pairs = [(unit, each) for unit, each in zip((1, 1, 0, 1), options)]
    pooled = functional.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode=ceil_mode, return_indices=return_indices)
    return tuple([each.squeeze(-2) for each in pooled]) if return_indices else pooled.squeeze(-2)


def _adaptive_pool(name, input, output_size):
    """The adaptive pooling of that name; under export by masks, which ask nothing about either size."""
    if not torch.compiler.is_exporting():
        return getattr(torch.nn.functional, name)(input, output_size)
    rank, is_max = int(name[-2]), "max" in name
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
    for axis, count in enumerate(sizes, -rank):
        if count is not None:
            values, length = input.movedim(axis, -1)[..., None, :], input.shape[axis]
            places, bins = torch.arange(length, device=input.device), torch.arange(count, device=input.device)[:, None]
            inside = ((places + 1) * count > bins * length) & (places * count < (bins + 1) * length)
            if is_max:
                input = torch.where(inside, values, float("-inf")).amax(-1).movedim(-1, axis)
            else:  # a sum in float16 would overflow long before the mean does
                total = torch.where(inside, values, 0).sum(-1, dtype=torch.promote_types(input.dtype, torch.float32))
                input = (total / inside.sum(-1)).to(input.dtype).movedim(-1, axis)
    return input


def _area(input, size, **options):
    """Return `interpolate` in area mode, which is adaptive pooling."""
    return _adaptive_pool(f"adaptive_avg_pool{input.dim() - 2}d", input, size)


def _pooled(layer, input):
    """Return `layer(input)` for a pooling layer that export cannot follow, and None for any other."""
    nn = torch.nn
    if type(layer) is nn.MaxPool1d:
        options = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices
        return _max_pool1d(input, *options)
    for kind, rank in [(kind, rank) for kind in ("Avg", "Max") for rank in (1, 2, 3)]:
        if type(layer) is getattr(nn, f"Adaptive{kind}Pool{rank}d") and not getattr(layer, "return_indices", False):
            return _adaptive_pool(f"adaptive_{kind.lower()}_pool{rank}d", input, layer.output_size)
    return None


def _at_once(compute):
    """Return `compute()`, on real tensors even while export traces."""
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        return compute()
    with torch.utils._python_dispatch._disable_current_modes():
        return compute()


def _with_traced_strides(x):
    """`x`, stored as it was while tracing, whatever strides the program's inputs have."""
    if not torch.compiler.is_exporting():
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)
