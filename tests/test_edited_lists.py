"""Lists of numbers from a tensor that the model edits or searches, against Python on every short list."""

import itertools
import textwrap

import pytest
import torch
from support import job_for, verified

import autofix

NAN = float("nan")
EDITS = {
    "ends": "if ids[0] == 1:\n    ids = ids[1:]\nif ids and ids[-1] != 2:\n    ids.append(2)",
    "trailing": "while len(ids) > 1 and ids[-1] == 0:\n    ids.pop()",
    "leading": "while ids and ids[0] < 2:\n    ids.pop(0)",
    "padded": "ids = [each for each in ids if each != 0][:2]\nids += [7] * (2 - len(ids))",
    "special": "ids = [each for each in ids if each not in {0, 2}]",
    "filter": "ids = list(filter(lambda each: each != 1, ids))",
    "offsets": "ids.sort(reverse=True)\nids = [0, *itertools.accumulate(ids)]",
}
CHOICES = {
    "key": "max(range(len(scores)), key=lambda i: scores[i])",
    "method as key": "min(range(len(scores)), key=scores.__getitem__)",
    "bisect": "bisect.bisect([0.0, 0.0, 1.0], scores[0]) + 10 * bisect.bisect_left([0, 1], scores[0])",
    "index": "scores.index(max(scores))",
}


def assert_as_python(load, body, example, items):
    job = job_for(load, "def forward(self, x):\n" + textwrap.indent(body, "    "), example, "({0: n},)")
    fixed = autofix.repair(**job, examples=16)
    program = verified(fixed)
    for values in (each for length in (1, 2, 3) for each in itertools.product(items, repeat=length)):
        for run in (fixed, program):
            torch.testing.assert_close(run(torch.tensor(values)), job["mod"](torch.tensor(values)))


@pytest.mark.breadth
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edit_gives_the_same_ids(load, edit):
    body = f"ids = (x % 3).tolist()\n{edit}\nreturn torch.tensor(ids, dtype=torch.long)"
    assert_as_python(load, body, "torch.tensor([1, 0, 2, 1, 0])", (0, 1, 2))


@pytest.mark.breadth
@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_choice_has_pythons_ties_and_nan(load, choice):
    body = f"import bisect\nscores = x.tolist()\nreturn torch.ones(1) * {choice}"
    assert_as_python(load, body, "torch.randn(5)", (0.0, 1.0, NAN))
