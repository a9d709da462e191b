"""Functions that the size patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.ragged.runtime import _whole_power
from autofix.rewrite.toolkit import NEEDS


def _span(tensor, dim, start, stop, step=1, least=0):
    """Return `start:stop:step`; under export, the positions that it picks along `dim`, with no guard on any size."""
    if not torch.compiler.is_exporting():
        return slice(start, stop, step)
    if NEEDS.tensor_ends:
        start, stop = _number(start), _number(stop)
    size = tensor.shape[dim]
    ends = [torch.scalar_tensor(end if x is None else x, dtype=torch.long) for x, end in ((start, 0), (stop, size))]
    first, last = [torch.where(x < 0, x + size, x).clamp(min=0).clamp(max=size) for x in ends]
    count = ((last - first + step - 1) // step).clamp(min=0).item()
    torch._check(count >= least)
    return first.to(tensor.device) + step * torch.arange(count, device=tensor.device)


def _within(tensor, dim, start, stop, step=1):
    """`start:stop:step` with ends that export knows to lie within `dim`, so that the result is still a view."""
    if not torch.compiler.is_exporting():
        return slice(start, stop, step)
    size = tensor.shape[dim]

    def bound(value, default):
        value = torch.scalar_tensor(_number(default if value is None else value), dtype=torch.long)
        return torch.where(value < 0, value + size, value).clamp(min=0).clamp(max=size)

    first, last = bound(start, 0).item(), torch.maximum(bound(start, 0), bound(stop, size)).item()
    torch._check(first >= 0)
    torch._check(last >= first)
    torch._check(last <= size)
    return slice(first, last, step)


def _window(tensor, dim, start, stop):
    """The positions `start:stop` along `dim`, which must all exist. Export then knows how many they are."""
    if not torch.compiler.is_exporting():
        return slice(start, stop)
    first, last, size = [torch.scalar_tensor(each, dtype=torch.long) for each in (start, stop, tensor.shape[dim])]
    torch._check(((first >= 0) & (last <= size)).long().item() == 1)
    return first.to(tensor.device) + torch.arange(stop - start, device=tensor.device)


def _place(index, size):
    """An index that export knows to count from the front."""
    if not torch.compiler.is_exporting():
        return index
    place = torch.scalar_tensor(index, dtype=torch.long)
    place = torch.where(place < 0, place + size, place).item()
    torch._check(place >= 0)
    return place


def _number(value):
    """A number, or a 0-d tensor as a number."""
    return value.clone().item() if isinstance(value, torch.Tensor) else value


def _looked_up(table, key, default=None):
    """`table[key]`, or `table.get(key, default)`, for a list or dict of numbers."""
    if not torch.compiler.is_exporting():
        return table[key] if default is None else table.get(key, default)
    if not isinstance(table, dict):
        table = dict(zip(range(-len(table), len(table)), [*table, *table]))
    # A key of any type that equals a whole number is found by it, as numpy's integers are.
    table = {int(k): value for k, value in table.items() if hasattr(k, "__int__") and k % 1 == 0 and int(k) in table}
    values = [*table.values(), 0 if default is None else default]
    dtype = torch.float64 if any([isinstance(value, (float, torch.SymFloat)) for value in values]) else torch.long

    def column(numbers, dtype):  # a stored constant does not decompose inside a branch or loop
        if 0 < len(numbers) <= 32:
            return torch.stack([torch.full((), number, dtype=dtype) for number in numbers])
        return torch.tensor(numbers, dtype=dtype)

    is_key = column(list(table), torch.long) == _number(key)
    if default is None:
        torch._check(is_key.any().long().item() > 0)
    place = torch.cat([is_key, is_key.new_ones(1)]).long().argmax(0, keepdim=True)
    return column(values, dtype).index_select(0, place).item()


def _bit_length(number):
    """`number.bit_length()`, which a traced size lacks."""
    if not torch.compiler.is_exporting():
        return number.bit_length()
    bits = (2 ** torch.arange(63) <= abs(number)).sum().item()
    torch._check(bits >= 0)
    return bits


def _power(base, exponent):
    """`base ** exponent` for whole numbers. Under export a negative exponent, or a result past int64, is an error."""
    if not torch.compiler.is_exporting():
        return base**exponent
    return _whole_power(base, torch.scalar_tensor(exponent, dtype=torch.long)).item()


def _extreme(pick, best, *others):
    """`min` or `max` of numbers and one-element tensors. As in Python, NaN wins only if it comes first."""
    if not torch.compiler.is_exporting():
        return pick([best, *others])
    has_tensor = any([isinstance(each, torch.Tensor) for each in (best, *others)])
    if not has_tensor:
        best, *others = [torch.scalar_tensor(each, dtype=torch.float64) for each in (best, *others)]
    for other in others:
        wins = other < best if pick is min else other > best
        best = torch.where(wins, other, best) if isinstance(wins, torch.Tensor) else other if wins else best
    return best if has_tensor else best.item()


def _broadcast(first, second, *dims, fixed=None):
    """Two operands with the same size in each of `dims`, where either may have had 1."""
    if not torch.compiler.is_exporting():
        return first, second
    for dim in dims:
        a, b = [torch.scalar_tensor(each.shape[dim], dtype=torch.long) for each in (first, second)]
        torch._check(((a == b) | (a == 1) | (b == 1)).long().item() > 0)
        size = torch.where(a == 1, b, a).item() if fixed is None else fixed
        torch._check(size >= 0)
        places = torch.arange(size, device=first.device)
        first, second = first.index_select(dim, places * (a != 1)), second.index_select(dim, places * (b != 1))
    return first, second


def _broadcast_unbacked(*operands):
    """`_broadcast` in each axis where export does not know two of the operands' sizes to be equal."""
    shapes, tensors = torch.fx.experimental.symbolic_shapes, list(operands)
    pairs = [(earlier, later) for later in range(len(tensors)) for earlier in range(later)]
    for i, j in pairs if torch.compiler.is_exporting() else ():
        for dim in range(-min(tensors[i].dim(), tensors[j].dim()), 0):
            a, b = tensors[i].shape[dim], tensors[j].shape[dim]
            if not shapes.statically_known_true((a == b) | (a == 1) | (b == 1)):
                fixed = a if shapes.has_static_value(a) else b if shapes.has_static_value(b) else None
                tensors[i], tensors[j] = _broadcast(tensors[i], tensors[j], dim, fixed=fixed)
    return tensors


