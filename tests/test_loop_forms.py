"""Each loop gets the cheapest form that its body allows, and that form gives the original's result at other sizes."""

import pytest
import torch
from support import exported, job_for, patterns_of, verified

import autofix
from autofix.patterns.libraries.runtime import _pack_padded
from autofix.patterns.ragged.runtime import _by_length, _key_mask
from autofix.running.emulation import as_if_exporting
from autofix.targets.base import LOOP_OPERATORS, all_nodes, operator_of

PACKED = "x, lengths", "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})"
COLUMNS = "x, lengths", "torch.randn(4, 9), torch.tensor([4, 2, 3])", "({1: n}, {0: m})"
PADDED = "x, lengths", "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])", "({0: n, 1: m}, {0: n})"
COUNTS = "x, lengths", "torch.randn(3, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: n})"
ROWS = "x", "torch.randn(5, 4)", "({0: n},)"
TIME = "x", "torch.randn(2, 5, 4)", "({1: n},)"
IMAGES = "x", "torch.randn(5, 4, 6)", "({0: n},)"
OTHER = {
    PACKED: lambda: (torch.randn(37, 4), torch.tensor([2, 21, 5, 2, 7])),
    COLUMNS: lambda: (torch.randn(4, 37), torch.tensor([2, 21, 5, 2, 7])),
    PADDED: lambda: (torch.randn(4, 11, 4), torch.tensor([11, 2, 7, 3])),
    COUNTS: lambda: (torch.randn(5, 4), torch.tensor([2, 0, 9, 1, 3])),
    ROWS: lambda: (torch.randn(23, 4),),
    TIME: lambda: (torch.randn(2, 23, 4),),
    IMAGES: lambda: (torch.randn(11, 4, 6),),
}
LAYERS = "linear=nn.Linear(4, 4), norm=nn.LayerNorm(4), conv=nn.Conv1d(4, 2, 3), cell=nn.LSTMCell(4, 4)"
LAYERS += ", same=nn.Conv1d(4, 4, 3, padding=2, dilation=2), attention=nn.MultiheadAttention(4, 2, batch_first=True)"

