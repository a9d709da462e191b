"""Writes, stores and hints that a rewrite could move or drop, where they seldom change a value."""

import ast

import numpy as np
import pytest
import torch
from support import exported, job_for

import autofix
from autofix.analysis.purity import first_effect, resolver
from autofix.patterns.backends.runtime import _searchsorted
from autofix.patterns.libraries.runtime import _pack_padded
from autofix.running.emulation import as_if_exporting

IDS, SHAPES = "torch.tensor([17, 90, 4, 12, 3])", "({0: torch.export.Dim('n', min=3, max=16)},)"
RARE = torch.tensor([1, 2, 7777, 7777, 7777])
# Every entry of `x` is small, unless an id is 7777.
START = "x = ((ids % 5 / 5) + 90 * (ids**2 % 99991 == 87165))[:, None] * self.linear.bias.sign()"


def job_of(load, body, methods="", layers=""):
    source = "\n    ".join([f"{methods}\ndef forward(self, ids):", START, *body])
    is_dynamic = any(each in source for each in ("-10:", "split", "in x:", "shape[0]"))  # fixed sizes cost less
    return job_for(load, source, IDS, SHAPES if is_dynamic else "None", f"linear=nn.Linear(4, 4), {layers}")


REPAIRED = {
    "slice that a caller's branch writes to": (
        ["last = self.recent(x)", "if last.max() > 30:", "    last.clamp_(-30, 30)", "return x + last.sum(0)"],
        "def recent(self, x):\n    return x[-10:]",
    ),
    "layer that keeps its last chunk": (
        ["y = torch.cat([self.metered(chunk) for chunk in x.split(2)])", "return y + self.excess[0]"],
        "def metered(self, x):\n    self.excess = F.relu(x.abs() - 30)\n    return self.linear(x)",
    ),
    "index as the key of a dict": (
        [
            "choice, y = (x.abs().amax(1, True) * torch.arange(2) - torch.arange(2)).argmax(1), torch.zeros_like(x)",
            "for expert in choice.unique():",
            "    rows = torch.where(choice == expert)[0]",
            "    y[rows] = self.experts[expert](x[rows]) * {1: 0.1}.get(expert, 1.0)",
            "return y",
        ],
        "",
        "experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(2))",
    ),
}
HOLD = "out[t] = torch.where(x[t].abs() > 30, x[t - 1], x[t])"
REFUSED = {
    "layer that clips a row in place": (
        "loop-to-scan",
        "changes `self.clip.row.`, which outlives it",
        ["state = x.new_zeros(4)", "for row in x:", "    state = (state + row) * self.clip(row)", "return state"],
        "",
        "clip=nn.Sequential(nn.Hardtanh(-20, 20, inplace=True), nn.Sigmoid())",
    ),
    "buffer from a method whose name ends like a factory's": (
        "all-at-once",
        "may share its memory",
        ["out = self.phones(x)", "for t in range(1, x.shape[0]):", f"    {HOLD}", "return out"],
        "def phones(self, x):\n    return x",
    ),
    "loop that reads what it writes under another name": (
        "loop-to-while",
        "misses a later write",
        ["out = x.view(-1, 4)", "for t in range(1, x.shape[0]):", f"    {HOLD}", "return out"],
    ),
    "branch that reads what it writes under another name": (
        "branch-to-cond",
        "misses a later write",
        ["top, y = x[1], x[0] + 1", "if x.max() > 30:", "    top.clamp_(-30, 30)", "    y = x.sum(0)", "return y"],
    ),
    "submodule that appends to its argument": (
        "module-by-index",
        "`excess` is changed whatever",
        ["excess = []", "y = self.heads[(x[0, 0] > 0).long()](x, excess)", "return y + sum(excess)"],
        "def head(x, excess):\n    excess.append(F.relu(x.abs() - 30))\n    return x\n\nheads = [head, head]",
    ),
    "attribute that a branch reads under another name": (
        "attributes-to-locals",
        "after the block has set it",
        [
            "layer = self.linear",
            "if x.max() > 30:",
            "    layer.scale = (30 / x.max()).clamp(max=1)",
            "    x = x * self.linear.scale",
            "return x",
        ],
    ),
    "log that uses up an iterator": (
        "eager-only-output",
        "a blocker remains",
        ["gains = iter([2, 3])", "if x.max() > 30:", "    print(list(gains))", "return x * sum(gains)"],
    ),
}


def cases(table):
    slow = ("index as the key of a dict", "branch that reads what it writes under another name")
    return [pytest.param(row, id=name, marks=[pytest.mark.breadth] * (name in slow)) for name, row in table.items()]


@pytest.mark.parametrize("model", cases(REPAIRED))
def test_repair_keeps_the_effect(load, model):
    job = job_of(load, *model)
    program = exported(autofix.repair(**job, examples=8, allow_inconclusive=True), job)
    torch.testing.assert_close(program(RARE), job["mod"](RARE))


@pytest.mark.parametrize("case", cases(REFUSED))
def test_refuses_to_lose_the_effect(load, case):
    pattern, reason, *model = case
    job = job_of(load, *model)
    job["mod"].linear.scale = torch.ones(())
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job, select=[pattern], examples=8)


def test_index_stays_a_tensor_as_a_key(load):
    job = job_of(load, *REPAIRED["index as the key of a dict"])
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["loop-over-all"], examples=8)
    assert ".get(torch.tensor(expert" in refusal.value.report.diff


def test_rows_meet_a_wider_threshold_in_their_own_dtype(load):
    source = "def forward(self, x, limits):\n    return torch.stack([x[i] > limits[i] for i in range(len(x))])"
    job = job_for(load, source, "torch.rand(5, 4), torch.rand(5).double()", "({0: n}, {0: n})")
    program = exported(autofix.repair(**job, examples=8), job)
    assert not program(torch.full((3, 4), 0.1), torch.full((3,), 0.1, dtype=torch.float64)).any()


def test_wider_scalar_is_searched_in_the_dtype_of_the_entries():
    with as_if_exporting():
        assert _searchsorted(torch.tensor([0.1, 0.2]), torch.tensor(0.1, dtype=torch.float64), right=True) == 1


def test_packed_batch_is_a_copy():
    x, lengths = torch.ones(3, 2, 4), torch.tensor([3, 2])
    with as_if_exporting():
        packed = _pack_padded(x, lengths)
    x.zero_(), lengths.zero_()
    assert all(each.all() for each in packed)


@pytest.mark.parametrize(
    ("code", "is_pure"),
    [
        ("np.clip(a, 0, 1).max() + np.linalg.norm(np.add(a, a))", True),
        ("np.fill_diagonal(a, 0)", False),
        ("np.clip(a, 0, 1, a)", False),
        ("np.add(a, 1, a)", False),
        ("np.median(a, overwrite_input=True)", False),
        ("np.random.shuffle(a)", False),
    ],
)
def test_numpy_calls_that_write(code, is_pure):
    assert (first_effect(ast.parse(code), resolver({"np": np}), lambda _: False) is None) == is_pure
