"""A refusal says where, what is in the way, and what to try."""

from pathlib import Path

import pytest
from support import FACTORY, command, job_for

import autofix
from autofix.torch_private.causes import summary


def refusal(load, body, **options):
    job = job_for(load, f"def forward(self, x):\n{body}", "torch.randn(5, 4)", "({0: n},)")
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=8, **options)
    return caught.value.report


def test_host_code_is_named_with_the_place_to_cut(load):
    body = """\
    import json
    hidden = self.linear(x)
    text = json.dumps(hidden.argmax(1).tolist())
    count = torch.tensor(text.count("1"))
    return hidden * count"""
    report = refusal(load, body)
    line = report.blockers[-1].line
    assert report.notes[0] == "`json.dumps`, from json, runs on the host, and no exported program can hold it"
    assert report.notes[1].endswith(
        f"export lines {line - 2}-{line - 1}, which traced, and return `hidden`; run lines {line}-{line + 1} outside "
        f"the model; give `count`, `hidden` to a model of line {line + 2}"
    )


def test_operator_that_onnx_lacks_is_named_at_its_line(load):
    report = refusal(load, "    y = x + 1\n    return torch.linalg.svdvals(y)", target="onnx")
    assert report.blockers[-1].source.strip() == "return torch.linalg.svdvals(y)"
    assert report.blockers[-1].message == "ONNX has no converter for `aten._linalg_svd`"
    assert "`_linalg_svd` outside the model" in report.notes[0]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("It broke. Please file an issue on github.", "It broke."),
        ("Short one. " + "Long " * 90, "Short one."),
        ("The following operation failed:\nTraceback\n  x\nRuntimeError: no storage", "no storage"),
        ("When making fake tensor call\nExplanation: call f(*(A(),), **{}): got ValueError('too big')", "too big"),
    ],
)
def test_summary_ends_with_a_whole_sentence(text, shown):
    assert summary(RuntimeError(text)) == f"RuntimeError: {shown}"


def test_fixes_so_far_are_written_as_incomplete_diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("half_repaired.py").write_text(FACTORY.replace("return x\n", "return x * float(str(x.sum().item()))\n"))
    result = command("fix", "half_repaired.py:build", "-o", "out", "--select", "branch-to-cond")
    assert result.exit_code == 1
    assert [path.name for path in Path("out").iterdir()] == ["incomplete.diff"]
    assert "+        x = _cond(x.sum() > 0" in Path("out/incomplete.diff").read_text()
