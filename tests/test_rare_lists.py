"""Lists of numbers that must keep their meaning at values which no drawn input reaches."""

import textwrap

import pytest
import torch
from support import job_for, patterns_of, verified

import autofix

pytestmark = pytest.mark.breadth

IDS = "torch.tensor([17, 90, 4, 12, 3])", "({0: n},)"
RARE = torch.tensor([7777, 1])
START = """
def forward(self, ids):
    usual = (ids**2 % 99991 - 87165).abs().sign()
"""
"""`usual` is 0 for the first entry of `RARE`, and 1 for every id that is drawn."""


def repaired(load, body, *patterns, layers=""):
    source = START + textwrap.indent(textwrap.dedent(body), "    ")
    return autofix.repair(**job_for(load, source, *IDS, layers), select=[*patterns], examples=8)


EXACT = {
    "an inner loop's variable that a branch assigns": (
        """
        out = []
        for level in (3 * usual).tolist():
            for step in (1, 2):
                if level > 0:
                    step = step * level
                out.append(step)
        return torch.tensor(out)
        """,
        [1, 2, 3, 6],
    ),
    "a variable that one branch assigns and the other reads": (
        """
        rest = usual[0].item()
        out = [each % 5 for each in ids.tolist()]
        if rest > 0:
            rest = rest + 1
            out.append(rest)
        else:
            out += [rest, rest]
        return torch.tensor(out)
        """,
        [2, 1, 0, 0],
    ),
    "skips within and beside other tests": (
        """
        out = []
        for i, level in enumerate(usual.tolist()):
            if i < 900:
                if level < 1:
                    continue
            if level < 5:
                pass
            else:
                continue
            out.append(i + 5)
        return torch.tensor(out, dtype=torch.long)
        """,
        [6],
    ),
    "Python's floats beside float64 tensors": (
        """
        offsets = (1 - usual) * (2**30 + 1)
        clock = offsets.double() + 2.5
        starts, ends = [], []
        for i, offset in enumerate(offsets.tolist()):
            starts.append(offset * 1.0)
            ends.append(clock[i])
        times = torch.tensor([starts, ends])
        return times[1] - times[0]
        """,
        [2.5, 2.5],
    ),
}


@pytest.mark.parametrize(("body", "expected"), EXACT.values(), ids=EXACT)
def test_list_is_exact(load, body, expected):
    assert verified(repaired(load, body, "length-loop", "listed-rows"))(RARE).tolist() == expected


NOT_VECTORISED = {
    "a divisor that a variable passes on": (
        """
        count = (4 * usual[0]).item()
        out = []
        for i in range(count):
            parts = count
            out.append(i + 120 // parts)
        """,
        "may raise where no iteration computes it",
    ),
    "a step that the data decides": (
        """
        step, out = usual[0].item() * 2 - 1, []
        for i in range(ids.shape[0]):
            for j in range(i, i + 3 * step, step):
                out.append(j)
        """,
        "does not rise by a fixed step",
    ),
    "a factor that is a number or a narrow tensor": (
        """
        out, byte = [], torch.tensor(3, dtype=torch.uint8)
        for level in (100 - 90 * usual).tolist():
            for gain in (1, byte):
                out.append(level * gain)
        """,
        "`gain` changes its type",
    ),
    "a term that is an integer or a float": (
        """
        out = []
        for stamp in ((1 - usual) * 2**57 + 1).tolist():
            for rate in (1, 0.5):
                out.append((stamp % 7 * rate + stamp) % 16)
        """,
        "`stamp % 7 * rate` changes its type",
    ),
}


@pytest.mark.parametrize(("body", "reason"), NOT_VECTORISED.values(), ids=NOT_VECTORISED)
def test_loop_is_not_vectorised(load, body, reason):
    with pytest.raises(autofix.RepairError) as refusal:
        repaired(load, f"{body}return torch.tensor(out, dtype=torch.long)", "length-loop")
    assert reason in refusal.value.report.declined["length-loop"]


def test_float_that_only_late_iterations_bring_is_seen(load):
    body = """
        out = []
        for offset in ((1 - usual) * 2**26 + 1).tolist():
            for speed in self.speeds:
                out.append(float(offset % 100_000_000 * speed))
        return torch.tensor(out, dtype=torch.float64)
    """
    fixed = repaired(load, body, "length-loop", layers="speeds=[1] * 48 + [1.5]")
    assert verified(fixed)(RARE)[48] == 1.5 * (2**26 + 1)


