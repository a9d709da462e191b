"""A file gets only the parts of a helper that it needs, and each helper once."""

import ast
import textwrap

import pytest
import torch
from support import command, job_for, model_source, run_script, verified

import autofix
from autofix.source.helpers import used_helpers

TEMPLATE = """\
def _scaled(x, factor=2, *, shift=None):
    if NEEDS.lists and isinstance(x, list):
        return [_scaled(item) for item in x]
    elif shift is not None:
        x = x + shift
    return torch.mul(x, factor)
"""


@pytest.mark.parametrize(
    ("calls", "needs", "body"),
    [
        ("_scaled(a)", (), "def _scaled(x):\n    return torch.mul(x, 2)\n"),
        ("_scaled(a); _scaled(a, 3)", (), "def _scaled(x, factor=2):\n    return torch.mul(x, factor)\n"),
        (
            "_scaled(a, shift=b)",
            ("shift is set",),
            "def _scaled(x, *, shift=None):\n    x = x + shift\n    return torch.mul(x, 2)\n",
        ),
        ("map(_scaled, a)", ("lists",), TEMPLATE.replace("NEEDS.lists and ", "")),
    ],
)
def test_helper_keeps_what_its_calls_use(calls, needs, body):
    assert used_helpers({"_scaled": TEMPLATE}, ast.parse(calls), frozenset(needs)) == {"_scaled": body}


def test_argument_that_may_be_none_is_still_tested():
    helpers = used_helpers({"_scaled": TEMPLATE}, ast.parse("_scaled(a, shift=b)"), frozenset())
    assert "shift is not None" in helpers["_scaled"]


def test_helper_that_nothing_calls_is_left_out():
    assert used_helpers({"_scaled": TEMPLATE}, ast.parse("scaled(a)"), frozenset()) == {}


def test_second_repair_widens_the_helper_of_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
        def forward(self, x):
            if x.sum() > 0:
                x = self.linear(x)
            return x
    """
    script = tmp_path / "twice.py"
    script.write_text(model_source(source) + "\n\nprogram = torch.export.export(Model().eval(), (torch.ones(3, 4),))\n")
    assert command("fix", script, "--in-place").exit_code == 0
    first = script.read_text()
    assert "<number>" not in first
    added = "gain = 1.0\nif x.mean() > 0.1:\n    x, gain = x.sin(), 0.5\nreturn x * gain\n"
    script.write_text(first.replace("        return x\n", textwrap.indent(added, " " * 8)))
    assert command("fix", script, "--in-place").exit_code == 0
    second = script.read_text()
    assert [node.name for node in ast.parse(second).body if isinstance(node, ast.FunctionDef)].count("_cond") == 1
    assert "<number>" in second and "_cond_2" not in second and "_fresh_2" not in second
    run_script(str(script))


def test_helpers_of_two_patterns_that_share_a_name_stay_apart(load):
    source = """
        def forward(self, x):
            places = np.searchsorted(np.sort(x.numpy()), x.numpy())
            return torch.from_numpy(places), torch.tensor(sorted(x.tolist()))
    """
    fixed = autofix.repair(**job_for(load, source, "torch.randn(9)", "({0: n},)"), examples=8)
    assert [each.tolist() for each in verified(fixed)(torch.tensor([3.0, 1, 2]))] == [[2, 0, 1], [1, 2, 3]]