AT_ONCE = {
    "standardised segments": (PACKED, """
        return torch.cat([(g - g.mean(0)) / (g.std(0, unbiased=False) + 1) for g in x.split(lengths.tolist())])
    """),
    "head on a pooled segment": (PACKED, """
        pooled = []
        for g in x.split(lengths.tolist()):
            h = self.linear(g).relu()
            pooled.append(self.norm(torch.cat([h.max(0).values[:2], h.amin(dim=0)[2:]])))
        return torch.stack(pooled, dim=1)
    """),
    "attention pooling by a product": (PACKED, """
        return torch.stack([F.softmax(self.linear(g)[:, 0], dim=0) @ g for g in x.split(lengths.tolist())])
    """),
    "division by the length": (PACKED, """
        return torch.cat([g.sum(0, keepdim=True) / math.sqrt(len(g) + 1) for g in x.split(lengths.tolist())])
    """),
    "segments along the last axis": (COLUMNS, """
        return torch.cat([g - g.mean(-1, keepdim=True) + g.sum() for g in x.split(lengths.tolist(), dim=1)], dim=1)
    """),
    "two lists": (PACKED, """
        means, centred = [], []
        for g in x.split(lengths.tolist()):
            mean = g.mean(0)
            means.append(mean)
            centred.append(g - mean)
        return torch.stack(means), torch.cat(centred)
    """),
    "prefixes by index": (PADDED, """
        return torch.stack([self.linear(x[i, : lengths[i]]).sum(0) for i in range(x.shape[0])])
    """),
    "prefixes packed": (PADDED, "return torch.cat([row[:n] for row, n in zip(x, lengths.tolist())])"),
    "masked rows": (PADDED, "return torch.stack([row[row[:, 0] > 0].sum(0) for row in x])"),
    "mask filled row by row": (PADDED, """
        mask = torch.zeros(x.shape[:2], dtype=torch.bool)
        for i, n in enumerate(lengths.tolist()):
            mask[i, :n] = True
        return mask
    """),
    "repeated rows": (COUNTS, """
        return torch.cat([self.linear(row).repeat(n, 1) for row, n in zip(x, lengths.tolist())])
    """),
    "ranges of a step": (ROWS, """
        return pad_sequence([x[start : start + 3] for start in range(0, x.shape[0], 3)], batch_first=True)
    """),
    "rows under vmap": (ROWS, "return torch.stack([torch.outer(row, row).softmax(0) for row in x])"),
    "rows stored by index": (ROWS, """
        out = torch.empty_like(x)
        for i in range(x.shape[0]):
            out[i] = self.norm(x[i]) * (i + 1)
        return out
    """),
    "convolution on each image": (IMAGES, "return torch.cat([self.conv(image[None]).relu() for image in x])"),
    "repeated rows, padded by a helper": (PADDED, """
        def pad(self, xs, value):
            count, longest = len(xs), max(x.size(0) for x in xs)
            out = xs[0].new(count, longest, *xs[0].size()[1:]).fill_(value)
            for i in range(count):
                out[i, : xs[i].size(0)] = xs[i]
            return out

        def forward(self, x, lengths):
            repeats = (x[..., 0] > 0).long() + lengths[:, None] % 2
            return self.pad([torch.repeat_interleave(row, n, dim=0) for row, n in zip(x, repeats)], -1.0)
    """),
    "a padding helper": (PACKED, """
        def padded(self, pieces):
            out = pieces[0].new_zeros(len(pieces), max(p.size(0) for p in pieces), pieces[0].size(1))
            for i, piece in enumerate(pieces):
                out[i, : piece.size(0)] = piece
            return out

        def forward(self, x, lengths):
            return self.padded([self.linear(piece) for piece in x.split(lengths.tolist())])
    """),
}  # fmt: skip
SCANS = {
    "cell with a pair of states": (TIME, """
        state, outputs = (x.new_zeros(2, 4), x.new_zeros(2, 4)), []
        for t in range(x.size(1)):
            state = self.cell(x[:, t], state)
            outputs.append(state[0])
        return torch.stack(outputs, dim=1), state[1]
    """),
    "projection that moves out": (TIME, """
        h, outputs = torch.zeros(2, 4), []
        for frame in x.unbind(1):
            gate = torch.sigmoid(self.linear(frame))
            h = gate * h + (1 - gate) * self.norm(frame + h)
            outputs.append(h.unsqueeze(1))
        return torch.cat(outputs, dim=1)
    """),
    "range from 1": (ROWS, """
        h, out, outputs = x[0], x.clone(), [x[0]]
        for t in range(1, x.shape[0]):
            h = torch.tanh(self.linear(h) + x[t] - x[t - 1])
            out[t] = h * 2
            outputs.append(h)
        return torch.stack(outputs), out, h
    """),
    "tensor that grows by cat": (ROWS, """
        out = x[:1]
        for row in x:
            out = torch.cat([out, self.linear(out[-1:]).tanh() + row])
        return out
    """),
    "sum in place": (ROWS, """
        total = torch.zeros(4)
        for row in x:
            total += row.tanh()
        return total
    """),
    "appends under a test": (ROWS, """
        level, kept = x.new_zeros(4), []
        for row in x:
            level = 0.5 * level + row
            if level[0] > 0:
                kept.append(level)
                level = level - 1
            kept.append(row)
        return torch.stack(kept)
    """),
    "no state, and no batch rule": (IMAGES, "return torch.stack([self.conv(image) for image in x])"),
}  # fmt: skip