def _spread(mask, tensor):
    """Return the mask with each dynamic size, which may be 1, brought to the tensor's."""
    shapes = torch.fx.experimental.symbolic_shapes
    for dim in range(-min(mask.dim(), tensor.dim()), 0) if torch.compiler.is_exporting() else ():
        size, wanted = mask.shape[dim], tensor.shape[dim]
        if not shapes.has_static_value(size) and not shapes.statically_known_true((size == wanted) | (wanted == 1)):
            size = torch.scalar_tensor(size, dtype=torch.long)
            torch._check(((size == wanted) | (size == 1)).long().item() > 0)
            mask = mask.index_select(dim, torch.arange(wanted, device=mask.device) * (size != 1))
    return mask


def _equal(first, second):
    """`torch.equal` as a tensor. Unlike `==`, it does not broadcast."""
    if not torch.compiler.is_exporting() or first.dim() != second.dim():
        return first.new_full((), first.dim() == second.dim() and torch.equal(first, second), dtype=torch.bool)
    fits = first.new_ones((), dtype=torch.bool)
    for dim, size in enumerate(first.shape):
        if not torch.fx.experimental.symbolic_shapes.statically_known_true(size == second.shape[dim]):
            fits = fits & (torch.scalar_tensor(size, dtype=torch.long) == second.shape[dim])
            filler = second.new_zeros(*second.shape[:dim], size, *second.shape[dim + 1 :])
            second = torch.cat([second, filler], dim).index_select(dim, torch.arange(size, device=second.device))
    return fits & (first == second).all()


def _unique(values):
    """numpy's `unique` for floats, which keeps one NaN, at the end."""
    is_missing = values.isnan()
    return torch.cat([values[~is_missing].unique(), values.new_full((1,), torch.nan)[is_missing.sum()[None] > 0]])


def _hidden(tensor, *dims):
    """The tensor, with these sizes hidden from export, which then no longer assumes that they exceed 1."""
    if not torch.compiler.is_exporting():
        return tensor
    for dim in dims:
        size = torch.scalar_tensor(tensor.shape[dim], dtype=torch.long).item()
        torch._check(size >= 1)
        tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device))
    return tensor


def _hidden_together(*axes):
    """The tensors, with a size that they share hidden from export, which then no longer assumes that it exceeds 1."""
    if not torch.compiler.is_exporting():
        return [tensor for tensor, _ in axes]
    first, dim = axes[0]
    size = torch.scalar_tensor(first.shape[dim], dtype=torch.long).item()
    torch._check(size >= 1)
    return [x if x is None else x.index_select(dim, torch.arange(size, device=x.device)) for x, dim in axes]


def _hidden_size(size, is_positive=False):
    """The size, hidden from export, which then no longer assumes that it exceeds 1."""
    if not torch.compiler.is_exporting():
        return size
    hidden = torch.scalar_tensor(size, dtype=torch.long).item()
    torch._check(hidden >= 0)
    if is_positive and torch.fx.experimental.symbolic_shapes.guard_or_false(size >= 1):
        torch._check(hidden >= 1)
    return hidden


