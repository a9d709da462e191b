"""Functions that the library patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.rewrite.toolkit import NEEDS


def _while_scan(step, state, rows, reverse):
    """Run torch's `scan` as a `while_loop`, for outputs shaped like `state[0]`. Its length may depend on data."""
    count = torch.scalar_tensor(rows[0].shape[0], dtype=torch.long)

    def body(index, state, outputs):
        place = (count - 1 - index if reverse else index)[None].to(outputs.device)
        state, output = step(state, [each.index_select(0, place)[0] for each in rows])
        return index + 1, state, outputs.index_copy(0, place, output[None])

    first = torch.zeros((), dtype=torch.long), state, state[0].new_zeros(rows[0].shape[0], *state[0].shape)
    return torch.while_loop(lambda index, *_: index < count, body, first)[1:]


def _recurrent_direction(rnn, suffix, x, state, active=None, as_loop=False):
    """Run one layer and direction on (time, batch, features). Return its last state and its outputs."""
    weights = [getattr(rnn, f"{name}_{suffix}", None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    rows, linear = [torch.nn.functional.linear(x.contiguous(), weights[0], weights[2])], torch.nn.functional.linear
    if NEEDS.lstm:
        projection = getattr(rnn, f"weight_hr_{suffix}", None)

    def step(state, row):
        hidden = linear(state[0], weights[1], weights[3])
        if NEEDS.lstm and rnn.mode == "LSTM":
            keep_new, keep_old, new, show = (row[0] + hidden).chunk(4, dim=1)
            cell = keep_old.sigmoid() * state[1] + keep_new.sigmoid() * new.tanh()
            output = show.sigmoid() * cell.tanh()
            after = [output if projection is None else linear(output, projection), cell]
        elif NEEDS.gru and rnn.mode == "GRU":
            (given, given_new), (kept, kept_new) = [each.split(2 * rnn.hidden_size, dim=1) for each in (row[0], hidden)]
            reset, update = (given + kept).sigmoid().chunk(2, dim=1)
            new = torch.addcmul(given_new, reset, kept_new).tanh()
            after = [torch.addcmul(new, update, state[0] - new)]
        elif NEEDS.rnn:
            after = [{"RNN_TANH": torch.tanh, "RNN_RELU": torch.relu}[rnn.mode](row[0] + hidden)]
        if NEEDS.packed and active is not None:
            after = [torch.where(row[1] > 0, new, old) for new, old in zip(after, state)]
        return after, after[0].clone()

    if NEEDS.packed:
        rows += [] if active is None else [active.to(x.dtype)]
    state = [each.reshape(-1).clone().view(each.shape) for each in state]
    if NEEDS.as_loop and as_loop:
        return _while_scan(step, state, rows, suffix.endswith("reverse"))
    return torch._higher_order_ops.scan(step, state, rows, reverse=suffix.endswith("reverse"))


def _recurrent(rnn, x, hx=None, as_loop=False, forward=None):
    """Return `rnn(x, hx)` for a length that export need not know."""
    if not torch.compiler.is_exporting():
        return (rnn if forward is None else forward)(x, hx)
    if NEEDS.packed and isinstance(x, tuple):
        y, active = x[0], torch.arange(x[0].shape[0], device=x[0].device)[:, None, None] < x[1].to(x[0].device)[:, None]
    elif NEEDS.packed:
        y, active = x[:, None] if x.dim() == 2 else x.transpose(0, int(rnn.batch_first)), None
    else:
        y = x[:, None] if x.dim() == 2 else x.transpose(0, int(rnn.batch_first))
    if NEEDS.as_loop:
        torch._check(y.shape[0] >= 1)
    directions, finals = ("", "_reverse")[: 1 + rnn.bidirectional], []
    sizes = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)[: 1 + (rnn.mode == "LSTM")]
    zeros = [y.new_zeros(rnn.num_layers * len(directions), y.shape[1], size) for size in sizes]
    hx = zeros if hx is None else [h.view_as(z) for h, z in zip(hx if rnn.mode == "LSTM" else [hx], zeros)]
    for layer in range(rnn.num_layers):
        if layer and rnn.training:
            y = torch.nn.functional.dropout(y, rnn.dropout)
        for name in directions:
            first = [h[len(finals)] for h in hx]
            if NEEDS.packed:
                finals.append(_recurrent_direction(rnn, f"l{layer}{name}", y, first, active, as_loop=as_loop))
            else:
                finals.append(_recurrent_direction(rnn, f"l{layer}{name}", y, first, as_loop=as_loop))
        y = torch.cat([outputs for _, outputs in finals[-len(directions) :]], dim=2)
    last = [torch.stack(states) for states in zip(*[state for state, _ in finals])]
    if NEEDS.packed and isinstance(x, tuple):
        return (y, x[1]), tuple(last) if rnn.mode == "LSTM" else last[0]
    y, *last = [each[:, 0] for each in (y, *last)] if x.dim() == 2 else [y.transpose(0, int(rnn.batch_first)), *last]
    return y, tuple(last) if rnn.mode == "LSTM" else last[0]


def _pack_padded(input, lengths, batch_first=False, enforce_sorted=True):
    """Return `pack_padded_sequence`. Under export the batch stays padded and carries its lengths."""
    if not torch.compiler.is_exporting():
        return torch.nn.utils.rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted)
    torch._check(((lengths >= 1) & (lengths.long() <= input.shape[int(batch_first)])).all().long().item() > 0)
    # Copies, as torch's own are: the caller may write to its tensors.
    return input.transpose(0, int(batch_first)).clone(memory_format=torch.contiguous_format), lengths.long().clone()


