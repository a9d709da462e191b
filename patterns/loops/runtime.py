"""Functions that the loop patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.lists.runtime import _joined, _outlined
from autofix.patterns.regions.runtime import _fresh, _unbacked, _unboxed
from autofix.rewrite.toolkit import NEEDS


def _settled(before, after):
    """Return a loop's initial value in the type and shape that an iteration gives it."""
    if isinstance(after, (tuple, list)):
        before = [None] * len(after) if before is None else before
        items = [_settled(b, a) for b, a in zip(before, after, strict=True)]
        return items if isinstance(after, list) else tuple(items)
    if isinstance(after, torch.Tensor):
        zeros = torch.zeros(after.shape, dtype=after.dtype, device=after.device)
        return zeros if before is None else (zeros + before).to(after.dtype)
    if NEEDS.numbers and isinstance(after, (float, torch.SymFloat)):
        return torch.sym_float(0 if before is None else before)
    return after if before is None else before


def _writable(value):
    """Return a carried value that `+=` may update. A loop operator lets nothing write to its inputs."""
    return value.clone() if torch.compiler.is_exporting() and isinstance(value, torch.Tensor) else value


def _shapes_only(one_round, values):
    """Infer the output shapes of one iteration without running it, for a loop that may have no iterations.

    Export drops from a side of `torch.cond` what its result does not need. Rows that vary in number come back as none.
    """
    boxed, is_static = _fresh(values), torch.fx.experimental.symbolic_shapes.has_static_value
    join = _outlined if NEEDS.optional else _joined

    def blank(value):
        if isinstance(value, (tuple, list)):
            return (list if isinstance(value, list) else tuple)([blank(item) for item in value])
        if isinstance(value, dict):
            return {key: blank(item) for key, item in value.items()}
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)

    def side():
        after, rows = one_round(_unbacked(0), _unboxed(_fresh(_unboxed(boxed))), join)
        rows = [part if is_static(part.shape[0]) else part.new_zeros(0, *part.shape[1:]) for part in rows]
        return blank(_fresh((after, rows)))

    return _unboxed(torch.cond(torch.ones((), dtype=torch.bool), side, side))


def _without_running(step):
    """Return a step that only infers what `step` would give."""
    return lambda _, *values: _shapes_only(lambda index, values, _: (step(index, *values), []), values)[0]


def _no_smaller(tensor, part):
    """Return `tensor`. Export fails unless `part` broadcasts to its shape."""
    if torch.compiler.is_exporting():
        holds = torch.fx.experimental.symbolic_shapes.guard_or_false
        sizes = zip(part.shape[::-1] if isinstance(part, torch.Tensor) else (), tensor.shape[::-1])
        if not all([holds(size == own) or holds(size == 1) for size, own in sizes]):
            raise NotImplementedError("after a loop with no iterations, this result would have another shape")
    return tensor


def _keeping_sizes(step):
    """Tell export that an iteration leaves the state's shapes as they were. The program checks it."""

    def resized(new, old):
        if NEEDS.nested and type(new) is type(old) is tuple:
            return tuple([resized(*pair) for pair in zip(new, old, strict=True)])
        is_pair = isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.dim() == old.dim()
        for axis, size in enumerate(old.shape if is_pair else ()):
            if not torch.fx.experimental.symbolic_shapes.statically_known_true(new.shape[axis] == size):
                torch._check(torch.scalar_tensor(new.shape[axis] == size, dtype=torch.long).item() > 0)
                new = new.index_select(axis, torch.arange(size, device=new.device))
        return new

    def run(index, *values):
        return tuple([resized(new, old) for new, old in zip(step(index, *values), values)])

    return run if torch.compiler.is_exporting() else step


def _loop(step, state, fixed=(), written=0, start=0, *, count=None, test=None, settle=False, trial=None):
    """Run `state = step(index, *state)` in a loop that export keeps."""
    if not torch.compiler.is_exporting():
        index = start
        while (count is None or index < count) and (test is None or test(*state, *fixed)):
            state, index = step(index, *state, *fixed), index + 1
        return state
    if NEEDS.writes:
        targets = state[:written]  # `step` writes to these in place
    if settle:
        copies = _unboxed(_fresh(state)) if NEEDS.numbers else _fresh(state)
        state = _settled(state, (trial or step)(start if count is None else _unbacked(start), *copies, *fixed))
    if count is not None:
        count = torch.scalar_tensor(count, dtype=torch.long)
    if NEEDS.fixed:
        constants = _fresh(fixed)

    def goes_on(index, state):
        if test is None:
            return index >= 0 if count is None else index < count
        if NEEDS.fixed:
            state = (*state, *constants)
        flag = test(*(_unboxed(state) if NEEDS.numbers else state))
        flag = flag.reshape(()) if isinstance(flag, torch.Tensor) else torch.scalar_tensor(flag, dtype=torch.bool)
        return flag if count is None else flag & (index < count)

    def body(index, state):
        position = index.item()
        torch._check(position >= 0)
        if NEEDS.writes:
            state = (*[tensor.clone() for tensor in state[:written]], *state[written:])
        if NEEDS.fixed:
            state = (*state, *constants)
        return index + 1, _fresh(tuple(step(position, *(_unboxed(state) if NEEDS.numbers else state))))

    state = torch.while_loop(goes_on, body, (torch.scalar_tensor(start, dtype=torch.long), _fresh(tuple(state))))[1]
    if NEEDS.updated:
        state = _fresh(state)  # autograd lets nothing write to the operator's own results
    if NEEDS.writes:
        state = (*[target.copy_(value) for target, value in zip(targets, state)], *state[written:])
    return _unboxed(state) if NEEDS.numbers else state


