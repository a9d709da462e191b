"""Functions that the library patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _scan(step, state, rows, reverse, as_loop):
    """torch's `scan`, for outputs shaped like `state[0]`. It takes no length that depends on data; a loop does."""
    length, shapes = rows[0].shape[0], torch.fx.experimental.symbolic_shapes
    if not (as_loop or torch.compiler.is_dynamo_compiling() or shapes.free_unbacked_symbols(length)):
        return torch._higher_order_ops.scan(step, state, rows, reverse=reverse)
    count = torch.scalar_tensor(length, dtype=torch.long)

    def body(index, state, outputs):
        place = (count - 1 - index if reverse else index)[None].to(outputs.device)
        state, output = step(state, [each.index_select(0, place)[0] for each in rows])
        return index + 1, state, outputs.index_copy(0, place, output[None])

    first = torch.zeros((), dtype=torch.long), state, state[0].new_zeros(length, *state[0].shape)
    return torch.while_loop(lambda index, *_: index < count, body, first)[1:]


def _recurrent_direction(rnn, suffix, x, state, lengths, as_loop):
    """One layer and direction of an RNN, GRU or LSTM on (time, batch, features): its last state, and its outputs."""
    linear, mode, size = torch.nn.functional.linear, rnn.mode, rnn.hidden_size
    weight_ih, weight_hh = getattr(rnn, f"weight_ih_{suffix}"), getattr(rnn, f"weight_hh_{suffix}")
    projection = getattr(rnn, f"weight_hr_{suffix}", None)
    zeros = x.new_zeros(weight_ih.shape[0])
    bias_ih, bias_hh = [getattr(rnn, f"bias_{part}_{suffix}") if rnn.bias else zeros for part in ("ih", "hh")]
    # All that can be is done before the loop. Only a GRU's last gate keeps its two sums apart.
    x, summed = x.contiguous(), 2 * size if mode == "GRU" else weight_ih.shape[0]
    rows = [linear(x, weight_ih[:summed], bias_ih[:summed] + bias_hh[:summed])]
    weight = weight_hh[:summed].t().contiguous()
    if mode == "GRU":
        rows.append(linear(x, weight_ih[summed:], bias_ih[summed:]))
        new_weight, new_bias = weight_hh[summed:].t().contiguous(), bias_hh[summed:].clone()

    def step(state, row):
        gates = torch.addmm(row[0], state[0], weight)
        if mode == "LSTM":
            keep_new, keep_old, new, show = gates.chunk(4, dim=1)
            cell = keep_old.sigmoid() * state[1] + keep_new.sigmoid() * new.tanh()
            output = show.sigmoid() * cell.tanh()
            after = [output if projection is None else linear(output, projection), cell]
        elif mode == "GRU":
            reset, update = gates.sigmoid().chunk(2, dim=1)
            new = torch.addcmul(row[1], reset, torch.addmm(new_bias, state[0], new_weight)).tanh()
            after = [torch.addcmul(new, update, state[0] - new)]
        else:
            after = [gates.tanh() if mode == "RNN_TANH" else gates.relu()]
        if lengths is None:
            return after, after[0].clone()
        active = row[-1] > 0
        return [torch.where(active, new, old) for new, old in zip(after, state)], after[0].masked_fill(~active, 0)

    if lengths is not None:
        rows.append((torch.arange(x.shape[0], device=x.device)[:, None] < lengths)[..., None].to(x.dtype))
    state = [each.reshape(-1).clone().view(each.shape) for each in state]
    return _scan(step, state, rows, suffix.endswith("reverse"), as_loop)


def _recurrent(rnn, x, hx=None, as_loop=False):
    """`rnn(x, hx)` for a length that export need not know."""
    if not torch.compiler.is_exporting():
        return rnn(x, hx)
    lengths = x["lengths"] if isinstance(x, dict) else None
    is_single = lengths is None and x.dim() == 2
    y = x["values"] if lengths is not None else x[:, None] if is_single else x.transpose(0, 1) if rnn.batch_first else x
    torch._check(y.shape[0] >= 1)
    steps = None if lengths is None else lengths.to(y.device)
    directions = ("", "_reverse") if rnn.bidirectional else ("",)
    if hx is None:
        sizes = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size) if rnn.mode == "LSTM" else (rnn.hidden_size,)
        hx = [y.new_zeros(rnn.num_layers * len(directions), y.shape[1], size) for size in sizes]
    else:
        hx = [state[:, None] if is_single else state for state in (hx if rnn.mode == "LSTM" else (hx,))]
    finals = []
    for layer in range(rnn.num_layers):
        outputs = []
        for name in directions:
            first = [h[len(finals)] for h in hx]
            state, output = _recurrent_direction(rnn, f"l{layer}{name}", y, first, steps, as_loop)
            finals, outputs = [*finals, state], [*outputs, output]
        y = torch.cat(outputs, dim=2) if rnn.bidirectional else outputs[0]
    last = [torch.stack(states) for states in zip(*finals)]
    if is_single:
        y, last = y[:, 0], [state[:, 0] for state in last]
    elif lengths is not None:
        y = {"values": y, "lengths": lengths}
    elif rnn.batch_first:
        y = y.transpose(0, 1)
    return y, tuple(last) if rnn.mode == "LSTM" else last[0]


def _recurrent_loop(rnn, x, hx=None):
    """`_recurrent` for a back end that rejects its `scan`."""
    return _recurrent(rnn, x, hx, as_loop=True)


def _pack_padded(input, lengths, batch_first=False, enforce_sorted=True):
    """`pack_padded_sequence`. Under export the batch stays padded and carries its lengths."""
    if not torch.compiler.is_exporting():
        return torch.nn.utils.rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted)
    values = input.transpose(0, 1) if batch_first else input
    torch._check(((lengths > 0) & (lengths <= values.shape[0])).all().long().item() > 0)
    return {"values": values, "lengths": lengths.long()}


def _pad_packed(sequence, batch_first=False, padding_value=0.0, total_length=None):
    """`pad_packed_sequence`, for the result of `_pack_padded` or `_recurrent`."""
    if not torch.compiler.is_exporting():
        return torch.nn.utils.rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    values, lengths = sequence["values"], sequence["lengths"]
    length = lengths.max().item() if total_length is None else total_length
    torch._check(length >= 1)
    time = torch.arange(length, device=values.device)
    is_padding = (time[:, None] >= lengths.to(values.device)).reshape(
        length, values.shape[1], *[1] * (values.dim() - 2)
    )
    padded = values.index_select(0, time.clamp(max=values.shape[0] - 1)).masked_fill(is_padding, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths.cpu()
