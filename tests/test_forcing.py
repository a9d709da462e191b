"""Sides of a branch that no input can reach."""

import textwrap

import pytest
import torch
from support import job_for

import autofix
from autofix.patterns.branches import lowering
from autofix.search import forcing

RETESTED = """
    def forward(self, x):
        if x.sum() > 0:
            if x.sum() > 0:
                x = x + 1
            else:
                x = x * 3
        return x
"""


def test_side_that_an_earlier_test_rules_out_is_forced(load):
    job = job_for(load, RETESTED, "torch.randn(3, 4)", "({0: n},)")
    report = autofix.report(autofix.repair(**job, examples=30))
    assert report.verdict == "verified" and "forced" in str(report)
    assert report.exported_program.module()(torch.ones(1, 4)).tolist() == [[2] * 4]


def test_wrong_rewrite_of_such_a_side_is_not_verified(load, monkeypatch):
    block = lowering.block
    monkeypatch.setattr(lowering, "block", lambda *args, **kwargs: block(*args, **kwargs).replace("x * 3", "x * 4"))
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job_for(load, RETESTED, "torch.randn(3, 4)", "({0: n},)"), examples=30)
    assert caught.value.report.verdict == "inconclusive" and "x * 4" in caught.value.report.diff


def test_guard_that_no_input_reaches_is_forced(load):
    source = """
        def forward(self, x):
            h = x.nan_to_num().tanh()
            if torch.isinf(h).any():
                h = h.clamp(-9, 9)
            return h
    """
    job = job_for(load, source, "torch.randn(3, 4)")
    report = autofix.report(autofix.repair(**job, examples=30, select=["branch-to-cond"]))
    assert report.verdict == "verified" and report.branches[0].outcomes["forced true"] > 0


UNREACHED = """
    def forward(self, x):
        if x.sum() == 1234.5625 + x[0, 0].sin():
            x = x * 3
        return x + 1
"""


def repair_unreached(load):
    job = job_for(load, UNREACHED, "torch.randn(3, 4)", "({0: n},)")
    return autofix.report(autofix.repair(**job, examples=30))


def test_side_is_forced_in_a_copy_of_the_returned_program_without_another_export(load, monkeypatch):
    monkeypatch.setattr(forcing, "export", lambda *args: pytest.fail("exported again"))
    report = repair_unreached(load)
    assert report.branches[0].outcomes["forced true"] > 0
    assert report.exported_program.module()(torch.ones(1, 4)).tolist() == [[2] * 4]


def test_wrong_side_in_the_returned_program_is_not_verified(load, monkeypatch):
    block = lowering.block
    monkeypatch.setattr(lowering, "block", lambda *args, **kwargs: block(*args, **kwargs).replace("x * 3", "x * 4"))
    with pytest.raises(autofix.RepairError) as caught:
        repair_unreached(load)
    assert caught.value.report.verdict == "inconclusive" and "x * 4" in caught.value.report.diff


CANARY = "((ids * 40503) ^ (ids >> 5)) % 1000003 == 17"


def canary_job(load, body):
    code = "def forward(self, x, ids):\n" + textwrap.indent(f"rare = {CANARY}\n{body}", "    ")
    return job_for(load, code, "torch.randn(5, 4), torch.arange(5)", "({0: n}, {0: n})")


def test_comparison_that_no_input_changes_is_negated(load):
    job = canary_job(load, "return x + rare[:, None] * (type(x.shape[0]).__name__ == 'int')")
    with pytest.raises(autofix.RepairError, match="no input changes the outcome of .*with another one, output"):
        autofix.repair(**job, examples=12)


def test_negating_leaves_a_right_repair_verified(load):
    job = canary_job(load, "assert (ids >= ids.min()).all()\nreturn x[~rare].sum(0) / len(x)")
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "verified"


@pytest.mark.breadth
def test_loop_that_other_weights_keep_from_ending_is_no_obstacle(load):
    code = """
        def forward(self, x):
            x = x.nan_to_num(0.0, 0.0, 0.0).clamp(-4, 4)
            while x.abs().max() > 1:
                x = (x * self.rate.max()).clamp(-4, 4)
            return x
    """
    job = job_for(load, code, "torch.full((5, 4), 3.0)", layers="rate=nn.Buffer(torch.full((64,), 0.5))")
    assert autofix.report(autofix.repair(**job, examples=12, timeout=100)).verdict == "verified"


def test_negating_does_not_blame_the_models_own_path_for_export(load):
    body = "kept = ids <= ids.max()\nreturn x * kept[:, None] if torch.compiler.is_exporting() else x.clone()"
    assert autofix.report(autofix.repair(**canary_job(load, body), examples=12)).verdict == "unchanged"


@pytest.mark.breadth
def test_comparison_under_vmap_is_no_obstacle(load):
    job = canary_job(load, "return torch.vmap(lambda row: row * (row > 5))(x)")
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"


def test_weight_without_axes_is_drawn_anew(load):
    code, layers = "def forward(self, x):\n    return x * self.gain", "gain=nn.Parameter(torch.ones(()))"
    job = job_for(load, code, "torch.ones(5, 4)", layers=layers)
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"