def test_batched_numbers_are_computed_in_float64(load):
    body = """
        out = []
        for offset in ((1 - usual) * 2**26 + 1).tolist():
            out.append(offset * 1.5 % 8)
        return torch.tensor(out)
    """
    assert verified(repaired(load, body, "all-at-once"))(RARE).tolist() == [1.5, 1.5]


def test_batched_product_past_int64_raises(load):
    body = "return torch.stack([ids.float() * (n * n // 1000 % 7) for n in ((1 - usual) * 2**40 + 50).tolist()])"
    program = verified(repaired(load, body, "all-at-once"))
    assert program(torch.tensor([3, 1])).tolist() == [[6, 2], [6, 2]]
    with pytest.raises(RuntimeError):
        program(RARE)


def test_batched_slices_may_end_past_int64(load):
    body = """
        out, start = [], 1
        for width in ((1 - usual) * (2**63 - 2) + 1).tolist():
            out.append(torch.arange(9.0)[start : start + width].sum() + torch.arange(9.0)[7 : width + 7].sum())
            start += width
        return torch.stack(out)
    """
    fixed = repaired(load, body, "all-at-once")
    assert verified(fixed)(RARE).tolist() == [36 + 15, 0 + 7] and not autofix.report(fixed).assumptions


def test_batched_offset_past_int64_raises_where_its_digits_show(load):
    body = """
        out, total = [], 1
        for width in ((1 - usual) * (2**63 - 2) + 1).tolist():
            out.append(ids.float() * (total % 7))
            total += width
        return torch.stack(out)
    """
    program = verified(repaired(load, body, "all-at-once"))
    assert program(torch.tensor([3, 1])).tolist() == [[3, 1], [6, 2]]
    with pytest.raises(RuntimeError):
        program(RARE)


def test_window_that_only_sizes_move_needs_no_more_than_its_loop(load):
    source = """
    def forward(self, x):
        state = x.new_zeros(4)
        for t in range(x.shape[0] - 3):
            state = torch.tanh(state + x[t : t + 4] * torch.arange(4.0))
        return state
    """
    job = job_for(load, source, "torch.randn(9)", "({0: torch.export.Dim('t', min=5, max=12)},)")
    assert patterns_of(autofix.report(autofix.repair(**job, examples=8))) == ["loop-to-scan"]


def test_large_integers_beside_floats_are_doubted(load):
    body = """
        rows = []
        for i, key in enumerate(((1 - usual) * 2**58 + 1).tolist()):
            rows += [key, i * 1.5]
        return torch.tensor(rows, dtype=torch.long)
    """
    with pytest.raises(autofix.RepairError, match=r"would be rounded to torch\.float64"):
        repaired(load, body, "length-loop")


@pytest.mark.parametrize("use", ["pairs.T @ pairs", "pairs[:, 1].sum()", "pairs.new_ones(2)"])
def test_dtype_of_rows_that_may_be_none_is_doubted(load, use):
    body = f"""
        pairs = []
        for i, level in enumerate(usual.tolist()):
            if level:
                pairs += [i, level]
        pairs = torch.tensor(pairs).view(-1, 2)
        return {use}
    """
    with pytest.raises(autofix.RepairError, match="is float32 if it is empty"):
        repaired(load, body, "length-loop")


@pytest.mark.parametrize("patterns", [["length-loop"], ["comprehension-to-loop", "loop-to-while"]], ids=" ".join)
def test_rows_see_a_later_write_to_their_tensor(load, patterns):
    body = """
        version = ids[0] % 5
        rows = [number for i in range(ids.shape[0]) for number in (i, version)]
        version.add_(1 - usual[0])
        return torch.tensor(rows)
    """
    with pytest.raises(autofix.RepairError, match="sees a later write|written to once the list is complete"):
        repaired(load, body, *patterns)


NARROWING = """
        width = width.item()

        def narrow():
            nonlocal width
            width = width - 1 + usual[0].item()
"""


@pytest.mark.parametrize(
    ("start", "change"), [("", "width.sub_(1 - usual[0])"), (NARROWING, "narrow()")], ids=["in place", "by a closure"]
)
def test_product_takes_its_ranges_once(load, start, change):
    body = f"""
        width, total = usual[0] + 2, ids[0] * 0
        {start}
        for i, j in itertools.product(range(3), range(width)):
            total = total + i + j
            {change}
        return total
    """
    with pytest.raises(autofix.RepairError) as refusal:
        repaired(load, body, "nested-loops")
    assert "may give other items" in refusal.value.report.declined["nested-loops"]