def _stack_loop(step, state, *, count=None, test=None):
    """Run `*state, row = step(index, *state)` in a loop that export keeps. Return the state, and the rows stacked."""
    if not torch.compiler.is_exporting():
        rows = []
        while (count is None or len(rows) < count) and (test is None or test(*state)):
            *state, row = step(len(rows), *state)
            rows.append(row)
        return *state, torch.stack(rows)
    if count is not None:
        torch._check(count >= 1)
        size, count = count, torch.scalar_tensor(count, dtype=torch.long)

    def goes_on(index, state, *_):
        if test is None:
            return index < count
        flag = test(*(_unboxed(state) if NEEDS.numbers else state))
        flag = flag.reshape(()) if isinstance(flag, torch.Tensor) else torch.scalar_tensor(flag, dtype=torch.bool)
        return flag if count is None else flag & (index < count)

    def body(index, state, *buffers):
        position = index.item()
        torch._check(position >= 0)
        *state, row = step(position, *(_unboxed(state) if NEEDS.numbers else state))
        return index + 1, _fresh(state), *[x.index_copy(0, index[None].to(x.device), row[None]) for x in buffers]

    *state, first = step(0, *state)
    start = torch.ones((), dtype=torch.long), _fresh(state)
    if count is None:  # a first pass counts the rows
        size = torch.while_loop(goes_on, body, start)[0].item()
        torch._check(size >= 1)
    used, state, rows = torch.while_loop(goes_on, body, (*start, _fresh(first.expand(size, *first.shape))))
    if count is not None and test is not None:
        rows = rows.index_select(0, torch.arange(_unbacked(used.item(), 1), device=rows.device))
    return *(_unboxed(state) if NEEDS.numbers else state), rows


def _extended(items, numbers, last=0):
    """`items.extend(numbers.tolist())` in a loop. Returns the list's last item, given the one before."""
    if not torch.compiler.is_exporting():
        items.extend(numbers.tolist())
        return items[-1] if items else last
    numbers = numbers.double() if numbers.is_floating_point() else numbers.long()
    items.append({"rows": numbers})
    place = torch.full((1,), numbers.shape[0], device=numbers.device)
    return torch.cat([numbers.new_full((1,), last), numbers]).index_select(0, place).item()


