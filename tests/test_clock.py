"""The search counts work, so the speed of the machine decides nothing."""

import time

import pytest
from support import job_for

import autofix
from autofix.search import engine

# An export that seemed slow would end at the guard, and the fixes would come in another order.
SOURCE = """
    def forward(self, x):
        x = x * len(x)
        x = x if x.shape[0] > 3 else -x
        return x if x.sum() > 0 else -x
"""
# No backstop reads the processor's clocks, so these can make even this small model seem to take minutes.
FACTORS = {"time": 10, "monotonic": 10, "perf_counter": 10, "process_time": 10_000, "thread_time": 10_000}


def slow_down(monkeypatch):
    for name, factor in FACTORS.items():
        clock = getattr(time, name)
        start = clock()
        monkeypatch.setattr(time, name, lambda clock=clock, start=start, k=factor: start + k * (clock() - start))


def test_same_patch_under_a_clock_slowed_tenfold(load):
    job = job_for(load, SOURCE, "torch.randn(5, 4)", "({0: n},)")
    usual = autofix.report(autofix.repair(**job, examples=20))
    with pytest.MonkeyPatch.context() as monkeypatch:
        slow_down(monkeypatch)
        slow = autofix.report(autofix.repair(**job, examples=20))
    assert len(usual.fixes) > 1
    assert (slow.diff, slow.fixes, slow.blockers) == (usual.diff, usual.fixes, usual.blockers)


def test_backtracking_ends_after_a_fixed_amount_of_work(load, monkeypatch):
    source = "def forward(self, x):\n    x = x if x.sum() > 0 else -x\n    return x * hash(str(x.tolist())[:1])"
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)")
    monkeypatch.setattr(engine, "BACKTRACKING_WORK", 1)
    monkeypatch.setattr(engine, "BACKTRACKING_EXPORTS", 1)
    with pytest.raises(autofix.RepairError, match="gave up after 2 attempts"):
        autofix.repair(**job, examples=20)
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=20, timeout=600)
    assert "gave up" not in str(caught.value)
