"""Functions that the size patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _span(tensor, dim, start=None, stop=None, step=1):
    """The positions that `start:stop:step` picks along `dim`, found without a guard on any size."""
    size = tensor.shape[dim]

    def bound(value, default):
        value = default if value is None else value
        value = value.reshape(()).cpu() if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=torch.long)
        return torch.where(value < 0, value + size, value).clamp(min=0).clamp(max=size)

    first = bound(start, 0)
    count = ((bound(stop, size) - first + step - 1) // step).clamp(min=0).item()
    torch._check(count >= 0)
    return first.to(tensor.device) + step * torch.arange(count, device=tensor.device)


def _hidden(tensor, *dims):
    """The tensor, with these sizes hidden from export, which then no longer assumes that they exceed 1."""
    if not torch.compiler.is_exporting():
        return tensor
    for dim in dims:
        (tensor,) = _hidden_together((tensor, dim))
    return tensor


def _hidden_together(*axes):
    """The tensors, with a size that they share hidden from export, which then no longer assumes that it exceeds 1."""
    if not torch.compiler.is_exporting():
        return [tensor for tensor, _ in axes]
    first, dim = axes[0]
    size = torch.scalar_tensor(first.shape[dim], dtype=torch.long).item()
    torch._check(size >= 1)
    return [x if x is None else x.index_select(dim, torch.arange(size, device=x.device)) for x, dim in axes]


def _hidden_size(size):
    """The size, hidden from export, which then no longer assumes that it exceeds 1."""
    if not torch.compiler.is_exporting():
        return size
    hidden = torch.scalar_tensor(size, dtype=torch.long).item()
    torch._check(hidden >= 0)
    return hidden


def _counts(ids, length):
    """`torch.bincount(ids, minlength=length)`; under export, for ids below `length` only."""
    if not torch.compiler.is_exporting():
        return torch.bincount(ids, minlength=length)
    torch._check(((ids >= 0) & (ids < length)).all().item())
    return (ids[:, None] == torch.arange(length, device=ids.device)).sum(0)


def _full_mask(attention, queries, key_padding_mask):
    """A key padding mask of `nn.MultiheadAttention`, spelled out for every head and query."""
    if key_padding_mask is None:
        return None
    rows, keys = key_padding_mask.shape
    length = queries.shape[1 if attention.batch_first else 0]
    full = key_padding_mask[:, None, None, :].expand(rows, attention.num_heads, length, keys)
    return full.reshape(rows * attention.num_heads, length, keys)
