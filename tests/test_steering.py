"""Inputs that are steered until a test holds nowhere, everywhere or in one place."""

import pytest
import torch
from support import job_for

import autofix
from autofix.job import Job
from autofix.search.session import contained, prepare

LAYERS = "norm=nn.LayerNorm(16), head=nn.Linear(16, 5)"
SIGNAL, FRAMES = "torch.randn(56)", "torch.randn(60, 16)"
RARE = {
    "no fall": ("~(x[1:] > x[:-1])", SIGNAL, "mask.sum() == 0"),
    "a single fall": ("x[1:] < x[:-1]", SIGNAL, "mask.sum() == 1"),
    "neither of two": ("(x[1:] < x[:-1]) | (x[1:] > x[:-1] + 0.5)", SIGNAL, "mask.sum() == 0"),
    "one row without a fall": ("x.diff() < 0", "torch.randn(3, 40)", "(mask[0].sum() == 0) & mask[1].any()"),
    "only blanks": ("self.head(self.norm(x)).argmax(dim=-1) == 3", FRAMES, "mask.all()"),
    "behind detach": ("x.detach().diff() < 0", SIGNAL, "mask.sum() == 0"),
    "beside numpy": ("x.diff() < 0 * float(x.numpy().max())", SIGNAL, "mask.sum() == 0"),
}


def ordinary_inputs(load, body, example):
    """Return the model and the run's inputs, without those that hold ties or NaN."""
    torch.manual_seed(0)
    job = job_for(load, f"@torch.no_grad()\ndef forward(self, x):\n    {body}", example, layers=LAYERS)
    with contained():
        suite = prepare(Job(job["mod"], job["args"], {}, examples=200))
        suite.fill()
    return job["mod"], [case.sample.args[0] for case in suite.cases if not case.sample.traits]


@pytest.mark.parametrize(("test", "example", "rare"), RARE.values(), ids=RARE)
def test_rare_count_is_reached(load, test, example, rare):
    model, inputs = ordinary_inputs(load, f"return {test}", example)
    assert any(eval(rare, {"mask": model(x)}) for x in inputs)


def test_positive_input_stays_positive(load):
    model, inputs = ordinary_inputs(load, "return x.diff() < 0", "torch.rand(20)")
    assert any(not model(x).any() for x in inputs) and all(x.min() >= 0 for x in inputs)


def test_rewrite_that_is_wrong_only_without_a_fall_is_refused(load):
    source = "def forward(self, x):\n    falls = x.diff() < 0\n    return falls.sum(){} + 0 * x.sum()"
    right, wrong = (job_for(load, source.format(end), SIGNAL) for end in ("", " + (x.diff() > 0).all()"))
    report = autofix.verify(right["mod"], wrong["mod"], right["args"])
    assert report.verdict == "refused" and report.mismatch
