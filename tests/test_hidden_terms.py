"""Rewrites that must hold by their own reason, as a term may be 0 on every input drawn."""

import pytest
import torch
from support import exported, job_for, patterns_of

import autofix

X = "torch.randn(5, 4)", "({0: n},)"
PACKED = "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})"
BATCH = "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])", "({0: n, 1: m}, {0: n})"
slow = pytest.mark.breadth


def repaired(load, source, given, layers="", **options):
    job = job_for(load, source, *given, layers)
    fixed = autofix.repair(**job, examples=8, **options)
    with torch.no_grad():
        torch.testing.assert_close(exported(fixed, job)(*job["args"]), job["mod"](*job["args"]))
    return autofix.report(fixed)


def doubts(load, source, given, layers=""):
    report = autofix.report(
        autofix.repair(**job_for(load, source, *given, layers), examples=8, allow_inconclusive=True)
    )
    return report.notes[0] if report.verdict == "inconclusive" else ""


@pytest.mark.parametrize(
    "code",
    [
        "np.abs(spectrum) + np.var(spectrum, axis=1)[:, None]",
        "np.transpose(a[:2, :2, None] * a[0, :2], axes=(1, 0, 2)).copy()",
        "a * (a.argmax(1)[:, None] == [0, 1, 2, 3]) + (np.full(2, 0.1) == (0.1, 0.2)).sum()",
    ],
    ids=["complex operand", "axes by keyword", "comparison with a list"],
)
def test_numpy_keeps_its_meaning(load, code):
    source = f"""
        def forward(self, x):
            a, spectrum = x.numpy(), torch.fft.fft(x).numpy()
            return torch.from_numpy({code})
        """
    assert patterns_of(repaired(load, source, (X[0], "None"))) == ["numpy-to-torch"]


def test_numpy_array_with_added_axes_is_not_taken_as_it_is(load):
    source = "def forward(self, x):\n    return torch.from_numpy(np.array(x.numpy(), ndmin=3))"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X), examples=8)
    assert "after its rewrite" not in refusal.value.report.declined["numpy-to-torch"]


def test_slice_beside_a_list_is_not_gathered(load):
    source = "def forward(self, x):\n    return x.T[[0, 2], 3 : x.shape[0] - 1]"
    job = job_for(load, source, "torch.randn(6, 4)", X[1])
    with pytest.raises(autofix.RepairError, match="the slice stands beside an index tensor"):
        autofix.repair(**job, select=["slice-to-gather"], examples=8)


@slow
@pytest.mark.parametrize("items", ["a * 2 - b for a, b in", "pair[0].item() - 3 * pair[1].item() for pair in"])
def test_loop_over_columns_reads_their_entries(load, items):
    source = f"def forward(self, x):\n    return torch.tensor([{items} x.T[:2].unbind(1)])"
    assert patterns_of(repaired(load, source, X)) == ["length-loop"]


@slow
def test_variance_of_segments_takes_a_fractional_correction(load):
    source = """
        def forward(self, x, lengths):
            return torch.stack([clip.var(0, correction=0.5) for clip in x.split(lengths.tolist())])
        """
    assert "all-at-once" in patterns_of(repaired(load, source, PACKED))


@slow
def test_queries_that_are_scaled_in_place_are_scaled_once(load):
    source = """
        def forward(self, x, lengths):
            x = x[:, None, : lengths.max().item()]
            keep, queries = torch.arange(x.shape[2]) < lengths[:, None, None, None], x + 1
            return F.scaled_dot_product_attention(queries.mul_(2), x, x, attn_mask=keep)
        """
    assert "full-attention-mask" in patterns_of(repaired(load, source, BATCH, ignore=["plain-attention"]))


@slow
def test_default_that_still_means_the_same_is_written_out(load):
    source = """
        def clips(self, x, lengths, gain=math.pi, dtype=torch.float64):
            return (x.to(dtype) * gain).split(lengths.tolist())

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
        """
    assert "inline-call" in patterns_of(repaired(load, source, PACKED))


@pytest.mark.parametrize(
    ("code", "is_doubted"),
    [("len(graph)", True), ("torch.is_tensor(graph)", True), ("isinstance(graph, (list, tuple))", False)],
)
def test_question_to_a_sparse_matrix(load, code, is_doubted):
    source = f"""
        def forward(self, x):
            nodes = torch.arange(x.shape[0])
            graph = torch.sparse_coo_tensor(nodes.expand(2, -1), x[:, 0], (x.shape[0], x.shape[0]))
            return torch.sparse.mm(graph, x) + 0 * {code}
        """
    assert ("gets a plain dict" in doubts(load, source, X)) == is_doubted


