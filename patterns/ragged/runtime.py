"""Functions that the ragged patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.rewrite.toolkit import NEEDS


def _spread(rows, numbers):
    """Each of `numbers` as a tensor with one entry for each of `rows`."""
    parts = [
        part.to(rows.device)
        if isinstance(part, torch.Tensor)
        else rows.new_full((), part, dtype=torch.float64 if isinstance(part, (float, torch.SymFloat)) else torch.long)
        for part in numbers
    ]
    return torch.broadcast_tensors(rows, *parts)[1:]


def _in_turn(rows, *values):
    """For each of `rows` in turn, each of `values`, as one tensor."""
    return torch.stack(_spread(rows, values), dim=-1).flatten() if values else rows.new_zeros(0, dtype=torch.bool)


def _runs(rows, runs):
    """For each of `rows` in turn, each `(value, count)` of `runs`: a tensor of the values, and one of the counts."""
    parts = _spread(rows, [part for run in runs for part in run])
    counts = torch.stack([count.long() for count in parts[1::2]], dim=-1).flatten()
    return torch.stack(parts[0::2], dim=-1).flatten(), counts.clamp(min=0)


def _repeated(rows, *runs):
    """For each of `rows` in turn, `[value] * count` for each `(value, count)` of `runs`, as one tensor."""
    values, counts = _runs(rows, runs)
    return values.repeat_interleave(counts)


def _places(counts):
    """For `for row, count in enumerate(counts): for place in range(count)`, the rows and the places."""
    counts = counts.clamp(min=0)
    rows = torch.arange(counts.shape[0], device=counts.device).repeat_interleave(counts)
    return rows, torch.arange(rows.shape[0], device=counts.device) - (counts.cumsum(0) - counts)[rows]


def _grid(rows, count):
    """For `for row in range(len(rows)): for place in range(count)`, the rows and the places."""
    steps = torch.arange(rows.shape[0] * torch.sym_max(count, 0), device=rows.device)
    width = steps.new_full((), torch.sym_max(count, 1))
    return steps // width, steps % width


def _row_count(count):
    """The number of rows of a nested list. With none it would give a vector, so the data may not decide that."""
    if torch.compiler.is_exporting() and not torch.fx.experimental.symbolic_shapes.guard_or_false(count > 0):
        raise NotImplementedError("the data may leave a nested list without rows, and its tensor is then a vector")
    return count


def _as_rows(numbers, width):
    """The matrix whose rows were put end to end. A list without rows gives a vector."""
    return numbers.view(-1, width) if _row_count(numbers.shape[0]) else numbers


def _as_numbers(tensor):
    """The tensor in the precision of the numbers that `tolist()` gives."""
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _nan_as_first(numbers):
    """Put the first number in place of each NaN. Python's `max` and `min` pass over a NaN unless it comes first."""
    return torch.where(numbers.isnan(), numbers.index_select(0, numbers.new_zeros(1, dtype=torch.long)), numbers)


def _whole_power(base, exponent, factor=1):
    """`factor * base**exponent` for tensors of Python's integers, with a check that each result is an int64."""
    size = abs(factor) * (torch.ones((), dtype=torch.float64) * base).abs() ** exponent
    torch._check(((size < 2.0**63) & (exponent >= 0)).all().long().item() > 0)
    return factor * base**exponent


def _clipped(operator, first, second):
    """`operator(first, second)` for tensors of Python's integers, stopping at 2**62 instead of wrapping around."""
    size = operator(torch.ones((), dtype=torch.float64) * first, second)
    return torch.where(size.abs() < 2.0**62, operator(first, second), size.sign().long() * 2**62)


def _in_int64(operator, first, second):
    """`operator(first, second)` for tensors of Python's integers, with a check that each result is an int64."""
    size = operator(torch.ones((), dtype=torch.float64) * first, second).abs()
    torch._check((size < 2.0**63).all().long().item() > 0)
    return operator(first, second)


def _saturated(values):
    """`values.long()`, with the nearest int64 for a float past them all."""
    return values.double().clamp(-(2.0**63) + 1024, 2.0**63 - 1024).long()


def _whole_sum(numbers):
    """`sum(numbers.tolist())`, which may pass int64. The sums of the upper and the lower halves do not."""
    upper = numbers.long() // 2**32
    return upper.sum().item() * 2**32 + (numbers - upper * 2**32).sum().item()


