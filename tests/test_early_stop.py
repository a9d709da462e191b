"""An export that can no longer hold is not traced to its end."""

import pytest
import torch
from support import job_for

import autofix
from autofix import progress
from autofix.diagnose import early_stop

SOURCE = """
    def forward(self, x):
        {first}
        if torch.compiler.is_exporting():
            note("the rest")
        return x
"""


def traced_after(load, first, before=""):
    source = SOURCE.format(first=before + first)
    job = job_for(load, source, "torch.randn(5, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    traced = []
    type(job["mod"]).forward.__globals__["note"] = traced.append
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


@pytest.mark.parametrize(("work", "rest"), [(1, set()), (1000, {"the rest"})])
def test_long_decomposition_ends_at_a_guard_that_it_adds(load, monkeypatch, work, rest):
    monkeypatch.setattr(early_stop, "LONG_DECOMPOSITION", work)
    stages, decomposed = [], set()
    listener = progress.Listener()
    listener.stage = lambda text, inputs: stages.append(text)

    def step(x, name):
        if stages[-1] == "decomposing" and isinstance(x.shape[0], torch.SymInt) and x.shape[0] > 3:
            decomposed.add(name)
        return x + 1

    library = torch.library.Library(f"early_stop_{work}", "DEF")
    library.define("step(Tensor x, str name) -> Tensor")
    library.impl("step", step, "CompositeImplicitAutograd")
    source = f"""
        def forward(self, x):
            step = torch.ops.early_stop_{work}.step
            return step(step(x * len(x), "first"), "the rest")
    """
    job = job_for(load, source, "torch.randn(5, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    with progress.listening(listener), pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=20, select=["python-numbers"])
    assert caught.value.report.blockers[-1].expression == "x.shape[0] > 3"
    assert decomposed - {"first"} == rest
