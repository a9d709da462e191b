"""Functions that the rank patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _repeat(tensor, *counts):
    """`tensor.tile(*counts)` without the lowering of `repeat`, which doubles the rank."""
    counts = counts[0] if isinstance(counts[0], (tuple, list)) else counts
    counts = [1] * (tensor.dim() - len(counts)) + list(counts)
    sizes = [1] * (len(counts) - tensor.dim()) + list(tensor.shape)
    for axis, count in enumerate(counts):
        if isinstance(count, int) and count == 1:
            continue
        outer, inner = 1, 1
        for size in sizes[:axis]:
            outer *= size
        for size in sizes[axis:]:
            inner *= size
        tensor = tensor.reshape(outer, 1, inner).expand(outer, count, inner)
        sizes[axis] *= count
    # A copy, like the result of `repeat`: the caller may write to it.
    return tensor.reshape(sizes).clone(memory_format=torch.contiguous_format)
