"""Wrong values on the way, which the result hides on every input drawn."""

import ast

import torch
from support import exported, job_for

import autofix
from autofix.rewrite.pattern import Pattern

HIDDEN = "return torch.stack([x.mean(0), scaled])[(user * 40503 % 1000003 == 77).long()]"


def repaired_with(load, monkeypatch, replacement, *lines, ending=HIDDEN):
    class Respelled(Pattern):
        """`len(x)` is respelled.

        Why it is right: it may not be.
        """

        name, rank = "respelled", 1

        def rewrite(self, site):
            for call in site.nearby(ast.Call):
                if site.calls(call, len):
                    yield site.edit("`len` is respelled").replace(call, replacement)

    monkeypatch.setattr("autofix.search.engine.chosen_patterns", lambda *_: [Respelled()])
    source = "\n    ".join(["def forward(self, x, user):", *lines, ending])
    job = job_for(load, source, "torch.randn(5, 4), torch.tensor(4711)", "({0: n}, None)")
    return job, autofix.repair(**job, examples=12, allow_inconclusive=True)


def test_wrong_value_that_no_result_shows_is_a_doubt(load, monkeypatch):
    _, fixed = repaired_with(load, monkeypatch, "(x.shape[0] + 1)", "scaled = x.sum(0) * len(x)")
    report = autofix.report(fixed)
    assert report.verdict == "inconclusive" and "has another value in the program" in " ".join(report.notes)


def test_wrong_value_that_is_passed_by_keyword_is_a_doubt(load, monkeypatch):
    helper = "def picked(self, x, user, scaled):\n    " + HIDDEN
    ending = f"return self.picked(x, user, scaled=scaled)\n{helper}"
    _, fixed = repaired_with(load, monkeypatch, "(x.shape[0] + 1)", "scaled = x.sum(0) * len(x)", ending=ending)
    assert "has another value in the program" in " ".join(autofix.report(fixed).notes)


def test_memory_that_is_not_yet_filled_is_no_difference(load, monkeypatch):
    lines = "both = torch.empty(2, 4)", "both[0] = x.sum(0) * len(x)", "scaled = (both * 2)[0]"
    job, fixed = repaired_with(load, monkeypatch, "x.shape[0]", *lines)
    assert autofix.report(fixed).verdict == "verified"
    rare = torch.tensor(77 * pow(40503, -1, 1000003) % 1000003)
    torch.testing.assert_close(exported(fixed, job)(torch.ones(3, 4), rare), torch.full((4,), 18.0))


def test_stored_tensor_that_gives_only_its_shape_is_no_difference(load):
    source = "def forward(self, x):\n    return x * self.known['like'].shape[0]"
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)", "known={'like': torch.arange(3)}")
    assert autofix.report(autofix.repair(**job, examples=8)).verdict == "unchanged"


def test_value_that_the_result_does_not_need_may_be_missing(load, monkeypatch):
    lines = "scaled = x.sum(0)", "unused = scaled * len(x)", "unused = unused.view(2, 2) + 1"
    _, fixed = repaired_with(load, monkeypatch, "0", *lines)
    assert autofix.report(fixed).verdict == "verified"
