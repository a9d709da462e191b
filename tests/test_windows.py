"""Slices whose ends both follow the input's size."""

import pytest
import torch
from support import exported, job_for

import autofix
from autofix.patterns.sizes.runtime import _window
from autofix.running.emulation import as_if_exporting

DYNAMIC = "({0: torch.export.Dim.DYNAMIC},)"
CENTRED = """
    def forward(self, x):
        count = x.shape[0]
        margin = max(count - 4, 0)
        offsets = F.pad(self.linear.weight.repeat(2, 1)[:7], (0, 0, margin, margin))
        begin = max(4 - count, 0)
        near = offsets[begin : begin + 2 * count - 1]
        return (x @ near.T).tanh()
"""


def test_guard_that_decomposing_adds_for_a_max_is_blamed_on_its_line(load):
    job = job_for(load, CENTRED, "torch.randn(6, 4)", DYNAMIC)
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=30, select=["fixed-count"])
    assert caught.value.report.blockers[0].source.strip() == "near = offsets[begin : begin + 2 * count - 1]"


def test_window_that_always_fits_keeps_its_length(load):
    job = job_for(load, CENTRED, "torch.randn(6, 4)", DYNAMIC)
    fixed = autofix.repair(**job, examples=30)
    assert "_window(" in autofix.report(fixed).diff and "lies within" in str(autofix.report(fixed).assumptions)
    program = exported(fixed, job)
    for x in map(torch.randn, [(1, 4), (3, 4), (4, 4), (5, 4), (40, 4)]):
        torch.testing.assert_close(program(x), job["mod"](x))


def test_window_that_can_overrun_is_clamped(load):
    source = "def forward(self, x):\n    begin = x.shape[0] // 2\n    return x[begin : begin + 3] * 2"
    job = job_for(load, source, "torch.randn(9, 4)", DYNAMIC)
    fixed = autofix.repair(**job, examples=30)
    assert "_window(" not in autofix.report(fixed).diff
    assert exported(fixed, job)(torch.ones(2, 4)).tolist() == [[2] * 4]


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 6)])
def test_window_outside_its_tensor_raises(start, stop):
    with as_if_exporting():
        assert _window(torch.zeros(5), 0, 2, 5).tolist() == [2, 3, 4]
        with pytest.raises(RuntimeError):
            _window(torch.zeros(5), 0, start, stop)
