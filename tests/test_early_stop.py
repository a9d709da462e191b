"""An export that can no longer hold is not traced to its end."""

import pytest
from support import job_for

import autofix
from autofix.diagnose import early_stop

SOURCE = """
    def forward(self, x):
        {first}
        if torch.compiler.is_exporting():
            traced.append("the rest")
        return x
"""


def traced_after(load, first, before=""):
    source = SOURCE.format(first=before + first)
    job = job_for(load, source, "torch.randn(5, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    traced = type(job["mod"]).forward.__globals__["traced"] = []
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=20, select=["python-numbers" if before else "fixed-count"])
    assert caught.value.report.blockers[-1].source.strip() == first
    return traced


def test_export_ends_at_a_pinned_size(load):
    assert traced_after(load, "x = x / int(x.shape[0])") == []


@pytest.mark.parametrize(("work", "traced"), [(1, []), (100, ["the rest"])])
def test_once_there_are_inputs_a_long_export_ends_at_another_guard(load, monkeypatch, work, traced):
    monkeypatch.setattr(early_stop, "LONG_EXPORT", work)
    assert traced_after(load, "x = x if x.shape[0] > 3 else -x", before="x = x * len(x)\n        ") == traced
