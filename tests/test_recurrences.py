"""Common ways to write a recurrence, which all end as one scan."""

import textwrap

import pytest
import torch
from support import job_for, patterns_of, verified

import autofix

pytestmark = pytest.mark.breadth

SOURCE = """
def run(self, x, reverse):
    state, states = x[0] * 0, []
{steps}
    for t in steps:
        state = state + x[t]
        states.append(state)
{ending}

def forward(self, x):
    return self.run(x, False), self.run(x, True)
"""
TURNED = "steps = range(x.shape[0])\nif reverse:\n    steps = reversed(steps)"
CHOSEN = "steps = range(x.shape[0] - 1, -1, -1) if reverse else range(x.shape[0])"


def job_of(load, steps, ending):
    source = SOURCE.format(steps=textwrap.indent(steps, "    "), ending=textwrap.indent(ending, "    "))
    return job_for(load, source, "torch.randn(5, 4)", "({0: n},)")


def test_both_directions_share_one_scan(load):
    job = job_of(load, TURNED, "if reverse:\n    states.reverse()\nreturn torch.stack(states)")
    fixed = autofix.repair(**job, select=["either-direction", "loop-to-scan"], examples=8)
    assert patterns_of(autofix.report(fixed)) == ["either-direction", "either-direction", "loop-to-scan"]
    forwards, backwards = verified(fixed)(torch.tensor([[1.0], [2.0], [4.0]]).expand(3, 4))
    assert (forwards[:, 0].tolist(), backwards[:, 0].tolist()) == ([1, 3, 7], [7, 6, 4])


@pytest.mark.parametrize(
    ("steps", "ending", "fixes"),
    [
        (CHOSEN, "return torch.stack(states[::-1] if reverse else states)", 2),
        (CHOSEN.replace("-1, -1)", "0, -1)"), "return state", 0),
        (TURNED, "return state + len(list(steps))", 0),
        (CHOSEN + "\nsame = states", "if reverse:\n    states.reverse()\nreturn torch.stack(states), same[0]", 1),
    ],
    ids=["chosen", "other steps", "the steps have another reader", "the list has another name"],
)
def test_what_is_respelled(load, steps, ending, fixes):
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, steps, ending), select=["either-direction"], examples=8)
    assert len(refusal.value.report.fixes) == fixes and not refusal.value.report.declined


def test_neighbouring_rows_share_a_scan_down_to_no_iterations(load):
    source = """
    def forward(self, times):
        level = times.new_ones(())
        for start, end in zip(times[:-1], times[1:]):
            level = level * (end - start) + start
        return level
    """
    job = job_for(load, source, "torch.rand(6)", "({0: n},)")
    program = verified(autofix.repair(**job, select=["loop-to-scan"], examples=8))
    assert [program(torch.tensor([1.0, 3.0, 7.0][:count])).item() for count in (1, 2, 3)] == [1, 3, 15]


SLOTS = """
def forward(self, x):
    state, states = x[0] * 0, [None] * {count}
    for t in reversed(range(x.shape[0])):
        state = state + x[t]
        states[t] = state{ending}
    return torch.stack([*states[: x.shape[0]]] if {count} > x.shape[0] else states)
"""


@pytest.mark.parametrize(
    ("count", "ending", "is_respelled"),
    [("x.shape[0]", "", True), ("(x.shape[0] + 1)", "", False), ("x.shape[0]", " + len(states)", False)],
)
def test_places_become_appends_if_the_loop_fills_them_all_unseen(load, count, ending, is_respelled):
    job = job_for(load, SLOTS.format(count=count, ending=ending), "torch.randn(5, 4)", "({0: n},)")
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["plain-lists"], examples=8)
    assert ("states.append(state" in refusal.value.report.diff) == is_respelled
    assert not refusal.value.report.declined


def test_accumulate_with_a_function_becomes_a_scan(load):
    source = """
    def forward(self, x):
        return torch.stack(list(itertools.accumulate(x, lambda total, row: total * 2 + row)))
    """
    job = job_for(load, source, "torch.randn(5)", "({0: n},)")
    fixed = autofix.repair(**job, select=["plain-loops", "loop-to-scan"], examples=8)
    assert verified(fixed)(torch.tensor([1.0, 2.0, 3.0])).tolist() == [1, 4, 11]


def test_setting_may_turn_unbound_steps_and_the_end_that_grows(load):
    source = """
    def forward(self, x):
        state, states = x[:, 0] * 0, []
        for column in x.unbind(1)[::-1] if self.backwards else x.unbind(1):
            state = state + column
            if self.backwards:
                states.insert(0, state)
            else:
                states.append(state)
        return torch.stack(states, 1)
    """
    job = job_for(load, source, "torch.randn(2, 5)", "({1: n},)", "backwards=True")
    fixed, x = autofix.repair(**job, select=["either-direction", "loop-to-scan"], examples=8), torch.ones(2, 3)
    assert verified(fixed)(x).tolist() == [[3, 2, 1]] * 2
    fixed.backwards = False
    assert fixed(x).tolist() == [[1, 2, 3]] * 2


BY_KEY = """
def forward(self, x):
    state, seen = {start}, {{"rows": [], "states": []}}
    for t in range(x.shape[0]):
        state = x[t] if state is None else state + x[t]
        step = {{"rows": x[t], "states": state}}
        for key in seen:
            seen[key] += [step[key]]
    for key, items in seen.items():
        seen[key] = torch.stack(items)
    return seen
"""


def test_loops_over_the_keys_of_a_dict_of_lists_are_written_out(load):
    source = BY_KEY.format(start="x[0] * 0").replace("x[t] if state is None else ", "")
    fixed = autofix.repair(**job_for(load, source, "torch.randn(5)", "({0: n},)"), examples=8)
    assert patterns_of(autofix.report(fixed)) == ["separate-lists", "separate-lists", "loop-to-scan"]
    assert verified(fixed)(torch.ones(3))["states"].tolist() == [1, 2, 3]


def test_dict_of_lists_takes_a_single_iteration_that_ran_ahead(load):
    source = (
        BY_KEY.format(start="None").replace(" += [step[key]]", ".append(step[key])").partition("    for key, it")[0]
    )
    source += "    return {key: torch.stack(items) for key, items in seen.items()}"
    fixed = autofix.repair(**job_for(load, source, "torch.randn(5)", "({0: n},)"), select=["loop-to-while"], examples=8)
    assert verified(fixed)(torch.full((1,), 7.0))["states"].tolist() == [7]


def test_list_that_starts_empty_may_be_joined_as_often_as_the_data_says(load):
    source = """
    def forward(self, x, count):
        items = []
        for _ in range(count.item() % 4 + 1):
            items.append(x + torch.stack(items).sum(0) if items else x * 1)
        return torch.stack(items)
    """
    job = job_for(load, source, "torch.randn(2), torch.tensor(3)")
    fixed = autofix.repair(**job, select=["running-join", "loop-to-while"], examples=8)
    assert verified(fixed)(torch.ones(2), torch.tensor(3))[:, 0].tolist() == [1, 2, 4, 8]


def test_list_that_the_loop_replaces_keeps_its_order(load):
    source = """
    def forward(self, x):
        states = []
        for row in x:
            if self.training:
                states = [row, -row]
            if self.backwards:
                states.insert(0, row)
            else:
                states.append(row)
        return torch.stack(states)
    """
    job = job_for(load, source, "torch.randn(5)", "({0: n},)", "backwards=True")
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["either-direction"], examples=8)
    assert not refusal.value.report.fixes
