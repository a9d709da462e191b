"""Functions that the rank patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.rewrite.toolkit import NEEDS


def _repeat(tensor, *counts):
    """`tensor.tile(*counts)` without the lowering of `repeat`, which doubles the rank."""
    if NEEDS.loose_counts:
        counts = counts[0] if isinstance(counts[0], (tuple, list)) else counts
        counts = [1] * (tensor.dim() - len(counts)) + list(counts)
    sizes, outer = [1] * (len(counts) - tensor.dim()) + list(tensor.shape), 1
    for axis, count in enumerate(counts):
        if not isinstance(count, int) or count != 1:
            inner = 1
            for size in sizes[axis:]:
                inner *= size
            tensor = tensor.reshape(outer, 1, inner).expand(outer, count, inner)
            sizes[axis] *= count
        outer *= sizes[axis]
    # A copy, like the result of `repeat`: the caller may write to it.
    return tensor.reshape(sizes).clone(memory_format=torch.contiguous_format)


def _count(sizes):
    total = 1
    for size in sizes:
        total = total * size
    return total


def _repeat_elements(input, repeats, dim):
    """`repeat_interleave` by a number, through rank 3."""
    shape, dim = list(input.shape), dim % input.dim()
    outer, inner = _count(shape[: dim + 1]), _count(shape[dim + 1 :])
    shape[dim] = shape[dim] * repeats
    return input.reshape(outer, 1, inner).repeat(1, repeats, 1).reshape(shape)


def _kron(input, other):
    """`torch.kron` without doubling the rank."""
    rank = max(input.dim(), other.dim())
    input, other = input[(None,) * (rank - input.dim())], other[(None,) * (rank - other.dim())]
    tiled = _repeat(other, *input.shape)
    for dim, size in enumerate(other.shape):
        input = _repeat_elements(input, size, dim)
    return input * tiled


def _einsum(equation, *operands):
    """`torch.einsum` as batched matrix products, which need no axis for each letter."""
    operands = operands[0] if isinstance(operands[0], (tuple, list)) else operands
    given, wanted = equation.replace(" ", "").split("->")
    names, left = given.split(","), operands[0]
    held = names[0]
    for place, right in enumerate(operands[1:], 1):
        name, needed = names[place], wanted + "".join(names[place + 1 :])
        sizes = {**dict(zip(name, right.shape)), **dict(zip(held, left.shape))}
        batch = [c for c in held if c in name and c in needed]
        summed = [c for c in held if c in name and c not in needed]
        rows, columns = [c for c in held if c not in name], [c for c in name if c not in held]

        def matrix(tensor, letters, *groups, sizes=sizes):
            order = [letters.index(c) for group in groups for c in group]
            return tensor.permute(order).reshape([_count([sizes[c] for c in group]) for group in groups])

        product = matrix(left, held, batch, rows, summed) @ matrix(right, name, batch, summed, columns)
        held = "".join(batch + rows + columns)
        left = product.reshape([sizes[c] for c in held])
    return torch.einsum(f"{held}->{wanted}", left)


def _wide_sizes(values):
    return list(values[0]) if isinstance(values[0], (tuple, list)) else list(values)


def _wide_reshapes():
    """The methods of a wide tensor that keep the order of its entries."""

    class Reshapes:
        def size(self, dim=None):
            return self.shape if dim is None else self.shape[dim]

        def contiguous(self):
            return self.made(self.data.contiguous(), self.shape)

        def clone(self):
            return self.made(self.data.clone(memory_format=torch.contiguous_format), self.shape)

        def reshape(self, *shape):
            shape = _wide_sizes(shape)
            known = [size for size in shape if not (isinstance(size, int) and size == -1)]
            rest = _count(self.shape) // _count(known)
            return self.made(self.data, [rest if isinstance(size, int) and size == -1 else size for size in shape])

        view = reshape

        def flatten(self, start_dim=0, end_dim=-1):
            start, end = start_dim % len(self.shape), end_dim % len(self.shape) + 1
            return self.made(self.data, [*self.shape[:start], _count(self.shape[start:end]), *self.shape[end:]])

        def unflatten(self, dim, sizes):
            return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim % len(self.shape) + 1 :])

        def unsqueeze(self, dim):
            dim %= len(self.shape) + 1
            return self.made(self.data, [*self.shape[:dim], 1, *self.shape[dim:]])

    return Reshapes


def _wide_axes():
    """The methods of a wide tensor that work along one axis at a time."""

    class Axes:
        def along(self, dim, change, sizes):
            """Apply `change` to the data as (before, axis, after); `sizes` then stand in the axis's place."""
            before, after = self.shape[:dim], self.shape[dim % len(self.shape) + 1 :]
            data = change(self.data.reshape(_count(before), self.shape[dim], _count(after)))
            return type(self)(data, [*before, *sizes, *after])

        def expand(self, *sizes):
            sizes = _wide_sizes(sizes)
            result = type(self)(self.data, [1] * (len(sizes) - len(self.shape)) + list(self.shape))
            for dim, (old, new) in enumerate(zip(result.shape, sizes)):
                if isinstance(old, int) and old == 1 and not (isinstance(new, int) and abs(new) == 1):
                    result = result.along(dim, lambda data, new=new: data.expand(-1, new, -1), [new])
            return self.made(result.data, result.shape)

        def unfold(self, dimension, size, step):
            dim, count = dimension % len(self.shape), (self.shape[dimension] - size) // step + 1
            result = self.along(dim, lambda data: data.unfold(1, size, step), [count])
            return self.made(result.data, [*result.shape, size])

        def reduced(self, name, dim, keepdim):
            result = self
            for axis in sorted([axis % len(self.shape) for axis in _wide_sizes([dim])], reverse=True):
                result = result.along(axis, lambda data: getattr(data, name)(1), [1] * keepdim)
            return self.made(result.data, result.shape)

        def sum(self, dim, keepdim=False):
            return self.reduced("sum", dim, keepdim)

        def mean(self, dim, keepdim=False):
            return self.reduced("mean", dim, keepdim)

        def amax(self, dim, keepdim=False):
            return self.reduced("amax", dim, keepdim)

    return Axes


