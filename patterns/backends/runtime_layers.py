"""Layers and scatters with options that a back end lacks. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _grouped_conv(conv, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """Return `conv(...)` for a dynamic number of groups. Under export it multiplies each group's windows."""
    if not torch.compiler.is_exporting():
        return conv(input, weight, bias, stride, padding, dilation, groups)
    rank = weight.dim() - 2
    options = [
        (each * rank)[:rank] if isinstance(each, (tuple, list)) else [each] * rank
        for each in (stride, padding, dilation)
    ]
    windows = input if input.dim() == weight.dim() else input[None]
    for size, step, pad, gap in zip(weight.shape[2:], *options):
        span = gap * (size - 1)
        sides = (span // 2, span - span // 2) if pad == "same" else (0, 0) if pad == "valid" else (pad, pad)
        windows = torch.nn.functional.pad(windows.movedim(2, -1), sides)
        starts = step * torch.arange((windows.shape[-1] - span - 1) // step + 1, device=input.device)
        windows = windows[..., gap * torch.arange(size, device=input.device)[:, None] + starts]
    windows = windows.permute(0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2))
    kernels = weight.flatten(1).unflatten(0, (groups, -1))
    output = kernels @ windows.reshape(windows.shape[0], groups, kernels.shape[-1], -1)
    output = output.reshape(windows.shape[0], weight.shape[0], *windows.shape[-rank:])
    if bias is not None:
        output = output + bias.view(-1, *[1] * rank)
    return output if input.dim() == weight.dim() else output[0]


def _grouped_deconv(conv, input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    """Return a transposed `conv(...)` for a dynamic number of groups. Under export it adds up each group's windows."""
    if not torch.compiler.is_exporting():
        return conv(input, weight, bias, stride, padding, output_padding, groups, dilation)
    rank, given = weight.dim() - 2, (stride, padding, output_padding, dilation)
    options = [(each * rank)[:rank] if isinstance(each, (tuple, list)) else [each] * rank for each in given]
    batch = input if input.dim() == weight.dim() else input[None]
    output = weight.flatten(1).unflatten(0, (groups, -1)).mT @ batch.flatten(2).unflatten(1, (groups, -1))
    output = output.reshape(batch.shape[0], groups * weight.shape[1], *weight.shape[2:], *batch.shape[2:])
    for axis, (size, count, step, pad, extra, gap) in enumerate(zip(weight.shape[2:], batch.shape[2:], *options)):
        terms = output.movedim((2, 2 + rank - axis), (-2, -1)).flatten(-2)
        taps, starts = [torch.arange(each, device=input.device) for each in (size, count)]
        places, length = (gap * taps[:, None] + step * starts).flatten(), gap * (size - 1) + step * (count - 1) + 1
        output = terms.new_zeros(*terms.shape[:-1], length + extra).scatter_add(-1, places.expand_as(terms), terms)
        output = output.index_select(-1, torch.arange(pad, length + extra - pad, device=input.device))
    if bias is not None:
        output = output + bias.view(-1, *[1] * rank)
    return output if input.dim() == weight.dim() else output[0]


def _average_pool(
    pool, input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None
):
    """Return `pool(...)` with a divisor of its own. Under export the plain average is scaled back to the sum."""
    if not torch.compiler.is_exporting() or divisor_override is None:
        return pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    rank = int(pool.__name__[-2])
    sizes = (kernel_size * rank)[:rank] if isinstance(kernel_size, (tuple, list)) else [kernel_size] * rank
    return pool(input, kernel_size, stride, padding) * (torch.Size(sizes).numel() / divisor_override)


def _cross_entropy(input, target, weight=None, *, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    """Return `cross_entropy` with smoothed labels; under export, from `log_softmax`."""
    functional, options = torch.nn.functional, {"ignore_index": ignore_index, "reduction": reduction}
    # Without smoothing, a class with a score of -inf does not count, and 0 times that would be NaN.
    if not torch.compiler.is_exporting() or target.is_floating_point() or not label_smoothing:
        return functional.cross_entropy(input, target, weight, label_smoothing=label_smoothing, **options)
    scores = input.log_softmax(min(1, input.dim() - 1)).movedim(min(1, input.dim() - 1), -1)
    weight = scores.new_ones(scores.shape[-1]) if weight is None else weight
    is_counted = target != ignore_index
    place = (target * is_counted)[..., None]
    own = (scores * weight).gather(-1, place)[..., 0]
    losses = torch.where(is_counted, (label_smoothing - 1) * own - label_smoothing * (scores * weight).mean(-1), 0)
    if reduction == "mean":
        return losses.sum() / (weight[place][..., 0] * is_counted).sum()
    return losses.sum() if reduction == "sum" else losses


def _scatter_reduce(input, dim, index, src, reduce, *, include_self=True):
    """Return `scatter_reduce`. Under export a mean is a sum over a count."""
    if not torch.compiler.is_exporting() or reduce != "mean":
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    src = src[tuple([slice(size) for size in index.shape])]
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    totals = (input if include_self else input.masked_fill(counts > 0, 0)).scatter_add(dim, index, src)
    counts = counts + 1 if include_self else counts.clamp(min=1)
    return totals / counts if input.is_floating_point() else totals // counts


def _index_reduce(input, dim, index, source, reduce, *, include_self=True):
    """Return `index_reduce`, through `scatter_reduce` under export."""
    if not torch.compiler.is_exporting():
        return input.index_reduce(dim, index, source, reduce, include_self=include_self)
    places = index.long().expand_as(source.movedim(dim, -1)).movedim(-1, dim)
    return _scatter_reduce(input, dim, places, source, reduce, include_self=include_self)


def _in_place(function, input, *args, **kwargs):
    """Write the result of `function(input, ...)` into `input`."""
    return input.copy_(function(input.clone(), *args, **kwargs))


def _attend(attention, query, *args, key_padding_mask, **kwargs):
    """Call an `nn.MultiheadAttention`. Under export, a row that is all padding gets the bias alone, as in torch."""
    if not torch.compiler.is_exporting() or key_padding_mask is None:
        return attention(query, *args, key_padding_mask=key_padding_mask, **kwargs)
    is_padding = key_padding_mask if key_padding_mask.dtype == torch.bool else key_padding_mask == -torch.inf
    is_empty = is_padding.all(-1, keepdim=True)
    mask = is_padding & ~is_empty if is_padding is key_padding_mask else key_padding_mask.masked_fill(is_empty, 0)
    output, weights = attention(query, *args, key_padding_mask=mask, **kwargs)
    is_empty = (is_empty[..., None] if attention.batch_first else is_empty).to(output.dtype)
    bias = 0 if attention.out_proj.bias is None else attention.out_proj.bias
    return output * (1 - is_empty) + bias * is_empty, weights
