"""What users pass on holds neither their example data nor their absolute paths."""

import json
import pickle
import struct
import sys
import zipfile

import pytest
import torch
from support import command

import autofix

SECRET = 0.7391357421875
MODEL = f"""\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return {{}}


def build():
    return {{{{"mod": Model(), "args": (torch.full((3,), {SECRET}),)}}}}
"""
GATE = MODEL.format("x.sin() if x.sum() > 0 else x.cos()")
WRONG = MODEL.format("x if hasattr(x, 'fake_mode') else x + 1")
WRONG_ON_THE_EXAMPLE = MODEL.format("x if hasattr(x, 'fake_mode') else x + ((x.exp() - 2.0941).abs() < 1e-4).all()")


@pytest.fixture
def project(folder):
    """It lies outside the working directory, so that its files have no relative path."""
    (path := folder.parent / "private").mkdir()
    return path


def assert_shareable(data, project):
    for secret in (struct.pack("f", SECRET), str(SECRET)[:5].encode(), bytes(project.parent), sys.prefix.encode()):
        assert secret not in data


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("target", ["export", "onnx", "executorch"])
def test_saved_program(folder, project, target):
    (project / "model.py").write_text(GATE)
    assert command("fix", f"{project}/model.py:build", "--target", target, "--save", "saved").exit_code == 0
    assert_shareable(contents(folder / "saved"), project)


@pytest.mark.parametrize("source", [GATE, WRONG, WRONG_ON_THE_EXAMPLE], ids=["verified", "wrong", "only the example"])
def test_reports(folder, project, source):
    (project / "model.py").write_text(source)
    result = command("fix", f"{project}/model.py:build", "--json", "--html", "page.html")
    assert json.loads(result.stdout)["verdict"] == ("verified" if source is GATE else "refused")
    assert_shareable(result.stdout_bytes + (folder / "page.html").read_bytes(), project)


def test_sarif(project):
    (project / "model.py").write_text(GATE)
    result = command("check", f"{project}/model.py:build", "--format", "sarif")
    assert "model.py" in result.stdout
    assert_shareable(result.stdout_bytes, project)


def test_corpus_results_and_counterexamples(folder, project):
    cases = {"a": WRONG, "b": WRONG_ON_THE_EXAMPLE, "c": MODEL.format("[1 // 0]")}
    cases["d"] = 'def build():\n    raise ValueError("\\ud800")\n'
    for name, source in cases.items():
        (project / f"{name}.py").write_text(source)
    result = command("corpus", project, "--examples", 12, "--json", "--junit", "junit.xml")
    assert [case["verdict"] for case in json.loads(result.stdout)["cases"]] == ["refused", "refused", "error", "error"]
    saved = list(project.glob("counterexamples/*/*.pt"))
    assert [path.parent.name for path in saved] == ["a"]
    assert_shareable(result.stdout_bytes + (folder / "junit.xml").read_bytes() + contents(saved[0]), project)
    assert "ValueError: \\ud800" in command("corpus", project, "d").stdout


def test_pickled_module_holds_no_example(load):
    fixed = autofix.repair(**load(GATE).build(), examples=12)
    assert struct.pack("f", SECRET) * 3 not in pickle.dumps(fixed)
    assert torch.equal(autofix.report(fixed).args[0], torch.full((3,), SECRET))
