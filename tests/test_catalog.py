"""Every pattern's own examples."""

import ast
import copy
import re
import runpy
import textwrap

import pytest
import torch
from support import ROOT, job_for, patterns_of

import autofix
from autofix.job import Job
from autofix.rewrite.catalog import catalog
from autofix.search.session import run_repair
from autofix.source.layout import clean

EXAMPLES = [
    pytest.param(pattern, example, id=f"{name}-{index}", marks=[pytest.mark.breadth] * (index > 0 and example.matches))
    for name, pattern in catalog().items()
    for index, example in enumerate(pattern.examples)
]


def repaired(load, example, **options):
    job = job_for(load, example.forward, example.inputs, example.shapes, example.layers)
    options = {"dynamic_shapes": job["dynamic_shapes"], "examples": 32, **options}
    options |= {"target": example.target, "sizes": example.sizes}
    return job, run_repair(Job(job["mod"], job["args"], **options))


def shown_after(result):
    """The patched methods, or the new dynamic_shapes where the source stays as it is."""
    for patch in result.ending.attempt.patches.files.values():
        methods = patch.patched.text.partition("setattr(self, name, layer)\n")[2]
        return textwrap.dedent(methods).strip("\n")
    return result.report.dynamic_shapes_code


@pytest.mark.parametrize(("pattern", "example"), EXAMPLES)
def test_example(load, pattern, example):
    if not example.matches:
        # Alone, so that no other pattern gets there first.
        _, result = repaired(load, example, select=[pattern.name])
        assert result.report.verdict in ("unchanged", "refused") or result.is_generated, str(result.report)
        return
    is_shown = "Why it is right: that is not shown" not in pattern.explanation
    job, result = repaired(load, example, select=None if is_shown else [pattern.name])
    assert result.report.verdict == ("verified" if is_shown else "inconclusive"), str(result.report)
    assert pattern.name in patterns_of(result.report)
    got = result.report.exported_program.module()(*copy.deepcopy(job["args"]))
    got = autofix.trim(*got) if example.sizes == "padded" else got
    torch.testing.assert_close(got, job["mod"](*copy.deepcopy(job["args"])))
    assert "autofix" not in result.report.diff.partition("@@")[2]
    if example is pattern.examples[0]:
        assert shown_after(result) == clean(pattern.after)


@pytest.mark.parametrize("pattern", catalog().values(), ids=catalog())
def test_pattern_has_a_match_first_and_a_near_miss(pattern):
    assert pattern.examples[0].matches
    assert not all(example.matches for example in pattern.examples)
    assert pattern.summary.endswith(".")
    assert "\n\nWhy it is right: " in pattern.explanation


@pytest.mark.parametrize("path", sorted(ROOT.glob("patterns/*/runtime*.py")), ids=lambda path: path.parent.name)
def test_helpers_need_only_torch_and_each_other(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert re.fullmatch(r"import torch|from \S+(\.runtime import .*| import NEEDS)", ast.unparse(node))


def test_engine_imports_no_pattern():
    sources = [path for path in (ROOT / "autofix").rglob("*.py") if "patterns" not in path.parts]
    assert len(sources) > 30
    assert not [path for path in sources if re.search(r"(from|import) (autofix\.)?patterns", path.read_text())]


def test_generated_tables_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]():
        assert path.read_text() == text, "run `make docs`"
