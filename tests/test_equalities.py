"""Inputs whose integers are moved until two compared values are equal."""

import pytest
import torch
from support import job_for

import autofix
from autofix.job import Job
from autofix.search.session import contained, prepare

LAST = "last=nn.Buffer(torch.randperm(5000) + 20_000), items=nn.Embedding(30_000, 2)"
ONE, MANY = "torch.tensor(4012), torch.tensor(17)", "torch.tensor([4012, 9, 311]), torch.tensor([17, 29_000, 640])"
RARE = {
    "tensors": ("self.last[user] == item", ONE),
    "numbers": ("int(self.last[user]) == item.item()", ONE),
    "numpy": ("self.last.numpy()[int(user)] == item.numpy()", ONE),
    "in every row": ("(self.last[user] == item).all()", MANY),
    "in one row": ("self.last[user].eq(item).sum() == 1", MANY),
    "function": ("torch.equal(self.last[user], item)", MANY),
    "arithmetic": ("3 * item + 1 == 3 * self.last[user] + 4", ONE),
    "quotient": ("item // 7 == self.last[user] // 7", ONE),
    "remainder": ("(item + 31 * user) % 9973 == self.last[user] % 9973", ONE),
    "window": ("(item - self.last[user]).abs() < 2", ONE),
    "difference": ("~(item - self.last[user]).bool()", ONE),
    "member": ("int(item) in {int(self.last[user]), int(self.last[0])}", ONE),
    "nested": ("item[0] == self.last[user[0]] and item[2] == self.last[user[2]] + 1", MANY),
    "within one tensor": ("self.last[item[0] % 5000] == item[-1]", MANY),
}


def inputs_of(load, test, example):
    torch.manual_seed(0)
    source = f"def forward(self, user, item):\n    self.items(item), self.last[user]\n    return {test}"
    job = job_for(load, source, example, layers=LAST)
    with contained():
        suite = prepare(Job(job["mod"], job["args"], {}, examples=48))
        suite.fill()
    return job["mod"], [case.sample for case in suite.cases if not case.sample.traits]


@pytest.mark.parametrize(("test", "example"), RARE.values(), ids=RARE)
def test_rare_equality_is_reached(load, test, example):
    model, inputs = inputs_of(load, test, example)
    assert any(model(*each.args) for each in inputs)


def test_value_taken_from_the_example_stays_private(load):
    model, inputs = inputs_of(load, "item == user + 20_000", ONE)
    copied = [each for each in inputs if each.args[1] == 24_012]
    assert copied and all(1 in each.borrowed for each in copied)


def test_rewrite_that_is_wrong_only_for_equal_ids_is_refused(load):
    source = "def forward(self, user, item):\n    return self.items(item){}"
    ends = " * (self.last[user] != item)", ""
    right, wrong = (job_for(load, source.format(end), ONE, layers=LAST) for end in ends)
    wrong["mod"].load_state_dict(right["mod"].state_dict())
    report = autofix.verify(right["mod"], wrong["mod"], right["args"])
    assert report.verdict == "refused" and report.mismatch
