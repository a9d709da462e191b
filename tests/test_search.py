"""The order in which the search goes back from a dead end."""

import ast

import torch
from support import exported, job_for, patterns_of

import autofix
from autofix.rewrite.pattern import Pattern

SOURCE = """
def scaled(self, x, is_last):
    return x * len(x)
def forward(self, x):
    y = self.scaled(x, False) + len(x)
    return self.scaled(y, True)
"""
FORMS = {
    "scaled": ["(int(x.shape[0]) if is_last else x.shape[0])", "x.shape[0]"],
    "forward": [f"(x.shape[0] + {number} - {number})" for number in range(9)],
}


class Respelled(Pattern):
    """`len(x)` is respelled.

    Why it is right: each form is the first size.
    """

    name, rank = "respelled", 1

    def rewrite(self, site):
        for call in (each for each in site.nearby(ast.Call) if site.calls(each, len)):
            yield from (site.edit("`len` is respelled").replace(call, form) for form in FORMS[site.function.name])


def test_dead_end_that_comes_back_leads_to_another_fix_of_its_function(load, monkeypatch):
    monkeypatch.setattr("autofix.search.engine.chosen_patterns", lambda *_: [Respelled()])
    job = job_for(load, SOURCE.strip(), "torch.ones(5)", "({0: n},)")
    assert exported(autofix.repair(**job, examples=8), job)(torch.ones(3)).tolist() == [18, 18, 18]


class Circling(Pattern):
    """`len` gets another operand, or is respelled.

    Why it is right: each operand has as many entries.
    """

    name, rank = "circling", 1
    operands = {"x": "x[x == x]", "x[x == x]": "x + 0"}

    def rewrite(self, site):
        for call in (each for each in site.nearby(ast.Call) if site.calls(each, len)):
            if other := self.operands.get(operand := ast.unparse(call.args[0])):
                yield site.edit("`len` gets another operand").replace(call.args[0], other)
            if "==" not in operand:
                yield site.edit("`len` is respelled").replace(call, f"({operand}).shape[0]")


def test_fixes_that_bring_their_guard_back_are_left_out(load, monkeypatch):
    monkeypatch.setattr("autofix.search.engine.chosen_patterns", lambda *_: [Circling()])
    monkeypatch.setattr("autofix.search.attempt.Examiner.quick_check", lambda *_: None)
    job = job_for(load, "def forward(self, x):\n    return x * len(\n        x\n    )", "torch.ones(5)", "({0: n},)")
    assert patterns_of(autofix.report(autofix.repair(**job, examples=8))) == ["circling"]
