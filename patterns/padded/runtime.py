"""Functions that the padding patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.ragged.runtime import _runs


def _masked(tensor, dim, size, fill=0):
    """The tensor with `fill` in its padding, which starts at `size` along `dim`."""
    is_padding = torch.arange(tensor.shape[dim], device=tensor.device) >= size
    return tensor.masked_fill(is_padding.reshape(-1, *[1] * (tensor.dim() - dim % tensor.dim() - 1)), fill)


def _conv_size(conv, dim, size):
    """The size that a convolution gives along `dim`, which counts from the end."""
    if conv.padding == "same":
        return size
    padding = 0 if conv.padding == "valid" else conv.padding[dim]
    return (size + 2 * padding - conv.dilation[dim] * (conv.kernel_size[dim] - 1) - 1) // conv.stride[dim] + 1


def _from_front(index, size):
    """A negative index counts from the true end, not from the end of the padding."""
    return torch.where(index < 0, index + size, index)


def _fixed_repeated(most, rows, *runs):
    """For each of `rows`, `[value] * count` for each `(value, count)` of `runs`, padded to `most`; and the length."""
    values, counts = _runs(rows, runs)
    ends = counts.cumsum(0)
    runs_before = (torch.arange(most, device=ends.device)[:, None] >= ends).long().sum(1)
    return values.index_select(0, runs_before.clamp(max=values.shape[0] - 1)), counts.sum()


def _fixed_prefixes(row, lengths, batch_first=False, padding_value=0.0):
    """`pad_sequence([row[:n] for n in lengths], ...)`, padded on to the whole row."""
    is_padding = torch.arange(row.shape[0], device=row.device) >= lengths.to(row.device)[:, None]
    is_padding = is_padding.reshape(*is_padding.shape, *[1] * (row.dim() - 1))
    padded = torch.where(is_padding, row.new_full((), padding_value), row)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def _true_shape(tensor, sizes, checks=()):
    """The tensor's shape, with `sizes` for its padded axes. It is all -1 unless all `checks` hold."""
    shape = [torch.full((), size, device=tensor.device) for size in tensor.shape]
    shape = [sizes[axis].to(size) if axis in sizes else size for axis, size in enumerate(shape)]
    shape = torch.stack(shape) if shape else torch.zeros(0, dtype=torch.long, device=tensor.device)
    for check in checks:
        shape = torch.where(check, shape, torch.full_like(shape, -1))
    return shape


def _each_row(count):
    """`range(count)`. Under export it is one number that stands for each, until the padding pass runs them all."""
    if not torch.compiler.is_exporting():
        return range(count)
    row = torch.ops.autofix.each_row(count).item()
    torch._check(row >= 0)
    return [row]


def _row_item(item):
    """Mark the tensors of what a loop over `_each_row` appends."""
    if not torch.compiler.is_exporting() or item is None:
        return item
    if isinstance(item, torch.Tensor):
        return torch.ops.autofix.row_item(item.detach())
    parts, structure = torch.utils._pytree.tree_flatten(item)
    if not all([part is None or isinstance(part, torch.Tensor) for part in parts]):
        raise TypeError("the item of a row may hold only tensors")
    return structure.unflatten([_row_item(part) for part in parts])
