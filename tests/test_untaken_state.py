"""A layer that keeps state must advance only where the original calls it, also if no drawn input shows the step."""

import copy
import textwrap

import pytest
import torch
from support import job_for, verified

import autofix

ADD = "self.total = self.total + near"
APPEND = "rows = [x]\nif x.abs().mean() > 0.8:\n    rows.append(self.meter(x))\nreturn torch.cat(rows)"
NEAR = "near = (F.cosine_similarity(x.mean(0), torch.arange(32.0).square().sin(), dim=0).nan_to_num() - 0.9).relu()"
METER = """
class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def forward(self, x):
{}
        return x + self.total

"""
PILOT = torch.arange(32.0).square().sin().repeat(4, 1)
CALLS = [PILOT / 9, PILOT * 9, PILOT / 9, PILOT * 9]
"""Only these move the state. The first and the third do not take the branch."""


def job_with(load, body, step=ADD):
    source = METER.format(textwrap.indent(f"{NEAR}\n{step}", " " * 8))
    source += f"def forward(self, x):\n{textwrap.indent(body, '    ')}"
    layers = "meter=(meter := self.Meter()), heads=nn.ModuleList([meter, nn.Tanh()]), offset=0"
    return job_for(load, source, "torch.full((5, 32), 0.1)", "({0: n},)", layers)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


@pytest.mark.parametrize(
    "body",
    [
        "if x.abs().mean() > 0.8:\n    x = self.meter(x)\nreturn x",
        slow(
            "y, chosen = x.clone(), x.abs().mean(1) > 0.8\n"
            "if chosen.any():\n    y[chosen] = self.meter(x)[chosen]\nreturn y"
        ),
        slow(APPEND),
    ],
    ids=["branch", "empty selection", "append"],
)
def test_state_advances_only_on_the_branch_that_is_taken(load, body):
    job = job_with(load, body)
    program = verified(autofix.repair(**job, examples=24))
    torch.testing.assert_close([*map(program, CALLS)], [*map(copy.deepcopy(job["mod"]), CALLS)])


DOUBTED = {
    "append": (APPEND, ADD, "inside"),
    "setattr": slow(APPEND, "setattr(self, 'total', self.total + near)", "inside"),
    "picked head": slow("return self.heads[(x.abs().mean() > 0.8).long()](x)", ADD, "inside"),
    "reset by the caller": slow(f"self.meter.total = torch.zeros(())\n{APPEND} + self.meter(x * 0)[0]", ADD, "inside"),
    "last value, within one call": slow(
        f"{APPEND} + self.meter(x * 0)[0]", "x = x + self.total\nself.total = near", "reset"
    ),
}


@pytest.mark.parametrize(("body", "step", "state"), DOUBTED.values(), ids=DOUBTED)
def test_layer_that_would_advance_untaken_is_inconclusive(load, body, step, state):
    options = {"examples": 24, "state": state, "ignore": ["stateless-calls"], "allow_inconclusive": True}
    report = autofix.report(autofix.repair(**job_with(load, body, step), **options))
    assert report.verdict == "inconclusive" and "`self.total` is changed whatever" in " ".join(report.notes)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(3):\n    if x.abs().mean() > 0.8:\n        break\n    x = self.meter(x) * 2\nreturn x",
        "y = self.meter(x * 0)\nreturn y if -1e9 < self.meter(x).sum() < 0 else -y",
        "y = self.meter(x * 0)\nreturn y if (self.meter(x).sum() > 0).long().item() in (1, 2) else -y",
        "return x * sum(divmod(int(self.meter(x).nan_to_num().tanh().sum()), 3))",
    ],
    ids=["state put back in a branch", "chained comparison", "in", "divmod"],
)
def test_store_that_would_run_untaken_or_twice_is_refused(load, body):
    with pytest.raises(autofix.RepairError, match="a blocker remains"):
        autofix.repair(**job_with(load, body), examples=24)


@pytest.mark.breadth
@pytest.mark.parametrize("rate", ["near", "(near + 0.5 * (x[0, 0] > 0))"], ids=["never moves", "moves"])
def test_integer_to_which_a_branch_adds_a_float_is_state(load, rate):
    body = f"{NEAR}\nif x.abs().mean() > 0.8:\n    self.offset += {rate}.item()\nreturn x + self.offset"
    with pytest.raises(autofix.RepairError, match="keeps state between calls in `offset`"):
        autofix.repair(**job_with(load, body), examples=24)


@pytest.mark.breadth
def test_headline_of_a_stateful_model_with_a_loop_that_no_input_enters(load):
    body = "self.offset += 1\nfor row in x[x[:, 0].tanh() > 2]:\n    x = x + row\nreturn x + self.offset"
    with pytest.raises(autofix.RepairError, match="^inconclusive: no difference found"):
        autofix.repair(**job_with(load, body), examples=12)
