"""What release 0.3.1 wrote or documented still works. That release made the files in `release_0_3_1`."""

import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from support import patterns_of

import autofix
from autofix.cli.main import main

RELEASE = Path(__file__).with_name("release_0_3_1")
SHAPES = ({0: torch.export.Dim("n", min=1, max=9)},)
INPUTS = (torch.full((1, 4), 7.0), -torch.ones(9, 4), torch.arange(-6.0, 6).view(3, 4))


@pytest.fixture
def models(monkeypatch):
    """Import the models by a relative path, which is what the pickles hold."""
    monkeypatch.chdir(RELEASE)
    module = types.ModuleType("models")
    exec(compile(Path("models.py").read_text(), "models.py", "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "models", module)
    return module


def unpickled(name):
    """Return the stored module, and the program that it exports to."""
    fixed = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    return fixed, torch.export.export(fixed, (torch.ones(5, 4),), dynamic_shapes=SHAPES).module()


def test_pickled_module_runs_exports_and_pickles_again(models):
    fixed, program = unpickled("exact")
    assert isinstance(fixed, models.Gate)
    for x in INPUTS:
        for module in (fixed, program, pickle.loads(pickle.dumps(fixed))):
            torch.testing.assert_close(module(x), models.Gate()(x))
    report = autofix.report(fixed)
    assert patterns_of(report) == ["branch-to-cond", "loop-to-while"]
    assert str(report).startswith("verified") and report.to_dict()["fixes"][0]["line"] == 19


def test_pickled_module_keeps_its_selection_of_outputs(models):
    _, program = unpickled("selected")
    for x in INPUTS:
        torch.testing.assert_close(program(x), models.Gate()(x)[:1])


def test_pickled_padded_module(models):
    _, program = unpickled("padded")
    for x in INPUTS:
        torch.testing.assert_close(autofix.trim(*program(x)), models.Positive()(x))


def test_baseline_is_read_and_still_catches_a_worse_case(tmp_path):
    for name in ("models.py", "expected.json"):
        shutil.copy(RELEASE / name, tmp_path)

    def corpus():
        result = CliRunner().invoke(main, ["corpus", str(tmp_path), "--examples", "20", "--json"])
        (case,) = json.loads(result.stdout)["cases"]
        return result.exit_code, case["verdict"], case["change"]

    assert corpus()[:2] == (0, "verified")
    source = (tmp_path / "models.py").read_text()
    (tmp_path / "models.py").write_text(source.replace("if x.sum() > 0:", "if hash(str(x.tolist())) % 2:"))
    assert corpus() == (1, "refused", "worse: was verified")
