"""Blockers that a fix is sure to have left are answered without an export."""

import torch
from support import exported, job_for, patterns_of

import autofix
from autofix.search.attempt import Examiner

SOURCE = """
    def forward(self, x, lengths):
        state = x.new_zeros(4)
        for row in range(x.shape[0]):
            state = torch.tanh(self.linear(state) + x[row])
        sizes = []
        for length in lengths.tolist():
            sizes += [2] * length
        for row in range(x.shape[0]):
            state = torch.sin(state * x[row])
        return state, torch.tensor(sizes, dtype=torch.long)
"""


def test_every_loop_of_a_function_is_rewritten_before_the_next_export(load, monkeypatch):
    examine, fixes_at_export = Examiner.examine, []

    def counted(self, attempt):
        fixes_at_export.append(len(attempt.steps))
        return examine(self, attempt)

    monkeypatch.setattr(Examiner, "examine", counted)
    job = job_for(load, SOURCE, "torch.randn(3, 4), torch.tensor([2, 5])", "({0: n}, {0: m})")
    fixed = autofix.repair(**job, examples=20)
    assert patterns_of(autofix.report(fixed)) == ["loop-to-while", "length-loop", "loop-to-while"]
    assert fixes_at_export == [0, 3]
    inputs = torch.randn(7, 4), torch.tensor([1, 8, 3])
    torch.testing.assert_close(exported(fixed, job)(*inputs), job["mod"](*inputs))
