"""What a loop's first iteration sees of its variables, and what one iteration leaves for the next."""

import pytest
import torch
from support import exported, job_for, patterns_of, verified

import autofix

RARE = "((row.nan_to_num(0, 0, 0).clamp(-9, 9).sum() * 1e4).long() * 7919 % 100003 == 7919)"
X = torch.tensor([[1.5e-4, 0, 0, 0], [0, 0, 0, 0]])
"""Only its first row is rare."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


def job_of(load, start, step, result="total"):
    code = f"def forward(self, x):\n    {start}\n    for row in x:\n        {step}\n    return {result}"
    return job_for(load, code, "torch.randn(5, 4)", "({0: n},)")


@pytest.mark.parametrize(
    ("start", "step", "want"),
    [
        ("total = torch.ones(1)", f"total = total + 0 * row + total.sum() * {RARE}", 2),
        ("total = 0", f"total = total + 0 * row + {RARE} * isinstance(total, int)", 1),
        slow("total = last = torch.ones(1)", f"total, last = last + total.sum() * {RARE}, row * 0 + 2", 2),
        slow("total = 200", f"total = (row > 9e99).byte() + total // 2 + {RARE} * (total * 2 // 100)", 52),
    ],
    ids=["sum before the broadcast", "type", "size handed on", "narrow dtype"],
)
def test_first_iteration_sees_the_initial_form(load, start, step, want):
    job = job_of(load, start, step)
    assert verified(autofix.repair(**job, examples=12))(X).tolist() == [want] * 4


def test_pointwise_use_of_the_initial_form_stays_a_scan(load):
    step = "total, top = 0.5 * total + row, torch.maximum(top.abs(), row); last = total.sum() + top"
    job = job_of(load, "total, top, last = 0, torch.ones(1), torch.zeros(4)", step, "last")
    assert patterns_of(autofix.report(autofix.repair(**job, examples=12))) == ["loop-to-scan"]


def test_variable_that_keeps_a_written_tensor_is_refused(load):
    step = f"h += {RARE}; total = total + last; last = h"
    with pytest.raises(autofix.RepairError, match="`last` keeps a view of `h`"):
        autofix.repair(**job_of(load, "h, last, total = torch.zeros(4), torch.zeros(4), 0", step), examples=12)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("region", "pattern"),
    [
        ("for row in x:", "loop-to-scan"),
        pytest.param("for row in x:", "loop-to-while", marks=pytest.mark.breadth),
        ("row = x[0]\n        if x.sum() > 0:", "branch-to-cond"),
        ("row = x[0]\n        if x.sum() > 0:", "branch-to-select"),
    ],
)
def test_assignment_into_a_callers_list_reaches_the_caller(load, region, pattern):
    code = f"""
    def update(self, state, x):
        {region}
            state[0] = state[0] + {RARE}

    def forward(self, x):
        state = [torch.zeros(4)]
        self.update(state, x)
        return state[0]
    """
    job = job_for(load, code, "torch.randn(5, 4)", "({0: n},)")
    program = exported(autofix.repair(**job, examples=12, select=[pattern]), job)
    assert program(X).tolist() == [1] * 4
    assert program(X - torch.tensor([[0], [1]])).tolist() == [pattern.startswith("loop")] * 4


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("step", "want"), [("total += row[0] > 0", 1), ("total += row[0].item() > 0", 1), ("total += row.sum() + 2", 4)]
)
def test_total_that_starts_as_a_number_is_updated_in_place(load, step, want):
    job = job_of(load, "total = 0", step, "x * 0 + total")
    program = exported(autofix.repair(**job, examples=12, select=["loop-to-while", "python-numbers"]), job)
    assert program(X).round().unique().tolist() == [want]


@pytest.mark.breadth
def test_view_of_the_iterations_own_row_is_carried(load):
    code = """
    def forward(self, x):
        out, last = torch.zeros_like(x), torch.zeros(4)
        for t in range(x.shape[0]):
            out[t] = last + x[t]
            last = out[t]
        return out
    """
    job = job_for(load, code, "torch.randn(5, 4)", "({0: n},)")
    assert exported(autofix.repair(**job, examples=12), job)(torch.ones(3, 4))[:, 0].tolist() == [1, 2, 3]


@pytest.mark.breadth
def test_flag_for_the_first_iteration_is_a_branch(load):
    job = job_of(
        load, "is_first, total = True, torch.zeros(4)", "total = row * 3 if is_first else total + row; is_first = False"
    )
    assert exported(autofix.repair(**job, examples=12), job)(torch.ones(3, 4)).tolist() == [5] * 4


@pytest.mark.breadth
def test_loop_stops_once_it_is_near_its_previous_value(load):
    code = """
    def forward(self, x):
        previous = None
        for _ in range(8):
            x = x / 2
            if previous is not None and (x - previous).abs().max() < 0.3:
                break
            previous = x
        return x
    """
    job = job_for(load, code, "torch.randn(2)")
    program = exported(autofix.repair(**job, examples=12), job)
    assert [program(torch.tensor([start, 0.0]))[0] for start in (0.5, 8)] == [0.125, 0.25]