def _int64_sum(numbers):
    """`sum(numbers.tolist())`, with a check that it is an int64."""
    torch._check((numbers.double().sum().abs() < 2.0**63).long().item() > 0)
    return numbers.sum().item()


def _running_sums(numbers):
    """`itertools.accumulate` for a tensor of Python's integers, with a check that each sum is an int64."""
    torch._check((numbers.double().cumsum(0).abs() < 2.0**63).all().long().item() > 0)
    return numbers.long().cumsum(0)


def _float_sum(numbers):
    """`sum(numbers.tolist())`, in Python's order. The last bit shows once the sum is rounded or compared."""
    numbers = numbers.to("cpu", torch.float64)

    def running(terms):
        return torch.cat([terms.new_zeros(1), terms]).cumsum(0)

    totals = running(numbers)
    if sum([1e100, 1.0, -1e100]) == 0:
        return totals[-1].item()
    # From 3.12, Python adds what each step lost.
    before, after = totals[:-1], totals[1:]
    lost = running(torch.where(before.abs() < numbers.abs(), numbers - after + before, before - after + numbers))
    return (totals[-1] + lost[-1].nan_to_num(0, 0, 0)).item()


def _sorted_places(keys, reverse=False):
    """Return the order that `sorted` gives the floats. Where it puts a NaN depends on its algorithm."""
    if not torch.compiler.is_exporting():
        places = sorted(range(len(keys)), key=keys.tolist().__getitem__, reverse=reverse)
        return torch.tensor(places, dtype=torch.long, device=keys.device)
    torch._check(keys.isnan().sum().item() == 0)
    return keys.argsort(stable=True, descending=bool(reverse))


def _first_place(matches):
    """`matches.tolist().index(True)`."""
    if not torch.compiler.is_exporting():
        return matches.tolist().index(True)
    torch._check(matches.sum().item() > 0)
    return (matches.cumsum(0) == 0).sum().item()


def _chunk_lengths(lengths, size):
    """Return the lengths of the chunks that `split(size)` makes of each segment in turn."""
    counts = ((lengths + size - 1) // size).clamp(min=1)
    owners = torch.repeat_interleave(counts)
    places = torch.arange(owners.shape[0], device=lengths.device) - (counts.cumsum(0) - counts)[owners]
    return (lengths[owners] - places * size).clamp(max=size)


def _pad_segments(values, lengths, batch_first=False, padding_value=0.0, padding_side="right"):
    """`pad_sequence(values.split(lengths.tolist()), ...)` as one gather, for any number of segments."""
    torch._check(((lengths.sum() == values.shape[0]) & (lengths.min() >= 0)).long().item() > 0)
    lengths = lengths.to(values.device)[:, None]
    starts = lengths.cumsum(0) - lengths
    longest = lengths.max().item()
    torch._check(longest >= 0)
    place = torch.arange(longest, device=values.device)
    if padding_side == "left":
        place = place - (longest - lengths)
    index = torch.where((place >= 0) & (place < lengths), starts + place, values.shape[0])
    padding = values.new_full((1, *values.shape[1:]), padding_value)
    return torch.cat([values, padding])[index if batch_first else index.T].contiguous()


def _fixed_segments(values, lengths, window, batch_first=False, padding_value=0.0):
    """`pad_sequence(values.split(lengths.tolist()), ...)`, padded on to a fixed window."""
    lengths = lengths.to(values.device)[:, None]
    place = torch.arange(window, device=values.device)
    index = torch.where(place < lengths, lengths.cumsum(0) - lengths + place, values.shape[0])
    index = index.clamp(min=0).clamp(max=values.shape[0])
    padding = values.new_full((1, *values.shape[1:]), padding_value)
    return torch.cat([values, padding])[index if batch_first else index.T].contiguous()


def _pad_prefixes(row, lengths, batch_first=False, padding_value=0.0, padding_side="right"):
    """`pad_sequence([row[:n] for n in lengths], ...)` for any number of lengths."""
    torch._check((lengths.min() >= 0).long().item() > 0)
    lengths = lengths.to(row.device)[:, None]
    place = torch.arange(row.shape[0], device=row.device).expand(lengths.shape[0], -1)
    if padding_side == "left":
        place = place - (row.shape[0] - lengths)
    is_padding = ((place < 0) | (place >= lengths)).reshape(*place.shape, *[1] * (row.dim() - 1))
    padded = row[place.clamp(min=0)]
    if row.dtype == torch.bool:  # ONNX Runtime has no `where` for these
        padded = padded | is_padding if padding_value else padded & ~is_padding
    else:
        padded = torch.where(is_padding, row.new_full((), padding_value), padded)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def _corner_blocks(block, lengths):
    """`torch.block_diag(*[block[:n, :n] for n in lengths])` for any number of lengths."""
    torch._check((lengths.min() >= 0).long().item() > 0)
    rows, places = _places(lengths.to(block.device))
    return torch.where(rows[:, None] == rows, block[places[:, None], places], block.new_zeros(()))


def _batch_segments(values, lengths, longest, dim):
    """The segments of `values` along `dim`, zero-padded and stacked on a new first axis."""
    torch._check(lengths.shape[0] >= 1)
    # Attention cannot broadcast a mask over a data-dependent length that may be 1.
    torch._check(longest >= 2)
    values, lengths = values.movedim(dim, 0), lengths.to(values.device)[:, None]
    place = torch.arange(longest, device=values.device)
    index = torch.where(place < lengths, lengths.cumsum(0) - lengths + place, values.shape[0])
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[index].movedim(1, dim + 1)


def _unbatch_segments(batch, lengths, dim, total):
    """The inverse of `_batch_segments`, for segments whose lengths sum to `total`."""
    ends = lengths.to(batch.device).cumsum(0)
    place = torch.arange(total, device=batch.device)
    rows = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:total]
    return batch.movedim(dim + 1, 1)[rows, place - (ends - lengths.to(batch.device))[rows]].movedim(0, dim)


