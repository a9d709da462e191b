"""Inputs with other strides than the example's, which export takes for granted."""

import pytest
import torch
from support import exported, job_for, patterns_of

import autofix

WAVES = "torch.randn(2, 20)", "({1: torch.export.Dim.DYNAMIC(min=8)},)"
FRAMES = {
    "strides that are read": "w = x[0]\n    y = w.as_strided((frames, 4), (2 * w.stride(0), w.stride(0)))",
    "after contiguous": "y = x.contiguous().as_strided((2, frames, 4), (x.size(1), 2, 1))",
    "function": "w = x * 2\n    y = torch.as_strided(w, size=(2, frames), stride=(w.stride(0), 2 * w.stride(1)))",
}


def verdict_of(job, **options):
    report = autofix.report(autofix.repair(**job, examples=12, allow_inconclusive=True, **options))
    return report.verdict, " ".join(report.notes)


@pytest.mark.parametrize("code", FRAMES.values(), ids=FRAMES)
def test_strided_view_of_a_transposed_or_sliced_input(load, code):
    job = job_for(load, f"def forward(self, x):\n    frames = x.size(1) // 2 - 1\n    {code}\n    return y + 1", *WAVES)
    fixed = autofix.repair(**job, examples=12)
    assert patterns_of(autofix.report(fixed)) == ["traced-strides"]
    program = exported(fixed, job)
    for x in (torch.randn(24, 2).T, torch.randn(2, 90)[:, ::3]):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("x = x.clamp(max=1e30 * x.size(0))", "inconclusive"),
        ("x = x.contiguous()", "unchanged"),
    ],
)
def test_branch_on_strides_must_do_the_same_arithmetic(load, code, verdict):
    source = f"def forward(self, x):\n    if not x.is_contiguous():\n        {code}\n    return x + 1"
    found, notes = verdict_of(job_for(load, source, "torch.randn(4)"))
    assert found == verdict and ("the example's strides take" in notes) == (verdict == "inconclusive")


@pytest.mark.parametrize(("view", "verdict"), [("x.contiguous()", "inconclusive"), ("x[:1]", "unchanged")])
def test_write_that_reaches_an_input_for_some_strides_is_inconclusive(load, view, verdict):
    source = f"def forward(self, x):\n    y = {view}\n    y -= 1\n    return y + x"
    found, notes = verdict_of(job_for(load, source, "torch.randn(3, 4)"))
    assert found == verdict and ("depending on the input's strides" in notes) == (verdict == "inconclusive")
