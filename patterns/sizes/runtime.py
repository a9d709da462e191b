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
        size = torch.scalar_tensor(tensor.shape[dim], dtype=torch.long).item()
        torch._check(size >= 1)
        tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device))
    return tensor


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