def _by_length(attend, lengths, tensors, dims, axis):
    """Call `attend(lengths, *batches)` on groups of segments of like length, and join its results along `axis`."""
    lengths = lengths.to(tensors[0].device)
    torch._check(((lengths.sum() == tensors[0].shape[dims[0]]) & (lengths.min() >= 0)).long().item() > 0)
    starts, rows = lengths.cumsum(0) - lengths, [x.movedim(dim, 0) for x, dim in zip(tensors, dims)]
    # One spare row, for the padding to read if every segment is empty.
    rows = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in rows]

    def group(top):
        """Run the segments that are over half as long as `top`. Return the next longest, the places and the rows."""
        chosen, longest = ((lengths <= top) & (2 * lengths >= top)).nonzero()[:, 0], top.clamp(min=2).item()
        torch._check(chosen.shape[0] >= 1)
        torch._check(longest >= 2)  # attention cannot broadcast a mask over a length that may be 1
        place = torch.arange(longest, device=lengths.device)
        first, is_real = starts[chosen][:, None], place < lengths[chosen][:, None]
        # The padding repeats a real row, since zeros might become NaN, which no mask hides. It is written past the end.
        read, index = first + place * is_real, torch.where(is_real, first + place, lengths.sum())
        batches = [x.index_select(0, read.flatten()).unflatten(0, index.shape) for x in rows]
        result = attend(lengths[chosen], *[x.movedim(1, dim + 1) for x, dim in zip(batches, dims)])
        return torch.where(2 * lengths >= top, 0, lengths).max(), (index,), result.movedim(axis + 1, 1)

    def body(top, joined):
        top, index, result = group(top)
        return top, joined.index_put(index, result)

    top, index, result = group(lengths.max())
    joined = result.new_zeros(rows[0].shape[0], *result.shape[2:]).index_put(index, result)
    return torch.while_loop(lambda top, _: top > 0, body, (top, joined))[1][:-1].movedim(0, axis)


def _key_mask(lengths, keys, dim, rank):
    """Added to attention scores of that rank, it hides the padding along `dim` of `keys`."""
    is_padding = torch.arange(keys.shape[dim], device=keys.device) >= lengths.to(keys.device)[:, None]
    # Any finite number would hand the padding all the weight of a query whose real keys are masked too.
    mask = keys.new_zeros(is_padding.shape).masked_fill(is_padding, -torch.inf)
    return mask.reshape(mask.shape[0], *[1] * (rank - 2), mask.shape[1])


