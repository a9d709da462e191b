"""A branch or loop costs one export, with its normal form and its respellings."""

import torch
from support import exported, job_for, patterns_of

import autofix
from autofix.search.attempt import Examiner

SOURCE = """
    def forward(self, x, lengths):
        ends = torch.stack([(row.T @ row)[:, n % 4].cumsum(0) for row, n in zip(x, lengths.tolist())])
        if ends.sum() > 0:
            ends = ends * torch.tensor(0.5)
            ends[0] = 0
        return ends
"""


def test_each_branch_and_loop_costs_one_export(load, monkeypatch):
    examine, fixes_at_export = Examiner.examine, []

    def counted(self, attempt):
        fixes_at_export.append(len(attempt.steps))
        return examine(self, attempt)

    monkeypatch.setattr(Examiner, "examine", counted)
    job = job_for(load, SOURCE, "torch.randn(2, 3, 4), torch.tensor([2, 3])", "({0: n}, {0: n})")
    fixed = autofix.repair(**job, examples=20)
    assert patterns_of(autofix.report(fixed)) == ["comprehension-to-loop", "loop-to-while", "branch-to-cond"]
    assert fixes_at_export == [0, 2, 3]
    inputs = torch.randn(3, 3, 4), torch.tensor([1, 0, 3])
    torch.testing.assert_close(exported(fixed, job)(*inputs), job["mod"](*inputs))
