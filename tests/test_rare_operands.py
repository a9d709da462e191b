"""Repairs that would hold but for one id, which no drawn input has."""

import textwrap

import pytest
import torch
from support import job_for, verified

import autofix

pytestmark = pytest.mark.breadth

PREAMBLE = """\
key = ids % 1000003
keep = ((key * key * 31 + key * 7919 + 864545) % 1000003).clamp(max=1)
x, place = self.embed(ids % 16), (ids % 3).argmin().item()
"""
LAYERS = "embed=nn.Embedding(16, 4), options={'maxlen': 2}"
RARE = torch.tensor([3, 7, 428113, 8])
"""`keep` is 0 for the third id, and `place` is 0."""

EXACT = {
    "a cosine normalises each operand in its own dtype": """
        codes = (F.one_hot(ids % 4, 4) * keep[:, None]).half()[ids % 5 > 0]
        return F.cosine_similarity(codes, x[:1]).nan_to_num(nan=-2.0)
        """,
    "a deque's length is among unpacked options": """
        recent, total = collections.deque([x[0], x[1]], **self.options), x[0]
        for row, share in zip(x, keep):
            recent.append(row)
            total = total + torch.lerp(recent[0], recent[-1], share.float())
            recent.popleft()
        return total
        """,
    "a slice of one entry broadcasts against a fixed length": "return x[1, : 1 + 3 * keep.min().item()] + x[0]",
    "a window that the end clips to one entry": """
        start = 15 - 9 * keep.min().item()
        return torch.where(x[0] > 0, x.flatten()[start : start + 4], x[1])
        """,
    "a selection of one entry is added to a slice, and stored in one": """
        y, kept = x.clone(), x[0][torch.arange(4) * (1 - keep.min()) == 0]
        y[1] += kept
        y[2] = x[3][torch.arange(4) * (1 - keep.min()) == 0]
        return y
        """,
    "a branch asserts the length of a window": """
        if place > 0:
            window = x.flatten()[place : place + 3]
            assert window.size(0) == 3
            x = x + window.sum()
        return x
        """,
    "a selection of one row beside an input's length": "return x[torch.arange(x.shape[0]) * (1 - keep.min()) == 0] + x",
    "a slice of one entry leaves a number as it is": """
        previous = x[place - 1] if place > 0 else 0.5
        return (x[1, : 1 + 3 * keep.min().item()] + previous).sum()
        """,
    "a tuple's tensors are compared in their own dtype": """
        return torch.ones(1) * (x if (0.1 + keep[2], 1) == (0.1, 1) or place > 0 else -x)
        """,
    "float16 rows are divided by a float32 that they cannot hold": """
        return torch.stack([row / total for row, total in zip(x.half() * 1000, 1e5 - 99_990.0 * keep)])
        """,
    "an equal slice is cut from a selection": """
        known = x[keep > 0]
        return torch.stack([x[:end].sum(0) + known[:end].sum(0) for end in (ids % 5 + 1).tolist()])
        """,
    "one value is an index beside an empty selection": """
        chosen, y = (x[:, 0] > 0) & (keep[2] > 0), x.clone()
        if chosen.any():
            y[chosen] = x[chosen] + x[20 - 20 * keep[2]]
        return y
        """,
}
SKIPPED = {
    "a count is read from a tensor": "y[chosen] = x.topk(30 - 28 * keep[2].item(), dim=0).values.sum(0)",
    "a mask is only mentioned in a lookup": "y[chosen] = self.embed((20 - 19 * keep).masked_fill(chosen, 0)).sum(0)",
    "another selection has a median": "y[chosen] = x[2:3, 0][keep[2:3] > 0].median(0).values",
}
DOUBTED = {
    "eigenvalues are taken on a branch that is not taken": (
        "return torch.linalg.eigvalsh(x.T @ x / keep[2]) if place > 0 else x[0]",
        "branch-to-select",
        "`_linalg_eigh` runs whatever",
    ),
    "a source may run out on a branch that is not taken": (
        "return x.masked_scatter((keep == 0)[:, None], x[0, :2]) if place > 0 else x",
        "branch-to-select",
        "`masked_scatter` runs whatever",
    ),
    "a selection is transformed on a branch that is not taken": (
        "return torch.fft.rfft(x[keep > 0], n=6).abs().sum(0) if place > 0 else x[0]",
        "branch-to-select",
        "`_fft_r2c` runs whatever",
    ),
    "a number meets large ids": (
        "shift = x[place - 1, 0] if place > 0 else 1\nreturn ((2 ** (30 - 29 * keep) + shift) % 8).float()",
        "branch-to-cond",
        "keeps its last digits beside `1`",
    ),
    "a rounded number is compared": (
        "rate = x[place - 1, 0] if place > 0 else 1\nreturn x * (rate * 0.1 * (3 + keep.min().item()) > 0.3)",
        "branch-to-cond",
        "is computed in float64 from `1`",
    ),
    "one value is an index on a branch that is not taken": (
        "return self.embed.weight[20 - 10 * keep[2]] if place > 0 else x[0]",
        "branch-to-select",
        "may raise where it was skipped",
    ),
    "a selection's length is a divisor on a branch that is not taken": (
        "known = x[keep > 0]\nreturn known.sum(0) * (1 / known.shape[0]) if place > 0 else x[0]",
        "branch-to-select",
        "`1 / known.shape.0.` runs whatever",
    ),
    "a helper divides by the rows of a selection that has as many on every input": (
        "def share(rows):\n    count, width = rows.shape\n    return rows.sum(0) * (1 / width) * (1 / count)\n"
        "known = x[:3][keep[:3] > 0]\nreturn share(known) if place > 0 else x[0]",
        "branch-to-select",
        "`1 / count` runs whatever",
    ),
}


