"""Items that a key, a traced index or a traced slice picks from a list, and the last items of one that grows."""

import math
import textwrap

import pytest
import torch
from support import exported, job_for

import autofix

X = torch.tensor([[1.0, 5], [3, 5], [3, 0], [2, 9]])
WITH_NAN = torch.tensor([[1.0, 5], [math.nan, 5], [3, 0]])
SIDES = "sides = [x[0], x[1], x[-1]]\n"


def job_of(load, body):
    source = "def forward(self, x):\n" + textwrap.indent(body, "    ")
    return job_for(load, source, "torch.randn(5, 2)", "({0: torch.export.Dim('n', min=2, max=16)},)")


PICKS = {
    "key": (SIDES + "return max(sides, key=lambda side: side[0].item())", [3, 5], [3, 0]),
    "index": (
        SIDES + "scores = [side[1].item() for side in sides]\nreturn sides[scores.index(min(scores))]",
        [1, 5],
        [3, 0],
    ),
    "rows": ("return x[max(range(len(x)), key=lambda i: x[i].amax(0) - x[i, 1].abs() + x[i, 0])]", [3, 0], [3, 0]),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "best", "past_nan"), PICKS.values(), ids=PICKS)
def test_first_of_the_best_is_picked_and_a_later_nan_is_not(load, body, best, past_nan):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    for run in (fixed, exported(fixed, job)):
        assert (run(X).tolist(), run(WITH_NAN).tolist()) == (best, past_nan)


WALKS = {
    "negative depth": (
        "y = x[0]\nfor step in (1, 10, 100)[: (x[1, 0] - 4).clamp(-5, 5).long().item()]:\n    y = y + step\nreturn y",
        [12, 16],
    ),
    "takewhile": (
        "kept = list(itertools.takewhile(lambda high: high > 0, x[:, 1].long().tolist()))\n"
        "return torch.tensor(kept, dtype=torch.long)",
        [5, 5],
    ),
    "last item replaced": (
        "out = [x[0, 0]]\nfor row in x:\n    if row[1] == 5:\n        out[-1] = out[-1] + row[0]\n"
        "    else:\n        out.append(row[0])\nreturn torch.stack(out)",
        [5, 3, 2],
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "expected"), WALKS.values(), ids=WALKS)
def test_loop_sees_the_items_that_python_gives_it(load, body, expected):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    assert fixed(X).tolist() == exported(fixed, job)(X).tolist() == expected


def test_write_to_an_item_that_no_input_picks_is_a_doubt(load):
    job = job_of(load, "sides = [x + 1, x * 2]\ny = sides[x[0].argmax() * 0]\nsides[1].add_(1)\nreturn y")
    with pytest.raises(autofix.RepairError, match="is an item itself, and one is written in place"):
        autofix.repair(**job, examples=8)


def test_sorted_floats_keep_pythons_order_in_eager_mode_and_the_program_refuses_nan(load):
    job = job_of(load, "return x[sorted(range(len(x)), key=lambda i: x[i, 0].item(), reverse=True)]")
    fixed = autofix.repair(**job, examples=16)
    program = exported(fixed, job)
    assert program(X).tolist() == [[3, 5], [3, 0], [2, 9], [1, 5]]
    torch.testing.assert_close(fixed(WITH_NAN), job["mod"](WITH_NAN), equal_nan=True)
    assert "without NaN" in autofix.report(fixed).assumptions[0]
    with pytest.raises(RuntimeError):
        program(WITH_NAN)
