"""Tests on values that the author's own code skips under export."""

import pytest
from support import job_for

import autofix

RARE = "(((x.nan_to_num(0, 0, 0).clamp(-9, 9) * 1e6).long().sum() * 7919 + 77) % 1000003).sqrt() < 1"


def job_of(load, body):
    return job_for(load, f"def forward(self, x):\n    {body}\n    return x + 1", "torch.randn(5, 4)")


@pytest.mark.parametrize(
    "body",
    [
        f"if not torch.compiler.is_compiling() and {RARE}:\n        x = x * 2",
        f"if not torch.compiler.is_exporting():\n        x = x.clamp(min=-1e30) if bool({RARE}) else x",
    ],
)
def test_branch_that_no_input_takes_is_inconclusive(load, body):
    with pytest.raises(autofix.RepairError, match="skips this test under export, and no input made it true") as raised:
        autofix.repair(**job_of(load, body), examples=12)
    assert raised.value.report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("test", "branch"),
    [
        (RARE, "raise ValueError"),
        (RARE, "text = f'{x.max()}'; raise ValueError(text)"),
        (RARE, "print(x.max())"),
        (RARE, "x = x.clone()"),
        ("x.sum() > 0", "x = x * 1"),
        ("(x == x.new_tensor(7.25).sin()).all()", "x = torch.full_like(x, 7.25).sin()"),
    ],
)
def test_check_or_shortcut_that_inputs_take_is_no_obstacle(load, test, branch):
    job = job_of(load, f"if not torch.compiler.is_compiling() and {test}:\n        {branch}")
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"