def _padding_to(multiple, size):
    """`-size % multiple`, in a form from which export sees that the padded size is a multiple."""
    if not torch.compiler.is_exporting():
        return -size % multiple
    if NEEDS.signed and not torch.fx.experimental.symbolic_shapes.statically_known_true(size > -multiple):
        return (size + multiple - 1) // multiple * multiple - size  # a hidden size cannot be negative
    blocks = _hidden_size((size + multiple - 1) // multiple)
    if torch.fx.experimental.symbolic_shapes.statically_known_true(size >= 1):
        torch._check(blocks >= 1)
    torch._check(blocks * multiple >= size)
    return blocks * multiple - size


def _dense(tensor):
    """Under export a contiguous copy, which `contiguous()` skips if export believes it has one."""
    return tensor.clone(memory_format=torch.contiguous_format) if torch.compiler.is_exporting() else tensor


def _counts(ids, length):
    """`torch.bincount(ids, minlength=length)`; under export, for ids below `length` only."""
    if not torch.compiler.is_exporting():
        return torch.bincount(ids, minlength=length)
    torch._check(((ids >= 0) & (ids < length)).all().long().item() > 0)
    return (ids[:, None] == torch.arange(length, device=ids.device)).sum(0)


def _full_mask(attention, queries, key_padding_mask, attended=None):
    """A key padding mask of `nn.MultiheadAttention`, spelled out for every head and query."""
    if key_padding_mask is None:
        return None
    rows, keys = key_padding_mask.shape
    length = queries.shape[1 if attention.batch_first else 0]
    torch._check(keys == (queries if attended is None else attended).shape[1 if attention.batch_first else 0])
    full = key_padding_mask[:, None, None, :].expand(rows, attention.num_heads, length, keys)
    return full.reshape(rows * attention.num_heads, length, keys)


def _as_tensor(data, dtype=None, device=None):
    """`torch.as_tensor` for lists of dynamic sizes, which only `torch.tensor` takes."""
    is_listed = torch.compiler.is_exporting() and isinstance(data, (list, tuple, torch.SymInt))
    return (torch.tensor if is_listed else torch.as_tensor)(data, dtype=dtype, device=device)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """`scaled_dot_product_attention`; under export, by plain operations that ask nothing about the lengths."""
    if not torch.compiler.is_exporting():
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value)]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal is not False:
        rows, columns = [torch.arange(size, device=query.device) for size in scores.shape[-2:]]
        is_later = (columns > rows[:, None]) & torch.scalar_tensor(is_causal, dtype=torch.bool, device=query.device)
        scores = scores + torch.where(is_later, float("-inf"), 0.0)
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, 0.0, float("-inf")) if is_flags else attn_mask)
    weights = scores.softmax(-1).masked_fill((scores == float("-inf")).all(-1, keepdim=True), 0)
    return (torch.nn.functional.dropout(weights, dropout_p) @ value.to(wide)).to(query.dtype)


def _linspace(start, end, steps, dtype=None, device=None):
    """`torch.linspace` for a dynamic number of steps."""
    if not torch.compiler.is_exporting():
        return torch.linspace(start, end, steps, dtype=dtype, device=device)
    # As torch's kernel rounds: the step in the result's dtype, and one fused multiply-add from the nearer end.
    dtype, places = dtype or torch.get_default_dtype(), torch.arange(steps, device=device)
    own, last = dtype if dtype.is_floating_point else torch.float64, torch.ones_like(places).sum() - 1
    start, end = [(last.double() * 0 + each).to(dtype).to(own) for each in (start, end)]
    is_early = 2 * places < last.clamp(min=1)
    base, count = torch.where(is_early, start, end), torch.where(is_early, places, places - last)
    step = torch.where(last > 0, end - start, 0) / last.clamp(min=1)  # a single step ignores even an infinite end
    if own == torch.float32:
        return (base.double() + step.double() * count).to(dtype)
    if own != torch.float64:
        return base + step * count
    head = step.float().double()  # short enough for an exact product
    total = base + head * count
    lost = (base - (total - (total - base))) + (head * count - (total - base))
    return (total + (lost + (step - head) * count)).to(dtype)


def _one_hot(tensor, num_classes=-1):
    """`one_hot` for a dynamic number of classes."""
    if not torch.compiler.is_exporting():
        return torch.nn.functional.one_hot(tensor, num_classes)
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = tensor.max() + 1
    count = num_classes.item() if isinstance(num_classes, torch.Tensor) else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _take_along_dim(input, indices, dim):
    """`torch.take_along_dim` for dynamic sizes."""
    if not torch.compiler.is_exporting():
        return torch.take_along_dim(input, indices, dim)
    dim, shapes = dim % input.dim(), torch.fx.experimental.symbolic_shapes
    for axis, (a, b) in enumerate(zip(input.shape, indices.shape)):
        # A size from the data may be 1, and no guard says so.
        if axis != dim and not shapes.statically_known_true((a == 1) | (b == 1)) and not shapes.guard_or_false(a == b):
            input, indices = _broadcast(input, indices, axis)
    shape = [b if isinstance(a, int) and a == 1 else a for a, b in zip(input.shape, indices.shape)]
    source = input.expand(*shape[:dim], -1, *shape[dim + 1 :])
    indices = indices % torch.full((), input.shape[dim], device=indices.device)  # as torch's own wraps them
    return source.gather(dim, indices.expand(*shape[:dim], -1, *shape[dim + 1 :]))
