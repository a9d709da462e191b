"""Items that a key, a traced index or a traced slice picks from a list, and the last items of one that grows."""

import math
import textwrap

import pytest
import torch
from support import exported, job_for, verified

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
    for run in (fixed, verified(fixed)):
        assert (run(X).tolist(), run(WITH_NAN).tolist()) == (best, past_nan)


WALKS = {
    "negative depth": (
        "y = x[0]\nfor step in (1, 10, 100)[: (x[1, 0] - 4).clamp(-5, 5).long().item()]:\n    y = y + step\nreturn y",
        [12, 16],
    ),
    "depth that a call lowers through a view": (
        "y = x[0]\ndepth = (y > 99).sum()\nleft = depth.view(1)\ntorch.sub(left, (x[1, 0] == 3).long(), out=left)\n"
        "for step in (1, 10, 100)[: int(depth)]:\n    y = y + step\nreturn y",
        [12, 16],
    ),
    "lambda with a keyword of its own": (
        "rate = 1\nreturn functools.reduce(lambda y, row, *, rate=1 + (x[1, 0] == 3): y * rate + row, x)",
        [28, 69],
    ),
    "one name for the records of two lists": (
        "steps = []\ny = x[0] * 0\nfor row in x:\n    steps.append({'row': row * 2})\n"
        "for step in steps:\n    y = y + step['row']\n"
        "for step in [{'row': x[0]}]:\n    y = y + step['row']\nreturn y",
        [19, 43],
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
    assert fixed(X).tolist() == verified(fixed)(X).tolist() == expected


@pytest.mark.breadth
def test_depth_that_another_setting_makes_none_takes_every_item(load):
    body = "depth = None if self.training else int(x[0].argmax())\nfor step in (1, 10)[:depth]:\n    x = x + step\n"
    fixed = autofix.repair(**job_of(load, body + "return x"), examples=8)
    assert (fixed(X)[0].tolist(), fixed.train()(X)[0].tolist()) == ([2, 6], [12, 16])


FIRST = "a, b, place = x + 1, x * 2, x[0].argmax() * 0\n"
DOUBTED = {
    "write to another item": (
        FIRST + "sides = collections.namedtuple('Sides', 'a b')(a, b)\ny = sides[place]\nb.add_(1)\nreturn y",
        "is an item itself, and one is written in place",
    ),
    "write to another item on a rare branch": (
        FIRST + "y = [a, b][place]\nif place == 1:\n    b.add_(1)\nreturn y + b",
        "misses a later write in place",
    ),
    "is": (FIRST + "y = [a, b][place]\nreturn y * (2 if y is b else 1)", "copy of the one that was chosen"),
    "parameter": (
        FIRST + "y = [a[0].repeat(2), self.linear.bias][place]\nreturn y * (1 + isinstance(y, nn.Parameter))",
        "copy of the one that was chosen",
    ),
    "key": (FIRST + "y = [a, b][place]\nreturn y * {b: 2}.get(y, 1)", "copy of the one that was chosen"),
    "id": (FIRST + "y = [a, b][place]\nreturn y * (1 + (id(y) == id(b)))", "copy of the one that was chosen"),
    "is in another mode": (
        FIRST + "y = [a, b][place]\nif self.training:\n    y = y * (1 + (y is b))\nreturn y",
        "copy of the one that was chosen",
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "doubt"), DOUBTED.values(), ids=DOUBTED)
def test_item_that_no_input_picks_is_a_doubt(load, body, doubt):
    fixed = autofix.repair(**job_of(load, body), examples=6, allow_inconclusive=True)
    assert doubt in " ".join(autofix.report(fixed).notes)


@pytest.mark.breadth
def test_index_is_read_only_behind_its_guard(load):
    body = "a, b, place = x + 1, x * 2, 5 * (x[1, 0] == 3).long()\nreturn [a, b][place] if place < 2 else x"
    job = job_of(load, body)
    assert exported(autofix.repair(**job, examples=6), job)(X).tolist() == X.tolist()
    with pytest.raises(autofix.RepairError, match="runs whatever `place < 2` is, and may raise"):
        job = job_of(load, FIRST + "return [a, b][place] if place < 2 else x")
        autofix.repair(**job, ignore=["branch-to-cond"], examples=6)


@pytest.mark.breadth
def test_no_records_give_no_columns(load):
    body = "steps = []\nfor row in x[:0] if self.training else x:\n    steps.append((row * 2, row.sum()))\n"
    job = job_of(load, body + "return [torch.stack(column) for column in zip(*steps)]")
    fixed = autofix.repair(**job, examples=6)
    assert exported(fixed, job)(X)[1].tolist() == [6, 8, 3, 11]
    assert fixed.train()(X) == []


@pytest.mark.breadth
def test_index_and_tensor_from_one_branch_are_no_doubt(load):
    body = "y, rows = x * 2, x.argmax(1)\nif x[0, 0] > 0:\n    y, rows = y + 1, rows * 0\nreturn y[rows]"
    assert verified(autofix.repair(**job_of(load, body), examples=6))(X).tolist() == [[3, 11]] * 4


@pytest.mark.breadth
def test_is_between_tensors_that_no_choice_joins_is_no_doubt(load):
    job = job_of(load, "y = [x + 1, x * 2][x[0].argmax()]\nz = y\nreturn y * (1 + (y is x) + (y is z))")
    assert exported(autofix.repair(**job, examples=6), job)(X).tolist() == (X * 4).tolist()


@pytest.mark.breadth
def test_keyword_of_a_takewhile_test_is_not_taken_for_an_outer_variable(load):
    body = "low = 0\nkept = list(itertools.takewhile(lambda v, *, low=0: v > low, x[:, 0]))\nreturn x * len(kept)"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["plain-loops"], examples=6)
    assert not refusal.value.report.fixes


def test_sorted_floats_keep_pythons_order_in_eager_mode_and_the_program_refuses_nan(load):
    job = job_of(load, "return x[sorted(range(len(x)), key=lambda i: x[i, 0].item(), reverse=True)]")
    fixed = autofix.repair(**job, examples=16)
    program = exported(fixed, job)
    assert program(X).tolist() == [[3, 5], [3, 0], [2, 9], [1, 5]]
    torch.testing.assert_close(fixed(WITH_NAN), job["mod"](WITH_NAN), equal_nan=True)
    assert "without NaN" in autofix.report(fixed).assumptions[0]
    with pytest.raises(RuntimeError):
        program(WITH_NAN)
