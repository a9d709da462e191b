"""The report as text, as a page, and for code review; and patterns from other packages."""

import json
import re
import textwrap
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from support import ROOT, job_for, patterns_of

import autofix
from autofix.cli.main import main
from autofix.reporting import code_review
from autofix.rewrite.catalog import catalog

FACTORY = """\
import torch


class Gate(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x.sin()  # </pre><script>alert(1)</script>
        return x


def build():
    return {"mod": Gate(), "args": (torch.ones(3),), "dynamic_shapes": ({0: torch.export.Dim("rows", max=40)},)}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my, model.py").write_text(FACTORY)
    return lambda *options: CliRunner().invoke(main, ["check", "my, model.py:build", "--examples", "30", *options])


def test_text_marks_the_span_and_names_the_fix(load):
    job = job_for(load, "def forward(self, x):\n    return x * len(x)", "torch.ones(3)", "({0: n},)")
    text = str(autofix.report(autofix.repair(**job, examples=20)))
    assert "      return x * len(x)\n                 ^^^^^^\n    condition: n == 3\n    fix: " in text
    assert re.search(r"Checked on \d+ inputs: cpu float32; the decomposed torch.export program", text)


def test_page_is_self_contained_and_keeps_source_as_text(run, tmp_path):
    run("--html", "report.html")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert "# </pre><script>alert(1)</script>" in "".join(text) and "Assumptions" in text
    assert sum(tag == "circle" for tag, _ in tags) >= 30


def test_github_annotation(run):
    result = run("--format", "github")
    assert result.exit_code == 1
    assert result.stdout.startswith("::error file=my%2C model.py,line=6,col=12,endColumn=23,title=autofix%3A data-dep")
    injected = code_review.github(autofix.Blocker("guard", "100%\n::warning::x"))
    assert "\n" not in injected and "100%25%0A" in injected


def test_sarif(run):
    (found,) = json.loads(run("--format", "sarif").stdout)["runs"][0]["results"]
    assert found["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%2C%20model.py"},
        "region": {"startLine": 6, "startColumn": 12, "endColumn": 23},
    }
    assert "branch-to-cond" in found["message"]["text"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(target):
        (info := tmp_path / "my_patterns-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-patterns\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[autofix.patterns]\nown = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        catalog.cache_clear()

    yield install
    catalog.cache_clear()


@pytest.mark.parametrize("release", ["this", "0.3.1"])
def test_pattern_from_the_manual_works_through_an_entry_point(load, installed, release):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/writing-a-pattern.md").read_text(), re.DOTALL)
    if release == "0.3.1":
        code = (ROOT / "tests/release_0_3_1/pattern.py").read_text()
    pattern = load(code, "my_patterns").BitLength
    installed("my_patterns:BitLength")
    example = pattern.examples[0]
    report = autofix.report(autofix.repair(**job_for(load, example.forward, example.inputs, example.shapes)))
    assert patterns_of(report) == ["bit-length"]
    assert textwrap.dedent(pattern.after).splitlines()[2].strip() in report.diff


def test_broken_entry_point_is_named(installed):
    installed("no_such_package:Thing")
    result = CliRunner().invoke(main, ["patterns"])
    assert result.exit_code == 2 and "no_such_package:Thing cannot be loaded" in result.stderr
