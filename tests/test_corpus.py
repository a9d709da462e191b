"""`autofix corpus`, and its pytest plugin."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner

from autofix.cli.main import main
from autofix.corpus.baseline import baseline_text, read_baseline

CASE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return {}


def build():
    return {{"mod": Model(), "args": (torch.ones(3),), "dynamic_shapes": ({{0: torch.export.Dim("n", min=1, max=9)}},)}}


def draw(rng):
    return (torch.randn(rng.randint(1, 9)),), {{}}
"""
FINE, PINNED, HOPELESS = (CASE.format(code) for code in ("x + 1", "x * len(x)", "x * hash(str(x.tolist())).real % 7"))


def corpus(folder, *arguments):
    return CliRunner().invoke(main, ["corpus", str(folder), "--examples", "20", *map(str, arguments)])


def changes(result):
    return {case["name"]: (case["verdict"], case["change"]) for case in json.loads(result.stdout)["cases"]}


def test_baseline_catches_a_worse_case_and_a_changed_patch(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.py").write_text(PINNED)
    (tmp_path / "helper.py").write_text("raise SystemExit('not a case')\n")
    assert corpus(tmp_path, "--update", "--snapshots", "--jobs", 2).exit_code == 0
    assert read_baseline(tmp_path / "expected.json")["a"] == {"verdict": "verified", "patterns": ["python-numbers"]}
    assert "+        return x * x.shape[0]" in (tmp_path / "snapshots/a.diff").read_text()

    (tmp_path / "a.py").write_text(FINE)
    (tmp_path / "b.py").write_text(HOPELESS)
    (tmp_path / "c.py").write_text(PINNED.replace("x * len", "x + len"))
    result = corpus(tmp_path, "--json", "--junit", tmp_path / "junit.xml")
    assert result.exit_code == 1
    assert changes(result) == {
        "a": ("unchanged", "now exports by itself"),
        "b": ("refused", "worse: was verified"),
        "c": ("verified", "the patch differs from its snapshot"),
    }
    failed = [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").getroot() if len(case)]
    assert failed == ["b", "c"]
    assert list(changes(corpus(tmp_path, "--json", "--shard", "1/3"))) == ["a"]


def test_crash_or_hang_costs_one_case_and_is_never_accepted(tmp_path):
    (tmp_path / "crash.py").write_text("import os\nos._exit(7)\n" + FINE)
    (tmp_path / "fine.py").write_text(FINE)
    (tmp_path / "hang.py").write_text("import time\ntime.sleep(600)\n" + FINE)
    result = corpus(tmp_path, "crash", "fine", "--json", "--update")
    assert result.exit_code == 1
    assert [verdict for verdict, _ in changes(result).values()] == ["crashed", "unchanged"]
    assert list(read_baseline(tmp_path / "expected.json")) == ["fine"]
    assert changes(corpus(tmp_path, "hang", "--json", "--timeout", 1))["hang"][0] == "timeout"


def test_finished_case_cleans_up_after_itself(tmp_path):
    finalizer = "lambda: (time.sleep(0.2), pathlib.Path(__file__).with_name('cleaned').touch())"
    setup = f"import multiprocessing.util as u, pathlib, time\nu.Finalize(None, {finalizer}, exitpriority=0)\n"
    (tmp_path / "fine.py").write_text(setup + FINE)
    assert corpus(tmp_path).exit_code == 0
    assert (tmp_path / "cleaned").exists()


def test_counterexample_is_saved_and_replayed(tmp_path):
    # Export takes the first side for every input; only `draw` knows the value that matters. The lambda hides its terms.
    source = CASE.format("x if hasattr(x, 'fake_mode') else (lambda: x * (x * 7 - 86415).abs().clamp(max=1))()")
    (tmp_path / "rare.py").write_text(source.replace("torch.randn(rng.randint(1, 9))", "torch.full((2,), 12345.0)"))
    assert changes(corpus(tmp_path, "--json"))["rare"][0] == "wrong"
    (saved,) = (tmp_path / "counterexamples/rare").iterdir()
    assert torch.load(saved)["inputs"][0].tolist() == [12345, 12345]
    (tmp_path / "rare.py").write_text(source)
    assert changes(corpus(tmp_path, "--json"))["rare"][0] == "refused"


@pytest.mark.parametrize(
    ("baseline", "arguments", "message"),
    [
        ('{"version": 99, "cases": {}}', [], "written by a newer autofix"),
        ("[", [], "is not a baseline"),
        (None, ["--shard", "3/2"], "--shard takes I/N"),
        (None, ["other"], "no case or subfolder named 'other'"),
    ],
)
def test_bad_input(tmp_path, baseline, arguments, message):
    (tmp_path / "a.py").write_text(FINE)
    if baseline:
        (tmp_path / "expected.json").write_text(baseline)
    result = corpus(tmp_path, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_other_patterns_fail_only_a_strict_run(tmp_path):
    (tmp_path / "a.py").write_text(PINNED)
    (tmp_path / "expected.json").write_text(baseline_text({"a": {"verdict": "verified", "patterns": ["size-hint"]}}))
    assert corpus(tmp_path).exit_code == 0
    result = corpus(tmp_path, "--strict", "--json")
    assert result.exit_code == 1 and changes(result) == {"a": ("verified", "other patterns: was size-hint")}


def test_baseline_of_release_0_1_opens_whole(tmp_path):
    entry = {"verdict": "verified", "patterns": ["branch-to-cond"]}
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "cases": {"value_branch": entry}}))
    assert read_baseline(tmp_path / "old.json") == {"value_branch": entry}


def test_pytest_plugin_spreads_the_cases(tmp_path):
    (tmp_path / "good.py").write_text(PINNED)
    (tmp_path / "bad.py").write_text(HOPELESS)
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--autofix-corpus", "."]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output and "bad.py::repair" in output
