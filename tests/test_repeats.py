"""Examples that give two inputs one tensor, or hold one of the model's. Export would read only one of the two."""

import pickle

import pytest
import torch
from support import job_for

import autofix

SOURCE = "def forward(self, q, k):\n    return q + 10 * k + 100 * self.start"
A, B = torch.ones(5), torch.full((5,), 2.0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_held", [False, True])
def test_report_has_an_example_that_exports_right(load, is_held, strict):
    model = job_for(load, SOURCE, "None", layers="start=nn.Parameter(torch.full((5,), 3.0))")["mod"]
    args = (A, model.start if is_held else A)
    repaired = autofix.repair(model, args, strict=strict, examples=8)
    report = autofix.report(repaired)
    for each in (repaired, pickle.loads(pickle.dumps(repaired))):
        assert torch.export.export(each, report.args, strict=strict).module()(A, B).tolist() == [321] * 5
    assert repaired(A, A).tolist() == [311] * 5 and not model._forward_pre_hooks
    with pytest.raises(Exception, match=r"one input in place of another"):
        torch.export.export(repaired, args, strict=strict)


def test_check_names_the_input(load):
    model = job_for(load, SOURCE, "None", layers="start=3")["mod"]
    assert ["`k`" in each.message for each in autofix.check(model, (A, A), examples=8)] == [True]
    assert not autofix.check(model, (A, A[:]), examples=8)


@pytest.mark.parametrize(
    ("body", "example", "cause"),
    [
        ("return q + k * (q is k)", "*[torch.ones(3)] * 2", "`k` is another input's tensor"),
        ("q += 1\n    return q + k", "*[torch.ones(3)] * 2", "`k` is another input's tensor"),
        ("return q + q.requires_grad", "torch.ones(3, requires_grad=True), None", "`q` requires grad"),
        ("return q + isinstance(q, nn.Parameter)", "nn.Parameter(torch.ones(3)), None", "`q` is a Parameter"),
        ("return q * getattr(q, 'gain', 1)", "(x := torch.ones(3)), setattr(x, 'gain', 2)", "has Python attributes"),
    ],
)
def test_model_that_tells_the_example_from_a_clone_is_refused(load, body, example, cause):
    with pytest.raises(autofix.RepairError, match=cause):
        autofix.repair(**job_for(load, f"def forward(self, q, k):\n    {body}", example), examples=8)


def test_model_that_would_tell_one_tensor_from_two_is_inconclusive(load):
    code = "def forward(self, q, k):\n    scores = q @ k.T\n    return scores.tril() if q is k else scores"
    job = job_for(load, code, "torch.randn(5, 4), torch.randn(7, 4)", "({0: n}, {0: m})")
    with pytest.raises(autofix.RepairError, match="`q` and `k` are one tensor") as raised:
        autofix.repair(**job, examples=24)
    assert raised.value.report.verdict == "inconclusive"


def test_shortcut_for_one_tensor_is_no_obstacle(load):
    code = "def forward(self, q, k):\n    h = self.linear(q)\n    return h + (h if q is k else self.linear(k))"
    job = job_for(load, code, "torch.randn(5, 4), torch.randn(5, 4)")
    assert autofix.report(autofix.repair(**job, examples=8)).verdict == "unchanged"


@pytest.mark.parametrize(("write", "is_listed"), [("q[0] += 1", True), ("q = q + 1", False)])
def test_input_that_is_written_to_must_share_no_memory(load, write, is_listed):
    code = f"def forward(self, q, k):\n    {write}\n    return q + k"
    job = job_for(load, code, "torch.randn(5, 4), torch.randn(5, 4)")
    assumptions = autofix.report(autofix.repair(**job, examples=8)).assumptions
    assert any("no other input shares memory with `q`:" in each for each in assumptions) == is_listed