def _pad_packed(sequence, batch_first=False, padding_value=0.0, total_length=None):
    """Return `pad_packed_sequence`, for the result of `_pack_padded` or `_recurrent`."""
    if not torch.compiler.is_exporting():
        return torch.nn.utils.rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    (values, lengths), length = sequence, sequence[1].max().item() if total_length is None else total_length
    torch._check(length >= 1)
    time = torch.arange(length, device=values.device)
    is_padding = (time[:, None] >= lengths.to(values.device))[(..., *[None] * (values.dim() - 2))]
    padded = values.index_select(0, time.clamp(max=values.shape[0] - 1)).masked_fill(is_padding, padding_value)
    return padded.transpose(0, int(batch_first)), lengths.cpu().clone()


def _with_autograd(function, *inputs):
    """Call a function that differentiates. Export does not see what autograd runs, so it is given a recording."""
    if not torch.compiler.is_exporting():
        return function(*inputs)
    tracing = torch.fx.experimental.proxy_tensor
    with tracing.disable_proxy_modes_tracing():
        recording = tracing.make_fx(function)(*inputs)
    return recording(*inputs)


def _unvalidated(function):
    """Return the function; under export, one in which distributions do not validate by default."""
    if not torch.compiler.is_exporting():
        return function

    def call(*args, **kwargs):
        default = torch.distributions.Distribution._validate_args
        torch.distributions.Distribution.set_default_validate_args(False)
        try:
            return function(*args, **kwargs)
        finally:
            torch.distributions.Distribution.set_default_validate_args(default)

    return call


def _unstacked(module):
    """Return the module; under export, a call of it that may raise without upsetting the tracer's stack of modules."""
    is_plain = type(module).__call__ is torch.nn.Module.__call__
    return module._call_impl if is_plain and torch.compiler.is_exporting() else module


def _unscripted(function):
    """Return the Python that a function was compiled from, if `torch.jit.script` has compiled it."""
    return function._torchdynamo_inline if isinstance(function, torch.jit.ScriptFunction) else function


def _sparse_matrix(indices, values, size, *, dtype=None, device=None, **options):
    """Return `torch.sparse_coo_tensor`; under export, its entries."""
    if not torch.compiler.is_exporting():
        return torch.sparse_coo_tensor(indices, values, size, dtype=dtype, device=device, **options)
    rows, columns = indices.to(device, torch.long)
    return {"rows": rows, "columns": columns, "values": values.to(device, dtype), "size": size}


def _sparse_product(matrix, dense):
    """Return `matrix @ dense` for the result of `_sparse_matrix`."""
    if not isinstance(matrix, dict):
        return torch.sparse.mm(matrix, dense) if dense.dim() == 2 else matrix @ dense
    spread = (slice(None), *[None] * (dense.dim() - 1))
    terms = matrix["values"][spread] * dense.index_select(0, matrix["columns"])
    if "spare" in matrix:  # 0 times infinity would be NaN
        terms = terms.masked_fill(matrix["spare"][spread], 0)
    total = terms.new_zeros(matrix["size"][0], *dense.shape[1:])
    return total.scatter_add(0, matrix["rows"][spread].expand_as(terms), terms)


def _sparse_method(matrix, name):
    """Call `t`, `coalesce` or `to_dense` on the result of `_sparse_matrix`."""
    if not isinstance(matrix, dict):
        return getattr(matrix, name)()
    rows, columns, values, (height, width), *spare = matrix.values()
    if name == "to_dense":
        return values.new_zeros(height * width).scatter_add(0, rows * width + columns, values).view(height, width)
    if name == "t":
        rows, columns, height, width = columns, rows, width, height
    if NEEDS.coalesce and name == "coalesce" and values.is_floating_point():
        # The first entry at each place takes the total. The others stay as spares, so that their count is fixed.
        keys, order = (rows * width + columns).topk(rows.shape[0])  # ExecuTorch has no `sort`
        before = torch.arange(keys.shape[0], device=keys.device) - 1
        spare = [(keys == keys[before.clamp(min=0)]) & (before >= 0)]
        places, rows, columns = (~spare[0]).long().cumsum(0) - 1, rows[order], columns[order]
        values = torch.zeros_like(values).scatter_add(0, places, values[order])[places].masked_fill(spare[0], 0)
    entries = {"rows": rows.clone(), "columns": columns.clone(), "values": values.clone(), "size": (height, width)}
    return {**entries, "spare": spare[0]} if spare else entries