def loop_operators(load, given, source, pattern, assumed=""):
    if "def forward" not in source:
        source = f"def forward(self, {given[0]}):" + (source if "\n" in source else f"\n    {source}")
    job = job_for(load, source, *given[1:], LAYERS)
    fixed = autofix.repair(**job, examples=20)
    report, inputs = autofix.report(fixed), OTHER[given]()
    assert pattern in patterns_of(report), str(report)
    assert [assumed in each for each in report.assumptions] == [True] * bool(assumed), str(report)
    torch.testing.assert_close(verified(fixed)(*inputs), job["mod"](*inputs))
    return [name for node in all_nodes(report.exported_program) if (name := operator_of(node)) in LOOP_OPERATORS]


@pytest.mark.breadth
@pytest.mark.parametrize(("given", "source"), AT_ONCE.values(), ids=AT_ONCE)
def test_independent_iterations_need_no_loop_operator(load, given, source):
    assert loop_operators(load, given, source, "all-at-once") == []


WITHIN = {
    "first, last and middle row": (
        PACKED,
        """
        return torch.stack([torch.cat([g[0], g[-1], g[len(g) // 2]]) for g in x.split(lengths.tolist())])
    """,
    ),
    "differences and a slice": (
        COLUMNS,
        """
        parts = x.split(lengths.tolist(), 1)
        return torch.stack([(g[:, 1:] - g[:, :-1]).abs().sum(1) + g[:, -3:].logsumexp(1) for g in parts])
    """,
    ),
    "flipped rows": (
        PACKED,
        """
        return torch.cat([g.flip(0).log_softmax(0) for g in x.split(lengths.tolist())])
    """,
    ),
    "several queries": (
        PACKED,
        """
        return torch.stack([(self.linear.weight @ g.T).softmax(-1) @ g for g in x.split(lengths.tolist())])
    """,
    ),
    "convolutions over prefixes": (
        PADDED,
        """
        out = torch.zeros_like(x)
        for i, n in enumerate(lengths):
            out[i, :n] = self.same(self.same(x[i, :n].T).relu()).T
        return out
    """,
    ),
    "attention in chunks with a short last one": (
        TIME,
        """
        pooled = []
        for start in range(0, x.shape[1], 3):
            end = min(start + 3, x.shape[1])
            chunk = x[:, start:end]
            attended, _ = self.attention(chunk, chunk, chunk, need_weights=False)
            pooled.append(attended.mean(1) + start)
        return torch.stack(pooled, 1)
    """,
    ),
    "split into chunks": (ROWS, "return torch.cat([chunk.sort(0).values for chunk in x.split(3)])"),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("given", "source"), WITHIN.values(), ids=WITHIN)
def test_rows_that_meet_within_an_iteration_need_no_loop_operator(load, given, source):
    assert loop_operators(load, given, source, "all-at-once") == []


@pytest.mark.breadth
def test_running_offset_that_is_also_a_term_is_checked_and_listed(load):
    source = """
        outputs, start = [], 0
        for n in lengths.tolist():
            end = start + n
            outputs.append(x[start:end] * n + start)
            start = end
        return torch.cat(outputs)
    """
    assert loop_operators(load, PACKED, source, "all-at-once", "`start` stays within int64") == []


@pytest.mark.breadth
def test_lengths_that_must_agree_are_checked_and_listed(load):
    source = "return torch.cat([row[:n] * torch.arange(n)[:, None] for row, n in zip(x, lengths.tolist())])"
    assert loop_operators(load, PADDED, source, "all-at-once", "is broadcast") == []


