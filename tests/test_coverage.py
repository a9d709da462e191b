"""Counting how rewritten tests come out."""

import pytest
from support import job_for

import autofix
from autofix.observe import coverage

SOURCE = "def forward(self, x):\n    return x.exp() if x.sum() > 0 else -x"


@pytest.mark.parametrize(("budget", "counts_all"), [(coverage.COUNTED_OPERATIONS, True), (0, False)])
def test_costly_counting_stops_early_and_every_input_is_still_compared(load, monkeypatch, budget, counts_all):
    monkeypatch.setattr(coverage, "COUNTED_OPERATIONS", budget)
    report = autofix.report(autofix.repair(**job_for(load, SOURCE, "torch.randn(3, 4)", "({0: n},)"), examples=100))
    outcomes = report.branches[0].outcomes
    assert min(outcomes.values()) >= coverage.ENOUGH and report.examples >= 100
    assert (sum(outcomes.values()) == report.examples) == counts_all