def _collect(
    step, state, fixed=(), count=None, test=None, written=0, start=0, lists=(), dims=(), entered=False, trial=None
):
    """`_loop` for a step that also appends to `lists`, whose items are later joined along `dims` (None: stacked).

    With `entered`, the exported program needs at least one iteration. `trial` stands in for the first.
    """
    if not torch.compiler.is_exporting():
        return _loop(lambda *values: step(*values, *lists), state, fixed, written, start, count=count, test=test)
    size = len(state)

    def one_round(index, values, join=_joined):
        appended = [[] for _ in dims]
        after = step(index, *values, *appended)
        return after, [join(items, dim).movedim(dim or 0, 0) for items, dim in zip(appended, dims)]

    def still(*values):
        return True if test is None else test(*values[:size], *values[size + 1 :])

    def counting(index, *values):
        after, rows = one_round(index, values[:size] + values[size + 1 :])
        return (*after, [total + part.shape[0] for total, part in zip(values[size], rows)])

    def filling(index, *values):
        after, rows = one_round(index, values[:size] + values[size + 1 :])
        filled = []
        for (buffer, used), part in zip(values[size], rows):
            places = used + torch.arange(part.shape[0], device=part.device)
            filled.append(({"<fresh>": buffer["<fresh>"].index_copy(0, places, part)}, used + part.shape[0]))
        return (*after, filled)

    # An iteration outside the loop gives the items' shapes. Unless each adds as many, a first pass counts them.
    copies = _unboxed(_fresh(state))
    values = (*(state if entered else copies)[:written], *copies[written:], *fixed)
    after, samples = one_round(_unbacked(0), values) if trial is None else trial(one_round, values)
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    is_regular = count is not None and all([is_static(part.shape[0]) and part.shape[0] > 0 for part in samples])
    totals = [torch.sym_max(count - start, 0) * part.shape[0] for part in samples] if is_regular else None
    if is_regular:  # torch would assume that a derived size, such as `n - 1`, is not 1
        is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
        totals = [total if is_static(total) or is_known(total >= 2) else _unbacked(total) for total in totals]
    if entered:
        state, start, used = (*state[:written], *after[written:]), 1, [part.shape[0] for part in samples]
    else:  # It was only a trial, which decomposing drops.
        state, used = (*state[:written], *_settled(state[written:], after[written:])), [0] * len(dims)
    if not is_regular:
        totals = _loop(counting, (*_unboxed(_fresh(state)), used), fixed, written, start, count=count, test=still)[size]
    buffers = []
    for part, total, filled in zip(samples, totals, used):
        torch._check(total >= 0)
        buffer = torch.zeros((total, *part.shape[1:]), dtype=part.dtype, device=part.device)
        if entered:
            buffer = buffer.index_copy(0, torch.arange(filled, device=part.device), part)
        buffers.append(({"<fresh>": buffer}, filled))
    state = _loop(filling, (*state, buffers), fixed, written, start, count=count, test=still)
    for target, dim, (buffer, used) in zip(lists, dims, state[size]):
        buffer = buffer["<fresh>"]
        if test is not None and is_regular:
            torch._check(used >= 0)
            buffer = buffer.index_select(0, torch.arange(used, device=buffer.device))
        target.append({"rows": buffer} if dim is None else buffer.movedim(0, dim))
    return state[:size]


def _collect_tables(step, state, fixed=(), count=None, test=None, lists=(), dims=(), tables=0, least=0, **options):
    """`_collect`, where each of the last `tables` of `lists` is a dict or list of lists.

    The exported program checks that the loop runs `least` iterations.
    """
    if not torch.compiler.is_exporting():
        return _collect(step, state, fixed, count, test, lists=lists, **options)
    plain = len(lists) - tables

    def keyed(table):
        return list(table.items() if isinstance(table, dict) else enumerate(table))

    def emptied(table):
        return {key: [] for key in table} if isinstance(table, dict) else [[] for _ in table]

    # A trial iteration shows which lists grow, and which keys it adds.
    tried = [table.copy() if isinstance(table, dict) else list(table) for table in lists[plain:]]
    for table in tried:
        for key, _ in keyed(table):
            table[key] = []
    step(_unbacked(0), *_unboxed(_fresh(state)), *fixed, *[[] for _ in range(plain)], *tried)
    places = [(at, key) for at, table in enumerate(tried) for key, items in keyed(table) if items]
    for table, original in zip(tried, lists[plain:]):
        if isinstance(table, dict):
            original.update({key: [] for key in table if key not in original})
    if least:
        torch._check(_unbacked(count) >= least)
    blanks = [emptied(table) for table in tried]

    def spread(*values):
        fresh, first = [emptied(table) for table in blanks], len(values) - len(places)
        for (at, key), items in zip(places, values[first:]):
            fresh[at][key] = items
        return step(*values[:first], *fresh)

    grown, axes = [lists[plain + at][key] for at, key in places], [dims[plain + at] for at, _ in places]
    return _collect(
        spread, state, fixed, count, test, lists=(*lists[:plain], *grown), dims=(*dims[:plain], *axes), **options
    )


def _resizing(run, sizes, step, state, test=None):
    """Call `run` for state whose size changes. `sizes` maps its place to the axis, and the largest size there."""
    if not torch.compiler.is_exporting():
        return run(step, state, test)
    axes = {at: axis for at, (axis, _) in sizes.items()}
    empty = {at: [state[at].new_zeros(n, *state[at].movedim(d, 0).shape[1:])] for at, (d, n) in sizes.items()}

    def padded(x, axis, old):
        filled = old[0].index_copy(0, torch.arange(x.shape[axis], device=x.device), x.movedim(axis, 0))
        return filled, torch.scalar_tensor(x.shape[axis], dtype=torch.long)

    def trimmed(pair, axis, _):
        torch._check((length := pair[1].item()) >= 0)
        return pair[0].movedim(0, axis).index_select(axis, torch.arange(length, device=pair[0].device))

    def each(change, values, old):
        return tuple([change(x, axes[at], old[at]) if at in axes else x for at, x in enumerate(values)])

    def body(index, *values):
        return each(padded, step(index, *each(trimmed, values, values)), values)

    goes_on = test and (lambda *values: test(*each(trimmed, values, values)))
    last = run(body, each(padded, state, empty), goes_on)
    return each(trimmed, last, last)