@slow
@pytest.mark.parametrize(
    ("code", "is_doubted"),
    [
        ("packed[0].dim()", True),
        ("isinstance(packed, nn.utils.rnn.PackedSequence)", True),
        ("isinstance(packed, tuple)", False),
    ],
)
def test_question_to_a_packed_batch(load, code, is_doubted):
    source = f"""
        def forward(self, x, lengths):
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.gru(packed)[1] + 0 * {code}
        """
    assert ("gets a plain tuple" in doubts(load, source, BATCH, "gru=nn.GRU(4, 2)")) == is_doubted


@slow
@pytest.mark.parametrize(
    ("line", "steps", "doubt"),
    [
        ("terms.append(x)", "2", "changes a copy of `terms`"),
        ("pass", "(x * 0).nan_to_num(0).sum()", "makes a tensor for `steps` a number"),
        ("own = [x]; own.append(x)", "2", ""),
    ],
)
def test_argument_that_torchscript_converts(load, line, steps, doubt):
    source = f"""
        def forward(self, x):
            return self.limited(x, [x], {steps})

        @torch.jit.script
        def limited(x, terms: list[torch.Tensor], steps: int):
            {line}
            return (x / x.max() if x.max() > 1 else x) + terms[0] * steps
        """
    found = doubts(load, source, X)
    assert doubt in found and bool(found) == bool(doubt)


@slow
def test_list_that_torchscript_copies_in_another_function(load):
    source = """
        def other(self, x):
            terms = [x]
            return self.limited(x, terms, False) + (terms[-1] * 0).nan_to_num(0)

        def forward(self, x):
            return self.limited(x, (x,), True) + self.other(x)

        @torch.jit.script
        def limited(x, terms: list[torch.Tensor], is_on: bool):
            if not is_on:
                terms.append(-x)
            return x / x.max() if is_on and x.max() > 1 else x
        """
    job = job_for(load, source, *X)
    fixed = autofix.repair(**job, examples=8, allow_inconclusive=True)
    assert "changes a copy of `terms`" in autofix.report(fixed).notes[0]


def test_list_that_stays_one_tensor_cannot_be_reordered(load):
    source = """
        def encode(self, x, lengths):
            return {"clips": list((x * 0).nan_to_num(0).split(lengths.tolist()))}

        def forward(self, x, lengths):
            clips = self.encode(x, lengths)["clips"]
            clips.reverse()
            return torch.cat(clips)
        """
    with pytest.raises(autofix.RepairError, match="are used apart"):
        autofix.repair(**job_for(load, source, *PACKED), select=["one-piece"], examples=8)


@slow
@pytest.mark.parametrize(
    ("before", "ending"),
    [
        ("pass", "return torch.cat(parts) if len(parts) > 1 else parts[0]"),
        ("pass", "if len(parts) == 1:\n                return parts[0]\n            return torch.cat(parts)"),
        ("x = torch.cat([x, x])", "return torch.cat(parts).sum(0)"),
    ],
    ids=["shortcut for one batch", "early return for one batch", "rows added after they are counted"],
)
def test_micro_batches_run_as_one(load, before, ending):
    source = f"""
        def forward(self, x):
            count = x.shape[0]
            {before}
            parts = [x[start : start + 2].sin() for start in range(0, count, 2)]
            {ending}
        """
    assert "micro-batches" in patterns_of(repaired(load, source, X))


GATED = """
    def forward(self, x):
        gap = F.normalize(x, dim=1).sum(1) - 9
        hits = {gate}.nan_to_num(0)
        return (x if x.sum() > 0 else -x) + hits[:, None] * {factor}
    """


@slow
@pytest.mark.parametrize("gate", ["gap.relu()", "F.relu(gap, inplace=True)", "gap.clamp(min=0)"])
@pytest.mark.parametrize(("factor", "is_doubted"), [("2", False), ("(2 + torch.compiler.is_exporting())", True)])
def test_gate_that_no_input_opens_is_opened(load, gate, factor, is_doubted):
    assert ("with each `" in doubts(load, GATED.format(gate=gate, factor=factor), X)) == is_doubted
