"""Functions that all-at-once copies into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.ragged.runtime import _by_length
from autofix.rewrite.toolkit import NEEDS


def _owners(lengths, rows):
    """Return, for each row, the number of the segment that holds it."""
    torch._check(((lengths.sum() == rows.shape[0]) & (lengths >= 0).all()).long().item() > 0)
    ends = lengths.to(rows.device).cumsum(0)
    return ends.new_zeros(rows.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def _repeat_places(counts):
    """Return `torch.repeat_interleave(counts)`, in time that grows only with its length."""
    ends, total = counts.cumsum(0), counts.sum().item()
    torch._check(total >= 0)
    return ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:total]


def _slice_end(ends, size, in_floats=None):
    """Return where Python puts each of these ends of a slice."""
    if in_floats is not None:  # a sum past int64 has wrapped around
        ends = torch.where(in_floats.abs() < 2.0**62, ends, in_floats.sign().long() * size)
    return torch.where(ends < 0, ends + size, ends).clamp(min=0).clamp(max=size)


def _per_segment(reduce, rows, owners, lengths):
    """Return the reduction of each segment's rows."""
    column, shape = (-1, *[1] * (rows.dim() - 1)), (lengths.shape[0], *rows.shape[1:])
    if NEEDS.amax and reduce == "amax":
        return rows.new_full(shape, -torch.inf).scatter_reduce(0, owners.view(column).expand_as(rows), rows, "amax")
    # Blocks of a segment are summed first, since one long running sum would drift.
    blocks, count = owners + torch.arange(rows.shape[0], device=rows.device) // 128, shape[0] + rows.shape[0] // 128 + 1
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sums = wide.new_zeros(count, *shape[1:]).scatter_add(0, blocks.view(column).expand_as(rows), wide).double()
    total = sums.new_zeros(shape).index_add(0, owners.new_zeros(count).scatter(0, blocks, owners), sums)
    return (total / lengths.to(total).view(column) if NEEDS.mean and reduce == "mean" else total).to(rows.dtype)


def _running(accumulate, rows, lengths):
    """Return `accumulate(segment, 0)` for each segment. One more is added, since all the others may be empty."""
    lengths, rows = torch.cat([lengths, lengths.new_ones(1)]), torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    return _by_length(lambda _, batch: accumulate(batch, 1), lengths, [rows], [0], 0)[:-1]


def _segment_softmax(rows, owners, lengths):
    weights = (rows - _per_segment("amax", rows.detach(), owners, lengths).index_select(0, owners)).double().exp()
    totals = weights.new_zeros(lengths.shape[0], *rows.shape[1:]).index_add(0, owners, weights)
    return (weights / totals.index_select(0, owners)).to(rows.dtype)


def _segment_variance(rows, owners, lengths, correction):
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    wide = wide - _per_segment("amax", wide.detach(), owners, lengths)[owners]  # so that equal rows give exactly 0
    squares = _per_segment("sum", (wide - _per_segment("mean", wide, owners, lengths)[owners]) ** 2, owners, lengths)
    return (squares / (lengths.to(wide) - correction).clamp(min=0).view(-1, *[1] * (rows.dim() - 1))).to(rows.dtype)


def _segment_logsumexp(rows, owners, lengths):
    top = _per_segment("amax", rows.detach(), owners, lengths)
    top = top.masked_fill(top.isinf(), 0)
    return top + _per_segment("sum", (rows - top.index_select(0, owners)).exp(), owners, lengths).log()


def _segment_log_softmax(rows, owners, lengths):
    rows = rows - _per_segment("amax", rows.detach(), owners, lengths).index_select(0, owners)
    return rows - _per_segment("sum", rows.exp(), owners, lengths).log().index_select(0, owners)


def _row_of_each(rows, lengths, place):
    """Return `segment[place]` for each segment."""
    torch._check(((lengths > place) & (lengths >= -place)).all().long().item() > 0)
    return rows.index_select(0, (lengths.cumsum(0) - lengths * (place >= 0) + place).to(rows.device))


def _convolving_apart(function, owners, count, *packed):
    """Return `function(*packed)`, in which each `conv1d` sees zeros between one of `count` segments and the next."""

    def convolve(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        gap = ((weight.shape[2] - 1) * (dilation if isinstance(dilation, int) else dilation[0]) + 1) // 2
        places = torch.arange(input.shape[-1], device=input.device) + gap * owners
        spread = input.new_zeros(*input.shape[:-1], input.shape[-1] + gap * count + 2).index_copy(-1, places, input)
        result = torch.conv1d(spread, weight, bias, stride, padding, dilation, groups)
        torch._check(result.shape[-1] == spread.shape[-1])
        return result.index_select(-1, places)

    class Apart(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, operator, types, args=(), kwargs=None):
            return (convolve if operator is torch.conv1d else operator)(*args, **(kwargs or {}))

    with Apart():
        return function(*packed)


def _chunk_places(total, size, device):
    """Return the places of each chunk, with the last one filled up so that there is one; and its own places."""
    count = torch.scalar_tensor((total + size - 1) // size, dtype=torch.long).item()
    rest = torch.scalar_tensor((total - 1) % size + 1, dtype=torch.long).item()
    torch._check(count >= 1)
    torch._check(rest >= 1)
    places = torch.arange(count, device=device)[:, None] * size + torch.arange(size, device=device)
    return places.clamp(max=total - 1), total - rest + torch.arange(rest, device=device)
