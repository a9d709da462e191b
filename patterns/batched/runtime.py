"""Functions that all-at-once copies into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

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


def _slice_end(ends, size):
    """Return where Python puts each of these ends of a slice."""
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


def _segment_softmax(rows, owners, lengths):
    weights = (rows - _per_segment("amax", rows.detach(), owners, lengths).index_select(0, owners)).double().exp()
    totals = weights.new_zeros(lengths.shape[0], *rows.shape[1:]).index_add(0, owners, weights)
    return (weights / totals.index_select(0, owners)).to(rows.dtype)


def _segment_variance(rows, owners, lengths, correction):
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    wide = wide - _per_segment("amax", wide.detach(), owners, lengths)[owners]  # so that equal rows give exactly 0
    squares = _per_segment("sum", (wide - _per_segment("mean", wide, owners, lengths)[owners]) ** 2, owners, lengths)
    return (squares / (lengths.to(wide) - correction).clamp(min=0).view(-1, *[1] * (rows.dim() - 1))).to(rows.dtype)
