"""Lists of the tuples or dicts that a helper returns for each item."""

import pytest
import torch
from support import job_for, patterns_of, verified

import autofix

pytestmark = pytest.mark.breadth

X = "torch.randn(5, 4)", "({0: n},)"
PATTERNS = ["comprehension-to-loop", "inline-list", "separate-lists", "all-at-once", "list-summary"]
HELPERS = {
    "tuple": ("row.tanh(), row.sum()", "[item[0] for item in found], [total for _, total in found]"),
    "dict": ("{'rows': row.tanh(), 'sum': row.sum()}", "[x['rows'] for x in found], [x['sum'] for x in found]"),
}


@pytest.mark.parametrize(("result", "readers"), HELPERS.values(), ids=HELPERS)
def test_results_of_a_helper_are_computed_once_for_all_readers(load, result, readers):
    source = f"""
    def one(self, row):
        return {result}

    def forward(self, x):
        found = [self.one(row) for row in x]
        rows, sums = {readers}
        return torch.stack(rows) * torch.stack(sums)[:, None]
    """
    fixed, x = (
        autofix.repair(**job_for(load, source, *X), select=[*PATTERNS, "loop-to-scan"], examples=8),
        torch.ones(3, 4),
    )
    assert "inline-list" not in patterns_of(autofix.report(fixed))
    torch.testing.assert_close(verified(fixed)(x), x.tanh() * 4)


def test_result_whose_length_a_setting_decides_stays_whole(load):
    source = """
    def one(self, row):
        if self.with_peak:
            return row.tanh(), row.sum(), row.max()
        return row.tanh(), row.sum()

    def forward(self, x):
        found = []
        for row in x:
            found.append(self.one(row))
        return [torch.stack(column) for column in zip(*found)]
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X, "with_peak=False"), select=["separate-lists"], examples=8)
    assert not refusal.value.report.fixes