@pytest.mark.breadth
def test_running_totals_take_memory_in_proportion_to_the_rows(load):
    source = (
        "def forward(self, x, lengths):\n    return torch.cat([g[1:].cumsum(0) for g in x.split(lengths.tolist())])"
    )
    job = job_for(load, source, *PACKED[1:])
    program = exported(autofix.repair(**job, examples=20), job)
    for lengths in ([33, *[1] * 31], [1, 1]):
        inputs = torch.randn(sum(lengths), 4), torch.tensor(lengths)
        torch.testing.assert_close(program(*inputs), job["mod"](*inputs))
    inputs = torch.randn(64, 4), torch.tensor([33, *[1] * 31])
    with torch.profiler.profile(profile_memory=True) as profile:
        program(*inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * inputs[0].nbytes


def test_groups_of_segments_may_all_be_empty():
    joined = _by_length(lambda _, batch: batch * 2, torch.tensor([0, 0]), [torch.ones(0, 4)], [0], 0)
    assert joined.shape == (0, 4)


def test_padding_gets_no_weight_from_a_query_whose_real_keys_are_masked():
    keys, own = torch.ones(1, 3, 4), torch.tensor([-torch.inf, -torch.inf, 0])
    mask = own + _key_mask(torch.tensor([2]), keys, dim=1, rank=3)
    assert not torch.nn.functional.scaled_dot_product_attention(keys, keys, keys, attn_mask=mask).any()


@pytest.mark.breadth
def test_attention_on_batches_of_one_segment_runs_in_groups(load):
    source = """
        outputs = []
        for g in x.split(lengths.tolist()):
            batch = g.unsqueeze(0)
            outputs.append(self.attention(batch, batch, batch)[0].squeeze(0))
        return torch.cat(outputs)
    """
    assert loop_operators(load, PACKED, source, "segment-attention") == ["while_loop"]


@pytest.mark.breadth
def test_attention_on_chunks_that_carry_a_memory(load):
    source = """
        outputs, memory = [], x.new_zeros(2, 1, 4)
        for start in range(0, x.size(1), 3):
            outputs.append(self.attention(*[x[:, start : start + 3] + memory] * 3, need_weights=False)[0])
            memory = memory + 1
        return torch.cat(outputs, dim=1)
    """
    assert "while_loop" in loop_operators(load, TIME, source, "slice-to-gather", "is not empty")


@pytest.mark.breadth
@pytest.mark.parametrize(("given", "source"), SCANS.values(), ids=SCANS)
def test_loop_along_an_input_is_one_scan(load, given, source):
    assert loop_operators(load, given, source, "loop-to-scan") == ["scan"]


RARE = {
    "tolist is a snapshot": ("torch.randn(5)", "({0: n},)", torch.tensor([1e7, 1.0, 2.0]), """
        y = x.clone()
        for i, value in enumerate(y.tolist()):
            after = (i + 1) % y.shape[0]
            y[after] = torch.where(y.new_full((), value) > 9e6, 1e7, y[after])
        return y
    """),
    "list built before its variable changes": (*ROWS[1:], torch.tensor([[1e7] * 4, [1.0] * 4]), """
        gain, total = x.new_ones(4), x.new_zeros(4)
        scaled = [row.tanh() * gain for row in x]
        for item, row in zip(scaled, x):
            gain, total = torch.where(row > 9e6, gain / 2, gain), total + item
            if total.sum() > 50:
                break
        return total, gain
    """),
    "selection that is empty": (*ROWS[1:], torch.full((2, 4), 1e30), """
        states = [x.new_zeros(4)]
        for row in x[x[:, 0] < 9e29]:
            states.append(row.tanh() + states[-1])
        return torch.stack(states)
    """),
    "step that is negative": ("torch.tensor([1, 7, 2])", "None", torch.tensor([7, 1, -2]), """
        (start, stop, step), total = x.clamp(-9, 9).tolist(), torch.zeros(())
        for t in range(start, stop, step):
            total = total * 2 + t
        return total
    """),
    "lookup past the last iteration": ("torch.zeros(5)", "({0: n},)", torch.tensor([1.0, 2.0, 9.0]), """
        place, rows = x.new_zeros(1), [self.linear.weight[:1]]
        for t in range(x.shape[0] - 1):
            place = place + x[t].abs()
            rows.append(self.linear.weight[place.long()])
        return torch.cat(rows)
    """),
    "division behind its guard": ("torch.tensor([3, 4, 5])", "({0: n},)", torch.tensor([77_777_777, 77_777_777]), """
        seen = (x != 77_777_777).sum()
        return x + 1 if seen > 0 and x.sum() // seen > 3 else x - 1
    """),
    "spread of equal rows": (*ROWS[1:], torch.full((47, 4), 0.7), """
        return torch.stack([g.std(0, unbiased=False) * 1e30 for g in x.split(50)])
    """),
    "write through a helper's view": (*ROWS[1:], torch.tensor([[-1e7, 1, 2, 3.0]] * 2), """
        def cleaned(self, x):
            flat = x.view(-1)
            flat.masked_fill_(flat < -9e6, 0)
            return x

        def forward(self, x):
            x = x.clone()
            if x.sum() > 0:
                y = self.cleaned(x) * 2
            else:
                y = x * 3
            return y
    """),
}  # fmt: skip


@pytest.mark.breadth
@pytest.mark.parametrize(("example", "shapes", "rare", "source"), RARE.values(), ids=RARE)
def test_loop_or_branch_is_right_on_an_input_that_no_sample_is_like(load, example, shapes, rare, source):
    job = job_for(load, source if "def forward" in source else f"def forward(self, x):{source}", example, shapes)
    fixed = autofix.repair(**job, examples=12, ignore=["branch-to-cond"] if "cleaned" in source else None)
    torch.testing.assert_close(verified(fixed)(rare.clone()), job["mod"](rare.clone()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_mean_of_a_very_long_segment_does_not_drift_or_overflow(load, dtype):
    source = """
        def forward(self, x, lengths):
            return torch.stack([g.mean(0) + g.amax(0) * 30_000 / len(g) for g in x.split(lengths.tolist())])
    """
    example = f"torch.rand(9, 1, dtype={dtype}), torch.tensor([4, 2, 3])"
    job = job_for(load, source, example, "({0: torch.export.Dim.DYNAMIC}, {0: m})")
    fixed, x = autofix.repair(**job, examples=12), torch.full((300_002, 1), 0.7, dtype=dtype)
    assert patterns_of(autofix.report(fixed)) == ["all-at-once"]
    assert exported(fixed, job)(x, torch.tensor([300_000, 2]))[0].item() == pytest.approx(
        0.77, 20 * torch.finfo(dtype).eps
    )


def test_packed_lengths_may_be_floats():
    with as_if_exporting():
        assert _pack_padded(torch.zeros(5, 2), torch.tensor([5.4, 2.0]))[1].tolist() == [5, 2]


@pytest.mark.parametrize(
    ("body", "select"),
    [
        ("y.clamp_(max=9e6) if x.sum() > 0 else y", "branch-to-select"),
        ("self.heads[(x.sum() > 0).long()](y)", "module-by-index"),
    ],
)
def test_write_that_would_always_run_is_not_verified(load, body, select):
    heads = "heads=nn.ModuleList([nn.Hardtanh(-9e6, 9e6, inplace=True), nn.Identity()])"
    job = job_for(load, f"def forward(self, x):\n    y = x.tanh()\n    return {body}", *ROWS[1:], heads)
    with pytest.raises(autofix.RepairError, match="changes a tensor in place"):
        autofix.repair(**job, examples=12, select=[select])


@pytest.mark.parametrize(
    ("given", "result", "assumed"),
    [
        (ROWS, "[self.linear(x.repeat(5, 1)[t - 1 : t + 3].T) for t in range(1, x.shape[0] + 1)]", "lies within"),
        (PACKED, "[g.sum(0) for g in torch.tensor_split(x, lengths.cumsum(0).tolist())]", "never fall"),
    ],
)
def test_cut_that_the_program_refuses_is_listed(load, given, result, assumed):
    job = job_for(load, f"def forward(self, {given[0]}):\n    return torch.stack({result})", *given[1:])
    assert assumed in str(autofix.report(autofix.repair(**job, examples=12)).assumptions)


def test_loop_tests_the_length_of_its_list_before_a_value(load):
    code = """
    def forward(self, x):
        h, tokens = x.sum(0), [1]
        while len(tokens) < 12 and tokens[-1] != 2:
            h = h.roll(1)
            tokens.append(int(h.argmax()))
        return torch.tensor(tokens)
    """
    job = job_for(load, code, *ROWS[1:])
    program = exported(autofix.repair(**job, examples=12), job)
    assert program(torch.eye(4)[[3, 3]]).tolist() == [1, 0, 1, 2]
    assert program(torch.zeros(3, 4)).tolist() == [1] + [0] * 11


def test_first_test_of_a_loop_sees_none_and_not_zeros(load):
    code = """
    def forward(self, x):
        current, previous = ((x.nan_to_num(0, 0, 0).clamp(-9, 9).sum() * 1e4).long() * 7919 % 100003)[None], None
        current = (current - 7919).abs()
        while previous is None or not torch.equal(current, previous):
            previous, current = current, current // 2 + 3
        return current
    """
    job = job_for(load, code, *ROWS[1:])
    x = torch.zeros(2, 4).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1.5e-4))
    assert exported(autofix.repair(**job, examples=12), job)(x).tolist() == [5]


@pytest.mark.breadth
def test_table_is_filled_from_its_own_entries(load):
    code = """
    def forward(self, x):
        cost = x.clone()
        for i in range(1, x.shape[0]):
            for j in range(1, x.shape[1]):
                cost[i, j] = x[i, j] + min(cost[i - 1, j], cost[i, j - 1])
        return cost
    """
    job = job_for(
        load, code, "torch.randn(3, 4)", "({0: torch.export.Dim('h', max=6), 1: torch.export.Dim('w', max=6)},)"
    )
    program = exported(autofix.repair(**job, examples=8), job)
    assert program(torch.tensor([[0.0, 5, 1], [2, 1, 1]])).tolist() == [[0, 5, 1], [2, 3, 2]]


@pytest.mark.parametrize("body", ["return (x > 0) & (x.shape[0] < 8)", "y = x > 0; y &= x.shape[0] < 8; return y"])
def test_flag_of_a_size_joins_a_mask(load, body):
    job = job_for(load, f"def forward(self, x):\n    {body}", *ROWS[1:])
    program = exported(autofix.repair(**job, examples=12), job)
    assert [program(torch.ones(rows, 4)).sum() for rows in (7, 8)] == [28, 0]


@pytest.mark.breadth
def test_comprehension_in_one_side_of_a_conditional_expression(load):
    code = """
    def forward(self, x, lengths):
        return 2 * (x[:, 0] if x.sum() < 0 else torch.stack([r[:k].sum(0) for r, k in zip(x, lengths.tolist())]))
    """
    job = job_for(load, code, *PADDED[1:])
    program, x, lengths = exported(autofix.repair(**job, examples=12), job), torch.ones(2, 5, 4), torch.tensor([5, 2])
    assert [program(each, lengths)[:, 0].tolist() for each in (x, -x)] == [[10, 4], [-2, -2]]


@pytest.mark.breadth
def test_flag_that_starts_as_a_constant_is_tested_inside_a_branch(load):
    code = """
    def forward(self, x):
        if x.sum() > 0:
            done = False
            for scale in (2, 3):
                if not done:
                    x = x * scale
                    done = x.max().item() > 5
        return x
    """
    job = job_for(load, code, *ROWS[1:])
    program = exported(autofix.repair(**job, examples=12, select=["branch-to-cond"]), job)
    assert [program(torch.full((2, 4), value)).max() for value in (1.0, 4.0, -1.0)] == [6, 8, -1]