def _piece(values, dim, start, size):
    """`values.narrow(dim, start, size)`, with what export must know when both depend on data."""
    torch._check(start >= 0)
    torch._check(size >= 0)
    torch._check(start + size <= values.shape[dim])
    if not torch.compiler.is_exporting():
        return values.narrow(dim, start, size)
    return values.index_select(dim, start + torch.arange(size, device=values.device))


def _only_joined(whole, dim, kind):
    """Stands for a list or tuple of the pieces of `whole` along `dim`. Any use but `torch.cat` there raises."""

    class Piece:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            axis = [*args[1:], *(kwargs or {}).values(), 0][0]
            is_joined = function in (torch.cat, torch.concat, torch.concatenate) and axis % whole.dim() == dim
            return whole.clone() if is_joined and args[0] is pieces and "out" not in (kwargs or {}) else NotImplemented

    uses = [name for name in vars(kind) if name not in ("__new__", "__init__", "__getattribute__", "__repr__")]
    pieces = type("Pieces", (kind,), dict.fromkeys(uses))([Piece()])
    return pieces


def _held_numbers(tensor):
    """Return `tensor.tolist()`. Under export it is a stand-in, on which any use that it lacks raises."""
    if not torch.compiler.is_exporting():
        return tensor.tolist()
    uses = [name for name in vars(list) if name not in ("__new__", "__init__", "__getattribute__", "__repr__")]
    members = {**dict.fromkeys([*uses, "__radd__"]), "tensor": (held := tensor.clone())}
    if NEEDS.parts:

        def joined(*parts):
            parts = [_tensor_of(part, device=held.device) for part in parts if hasattr(part, "tensor") or part]
            assert all([part.dtype == torch.long and part.dim() == 1 for part in parts]), "only integers are joined"
            return _held_numbers(torch.cat(parts))

        def part(_, at):
            if isinstance(at, slice):
                return _held_numbers(held[at])
            place = torch.full((1,), at, device=held.device)
            return held.index_select(0, torch.where(place < 0, place + held.shape[0], place)).item()

        members |= {"__add__": joined, "__radd__": lambda self, other: joined(other, self), "__getitem__": part}
    return type("Numbers", (list,), members)([object()])


def _held_range(start, stop, step=1):
    """Return `list(range(start, stop, step))`, or under export its stand-in."""
    if not torch.compiler.is_exporting():
        return list(range(start, stop, step))
    count = (-((torch.zeros((), dtype=torch.long) + start - stop) // step)).clamp(min=0).item()
    torch._check(count >= 0)
    return _held_numbers(start + step * torch.arange(count))


def _length_of(numbers):
    """Return `len(numbers)`, also for the stand-in of a list."""
    return numbers.tensor.shape[0] if hasattr(numbers, "tensor") else len(numbers)


def _tensor_of(numbers, dtype=None, device=None):
    """Return `torch.tensor(numbers)`, also for the stand-in of a list."""
    if not hasattr(numbers, "tensor"):
        return torch.tensor(numbers, dtype=dtype, device=device)
    held = numbers.tensor.detach()
    own = (
        torch.get_default_dtype()
        if held.is_floating_point()
        else held.dtype
        if held.dtype == torch.bool
        else torch.long
    )
    return held.to(device or torch.empty(0).device, dtype or own, copy=True)


def _tally(ids):
    """Return the distinct ids and how often each occurs, in the order in which they first do."""
    keys, inverse, counts = ids.unique(return_inverse=True, return_counts=True)
    places = torch.arange(ids.shape[0], device=ids.device)
    order = torch.full_like(keys, ids.shape[0]).scatter_reduce(0, inverse, places, "amin").argsort()
    return keys[order], counts[order]


def _among(ids, others):
    """`torch.isin` for vectors, without a table of all pairs."""
    keys, inverse = torch.cat([others.to(ids.device), ids]).unique(return_inverse=True)
    known, asked = inverse.split_with_sizes([others.shape[0], ids.shape[0]])
    return torch.zeros_like(keys).scatter(0, known, torch.ones_like(known))[asked] > 0


def _without(ids, others):
    return ids[~_among(ids, others)]


def _in_both(ids, others):
    return ids[_among(ids, others)]


def _in_either(ids, others):
    return torch.cat([ids, others.to(ids.device)]).unique()