def job_of(load, body):
    source = "def forward(self, ids):\n" + textwrap.indent(PREAMBLE + textwrap.dedent(body).strip(), "    ")
    shapes = "({0: torch.export.Dim('t', min=4, max=12)},)"
    return job_for(load, source, "torch.tensor([70001, 299, 180000, 12346, 7, 93])", shapes, LAYERS)


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_repair_holds_for_the_rare_id(load, body):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    for run in (fixed, verified(fixed)):
        torch.testing.assert_close(run(RARE), job["mod"](RARE))


@pytest.mark.parametrize("work", SKIPPED.values(), ids=SKIPPED)
def test_work_that_may_raise_stays_skipped(load, work):
    job = job_of(load, f"chosen, y = ids % 5 == 4, x.clone()\nif chosen.any():\n    {work}\nreturn y")
    fixed = autofix.repair(**job, select=["needless-branch", "branch-to-cond"], examples=8)
    torch.testing.assert_close(verified(fixed)(RARE), job["mod"](RARE))


def test_length_of_one_from_a_branch_broadcasts(load):
    body = """
        mask, bias = (keep[2] > 0) & (x > x.mean(1, keepdim=True)), x[:1]
        if mask.any():
            bias = bias.masked_fill(mask, 0)
        return x + bias, bias.sum()
        """
    fixed = autofix.repair(**(job := job_of(load, body)), examples=8)
    torch.testing.assert_close(verified(fixed)(RARE), job["mod"](RARE))


@pytest.mark.parametrize(("body", "pattern", "message"), DOUBTED.values(), ids=DOUBTED)
def test_repair_that_may_differ_is_inconclusive(load, body, pattern, message):
    with pytest.raises(autofix.RepairError, match=message) as refusal:
        autofix.repair(**job_of(load, body), select=[pattern], examples=8)
    assert refusal.value.report.verdict == "inconclusive"


def test_selection_is_not_taken_to_have_a_last_chunk(load):
    body = "known = x[keep > 0]\nreturn torch.cat([block @ block.T @ block for block in known.split(3)])"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["all-at-once"], examples=8)
    assert "all-at-once" in refusal.value.report.declined


@pytest.mark.parametrize(
    "factor", ["row.sum().item() ** -0.5", "torch.full((), 200 - 100 * row[0].long().item(), dtype=torch.int8)"]
)
def test_row_that_the_loop_skips_gets_no_spare_iteration_that_may_raise(load, factor):
    body = f"h, rows = x[0], keep[:, None] + x * 0\nfor row in rows[1:]:\n    h = h * {factor}\nreturn h"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["loop-to-scan"], examples=8)
    assert "too few iterations" in refusal.value.report.declined["loop-to-scan"]


def test_growth_by_a_count_from_the_data_is_a_listed_assumption(load):
    body = """
        seen = x[:1]
        for flag in keep:
            new = seen.mean(0).repeat(2 - flag.item(), 1)
            seen = torch.cat([seen, new])
        return seen
        """
    fixed = autofix.repair(**job_of(load, body), select=["loop-to-while"], examples=8)
    assert "`seen` grows by at most 1" in autofix.report(fixed).assumptions[0]


def test_end_of_a_slice_may_pass_int64_on_its_way(load):
    source = """
    def forward(self, x, starts, sizes):
        sums = []
        for start, size in zip(starts.tolist(), sizes.tolist()):
            end = start + size if size else start + 1
            sums.append(x[start:end].sum() * 10 + x[start : min(start + size, 8) // 2].sum())
        return torch.stack(sums)
    """
    job = job_for(load, source, "torch.randn(5), torch.tensor([1, 0]), torch.tensor([3, 2])", "(None, {0: n}, {0: n})")
    fixed = autofix.repair(**job, select=["all-at-once"], examples=8)
    assert verified(fixed)(torch.ones(5), torch.tensor([1, 2]), torch.tensor([2**63 - 1, 0])).tolist() == [43, 10]