def _wide(tensor):
    """Under export, a stand-in that keeps a tensor of more than 8 axes flat, until a reshape gives 8 or fewer."""
    if not torch.compiler.is_exporting():
        return tensor

    class Wide(_wide_reshapes(), _wide_axes()):
        def __init__(self, data, shape):
            self.data, self.shape = data, tuple(shape)

        def made(self, data, shape):
            return data.reshape(shape) if len(shape) <= 8 else Wide(data, shape)

        def permute(self, *dims):
            """Axes that stay together merge. If more than 8 are left, they move one at a time."""
            runs = []
            for dim in [dim % len(self.shape) for dim in _wide_sizes(dims)]:
                runs[-1].append(dim) if runs and runs[-1][-1] + 1 == dim else runs.append([dim])
            order, data = sorted(runs), self.data
            sizes = [_count([self.shape[dim] for dim in run]) for run in order]
            if len(runs) <= 8:
                data = data.reshape(sizes).permute([order.index(run) for run in runs])
            for place, run in enumerate(runs if len(runs) > 8 else []):
                at = order.index(run)
                if at > place:
                    parts = sizes[:place], sizes[place:at], sizes[at : at + 1], sizes[at + 1 :]
                    data = data.reshape([_count(part) for part in parts]).transpose(1, 2)
                    order.insert(place, order.pop(at))
                    sizes.insert(place, sizes.pop(at))
            return self.made(data, [self.shape[dim] for run in runs for dim in run])

        def transpose(self, dim0, dim1):
            order = list(range(len(self.shape)))
            order[dim0], order[dim1] = order[dim1], order[dim0]
            return self.permute(order)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    return Wide(tensor, tensor.shape)
