"""Lists of the tuples, dicts or dataclasses that a helper returns for each item."""

import subprocess
import textwrap

import pytest
import torch
from support import HEADER, job_for, patterns_of, verified

import autofix

pytestmark = pytest.mark.breadth

X = "torch.randn(5, 4)", "({0: n},)"
PATTERNS = ["comprehension-to-loop", "inline-list", "separate-lists", "all-at-once", "list-summary"]
HELPERS = {
    "tuple": ("row.tanh(), row.sum()", "[item[0] for item in found], [total for _, total in found]"),
    "dict": ("{'rows': row.tanh(), 'sum': row.sum()}", "[x['rows'] for x in found], [x['sum'] for x in found]"),
}


@pytest.mark.parametrize(("result", "readers"), HELPERS.values(), ids=HELPERS)
def test_results_of_a_helper_are_computed_once_for_all_readers(load, result, readers):
    source = f"""
    def one(self, row):
        return {result}

    def forward(self, x):
        found = [self.one(row) for row in x]
        rows, sums = {readers}
        return torch.stack(rows) * torch.stack(sums)[:, None]
    """
    fixed, x = (
        autofix.repair(**job_for(load, source, *X), select=[*PATTERNS, "loop-to-scan"], examples=8),
        torch.ones(3, 4),
    )
    assert "inline-list" not in patterns_of(autofix.report(fixed))
    torch.testing.assert_close(verified(fixed)(x), x.tanh() * 4)


STEPS = """
import dataclasses, typing

@dataclasses.dataclass
class Step:
    state: torch.Tensor
    total: torch.Tensor

class Pair(typing.NamedTuple):
    state: torch.Tensor
    total: torch.Tensor

class Model(nn.Module):
    wide = False

    def step(self, last, row):
{helper}

    def forward(self, x):
        last, steps = {start}, []
        for row in x:
            last = self.step(last, row)
            steps.append(last)
        return {result}
"""
DICT = "{'state': x[0] * 0, 'total': x.sum()}"
NEXT = "return {'state': last['state'] + row, 'total': row.sum()}"
BY_KEY = "{key: torch.stack([each[key] for each in steps]) for key in steps[0]}['state']"
BY_NAME = "torch.stack([each.state for each in steps])"
WIDE = "return (last[0] + row, row.sum(), row)[: 2 + self.wide]"
APART = {
    "dicts": (NEXT, DICT, BY_KEY),
    "dataclasses": ("out = Step(last.state + row, row.sum())\nreturn out", "Step(x[0] * 0, x.sum())", BY_NAME),
    "named tuples": ("return Pair(last[0] + row, row.sum())", "Pair(x[0] * 0, x.sum())", BY_NAME),
    "tuples of unknown length": (WIDE, "(x[0] * 0, x.sum())", "torch.stack([each[0] for each in steps])"),
}
WHOLE = {
    "the helper replaces a field of the last item": (f"last['total'] = row.max()\n{NEXT}", DICT, BY_KEY),
    "the helper keeps its result": (f"{NEXT.replace('return', 'out =')}\nself.kept = out\nreturn out", DICT, BY_KEY),
    "a setting decides the columns": (WIDE, "(x[0] * 0, x.sum())", "[torch.stack(each) for each in zip(*steps)]"),
    "a setting decides the last field": (WIDE, "(x[0] * 0, x.sum())", "torch.stack([each[-1] for each in steps])"),
    "a setting adds a key": (NEXT, DICT, f"(self.wide and steps[0].update(more=x), {BY_KEY})"),
    "an index reads the list": (NEXT, DICT, "steps[len(steps) - 1 if self.wide else 0]['state']"),
    "a field is read under a setting": (WIDE, "(x[0] * 0, x.sum())", "[y[1] for y in steps] if self.wide else x"),
}


def refusal_of(load, helper, start, result):
    """Only `separate-lists` may apply, so the loop stays in the way."""
    module = load(HEADER + STEPS.format(helper=textwrap.indent(helper, " " * 8), start=start, result=result))
    options = {"dynamic_shapes": ({0: module.n},), "select": ["separate-lists"], "examples": 8}
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(module.Model().eval(), (torch.randn(5, 4),), **options)
    return module, refusal.value.report


@pytest.mark.parametrize("parts", APART.values(), ids=APART)
def test_history_of_states_becomes_a_list_for_each_field(load, tmp_path, parts):
    module, report = refusal_of(load, *parts)
    assert "one list for each field" in report.fixes[-1].summary
    hunks = report.diff.split("\n", 2)[2]
    subprocess.run(["patch", "-s", "-o", tmp_path / "patched.py", module.__file__], input=hunks, text=True, check=True)
    x = torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(load((tmp_path / "patched.py").read_text()).Model()(x), x.cumsum(0))


@pytest.mark.parametrize("parts", WHOLE.values(), ids=WHOLE)
def test_records_stay_whole_where_a_field_may_change_or_be_missing(load, parts):
    assert not refusal_of(load, *parts)[1].fixes


@pytest.mark.parametrize(
    ("start", "growth", "result"),
    [
        ("([], [])", "seen[0].append(row); seen[1].append(-row)", "[torch.stack(each) for each in seen]"),
        ("{key: [] for key in ('a', 'b')}", "seen['a'].append(row)", "torch.stack(seen['a'])"),
        ("[]", "seen += [(row, -row)]", "torch.stack([first for first, _ in seen])"),
    ],
)
def test_other_spellings_of_several_lists_come_apart(load, start, growth, result):
    source = f"def forward(self, x):\n    seen = {start}\n    for row in x:\n        {growth}\n    return {result}"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X), select=["separate-lists"], examples=8)
    assert patterns_of(refusal.value.report) == ["separate-lists"]


@pytest.mark.parametrize(
    ("start", "growth", "result"),
    [
        ("[]", "seen.append((row, seen[-1][0] if self.training else row))", "torch.stack([a for a, _ in seen])"),
        ("([], [])", "seen[0].append(row)", "[seen[0] if self.training else each for each in seen]"),
    ],
)
def test_list_stays_where_copied_code_would_still_name_it(load, start, growth, result):
    source = f"def forward(self, x):\n    seen = {start}\n    for row in x:\n        {growth}\n    return {result}"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X), select=["separate-lists"], examples=8)
    assert not refusal.value.report.fixes and "separate-lists" in refusal.value.report.declined


def test_no_items_still_give_no_columns_where_that_error_is_caught(load):
    source = """
    def forward(self, x):
        steps = []
        for row in x:
            steps.append((row, -row))
        try:
            rows, others = zip(*steps)
        except ValueError:
            return x
        return torch.stack(rows + others)
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X), select=["separate-lists"], examples=8)
    assert "if steps_0 else ()" in refusal.value.report.diff


def test_generator_may_yield_a_pair_without_brackets(load):
    source = """
    def pairs(self, x):
        for row in x:
            yield row, row.sum()

    def forward(self, x):
        return sum(row * total for row, total in self.pairs(x))
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X), select=["plain-loops"], examples=8)
    assert "items.append((row, row.sum()))" in refusal.value.report.diff


def test_keys_of_a_submodule_are_not_taken_to_be_all(load):
    source = """
    class Cell(nn.Module):
        def forward(self, row):
            return {"rows": row, "sum": row.sum()}

    def forward(self, x):
        steps = []
        for row in x:
            steps.append(self.cell(row))
        return {key: torch.stack([each[key] for each in steps]) for key in steps[0]}
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *X, "cell=self.Cell()"), select=["separate-lists"], examples=8)
    assert not refusal.value.report.fixes
