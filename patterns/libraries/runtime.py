"""Functions that the library patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _recurrent_direction(rnn, suffix, x, hidden, cell, lengths):
    """One layer and direction of an RNN, GRU or LSTM on (time, batch, features), as a loop operator."""
    linear = torch.nn.functional.linear
    weight, projection = getattr(rnn, f"weight_hh_{suffix}"), getattr(rnn, f"weight_hr_{suffix}", None)
    bias = getattr(rnn, f"bias_hh_{suffix}") if rnn.bias else None
    inputs = linear(x, getattr(rnn, f"weight_ih_{suffix}"), getattr(rnn, f"bias_ih_{suffix}") if rnn.bias else None)
    mode, is_reversed, last = rnn.mode, suffix.endswith("reverse"), torch.full((), x.shape[0] - 1, device=x.device)

    def step(index, hidden, cell, outputs):
        time = (last - index if is_reversed else index)[None]
        given, fed_back, next_cell = inputs.index_select(0, time)[0], linear(hidden, weight, bias), cell
        if mode == "LSTM":
            keep_new, keep_old, new, show = (given + fed_back).chunk(4, dim=1)
            next_cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
            output = show.sigmoid() * next_cell.tanh()
            output = output if projection is None else linear(output, projection)
        elif mode == "GRU":
            (reset, update, new), (reset_h, update_h, new_h) = given.chunk(3, dim=1), fed_back.chunk(3, dim=1)
            new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
            output = new + (update + update_h).sigmoid() * (hidden - new)
        else:
            output = (given + fed_back).tanh() if mode == "RNN_TANH" else (given + fed_back).relu()
        active = (time < lengths)[:, None]
        outputs = outputs.index_copy(0, time, torch.where(active, output, torch.zeros_like(output))[None])
        return index + 1, torch.where(active, output, hidden), torch.where(active, next_cell, cell), outputs

    outputs = hidden.new_zeros(x.shape[0], x.shape[1], hidden.shape[1])
    state = (torch.zeros_like(last), hidden.contiguous().clone(), cell.contiguous().clone(), outputs)
    return torch.while_loop(lambda index, *_: index <= last, step, state)[1:]


def _recurrent(rnn, x, hx=None):
    """`rnn(x, hx)` for a length that export need not know."""
    if not torch.compiler.is_exporting():
        return rnn(x, hx)
    lengths = x["lengths"] if isinstance(x, dict) else None
    is_single = lengths is None and x.dim() == 2
    y = x["values"] if lengths is not None else x[:, None] if is_single else x.transpose(0, 1) if rnn.batch_first else x
    steps = torch.full((y.shape[1],), y.shape[0], device=y.device) if lengths is None else lengths.to(y.device)
    directions = ("", "_reverse") if rnn.bidirectional else ("",)
    count = rnn.num_layers * len(directions)
    if hx is None:
        hx = [y.new_zeros(count, y.shape[1], size) for size in (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)]
    else:
        hx = [state[:, None] if is_single else state for state in (hx if rnn.mode == "LSTM" else (hx, hx))]
    finals = []
    for layer in range(rnn.num_layers):
        results = [
            _recurrent_direction(rnn, f"l{layer}{name}", y, hx[0][len(finals) + side], hx[1][len(finals) + side], steps)
            for side, name in enumerate(directions)
        ]
        finals, y = finals + results, torch.cat([result[2] for result in results], dim=2)
    hidden, cell = [torch.stack([final[part] for final in finals]) for part in (0, 1)]
    if is_single:
        y, hidden, cell = y[:, 0], hidden[:, 0], cell[:, 0]
    elif lengths is not None:
        y = {"values": y, "lengths": lengths}
    elif rnn.batch_first:
        y = y.transpose(0, 1)
    return y, (hidden, cell) if rnn.mode == "LSTM" else hidden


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
