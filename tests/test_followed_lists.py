"""Lists that a fix reads from their tensor, on an id that no drawn input holds."""

import textwrap

import pytest
import torch
from support import exported, job_for

import autofix
from autofix.running import suite

RARE = 91_337
FOLD = """
def fold(self, ids):
    for place in range(len(ids)):
        ids[place] %= 4

def same(self, ids):
    return ids
"""
DYNAMIC = "({0: torch.export.Dim('n', min=2, max=16)},)"


@pytest.fixture(autouse=True)
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def job_with(load, body, shapes):
    """`labels` are below 4 on every drawn input, and 9 for the rare id."""
    source = f"{FOLD}\ndef forward(self, keys):\n" + textwrap.indent(f"labels = self.table[keys]\n{body}", "    ")
    layers = f"table=nn.Buffer((torch.arange(100_000) % 4).index_fill(0, torch.tensor({RARE}), 9))"
    return job_for(load, source, "torch.tensor([4211, 17, 6])", shapes, layers)


def assert_as_original(fixed, job):
    program = exported(fixed, job)
    for keys in ([RARE, 17, 4], [RARE, RARE, RARE], [6, 3, RARE]):
        for run in (fixed, program):
            torch.testing.assert_close(run(torch.tensor(keys)), job["mod"](torch.tensor(keys)))


EXACT = {
    "fallback reads the old list": (
        "ids = labels.tolist()\nids = [i for i in ids if i < 4] or ids[:1]\nreturn torch.tensor(ids, dtype=torch.long)"
    ),
    "key that may be a float": "return keys * max(labels.tolist(), key=lambda i: 2.5 if i > 5 else i % 3)",
    "bytes that no input reads": (
        "levels = (labels * 20).byte()\n"
        "return keys * sum(4 * level if i > 3 else i for i, level in zip(labels.tolist(), levels.tolist()))"
    ),
    "column that no input reads": (
        "rows = torch.stack([labels // 4, labels], 1) * 0.75\n"
        "return keys * sum(row[1] if row[0] else 0.0 for row in rows.tolist()[1:])"
    ),
    "name after a star": "*_, last = [x.tolist() for x in (keys, labels, labels % 4)]\nreturn keys * sum(last)",
    "rows in a shorter zip": (
        "spans, kept = torch.stack([keys, labels], 1), labels[labels // 4 == 0]\n"
        "return keys * sum(span[1] * i for span, i in zip(spans.tolist(), kept.tolist()))"
    ),
    "tensor bound again in a loop": (
        "ids = labels.tolist()\nfor _ in range(2):\n    keys = keys * max(ids)\n    labels = labels % 4\nreturn keys"
    ),
    "tensor hidden by a comprehension": (
        "ids = labels.tolist()\nreturn sum(labels * max(ids) for labels in (labels % 4, labels))"
    ),
    "repeated less than once": "rows = [keys] * (4 - labels[0].item())\nreturn keys * len(rows)",
    "any of bytes": "return keys if not any((labels // 4).byte()) else -keys",
    "flags as an index": "return keys[[i < 4 for i in labels.tolist()]]",
    "bytes as an index": "codes = (labels % 2).byte()\nreturn keys[codes.tolist()]",
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_rare_id_gives_the_originals_result(load, body):
    job = job_with(load, body, DYNAMIC)
    assert_as_original(autofix.repair(**job, examples=8), job)


CHANGED = {
    "by a helper": "ids = labels.tolist()\nself.fold(ids)\nreturn keys * ids.count(1)",
    "in a container": "ids = labels.tolist()\nfor each in (ids,):\n    each[0] %= 4\nreturn keys * ids.count(1)",
    "in an object": (
        "import types\nids = labels.tolist()\nbox = types.SimpleNamespace(ids=ids)\nbox.ids[0] %= 4\n"
        "return keys * ids.count(1)"
    ),
    "under a returned name": "ids = labels.tolist()\nsame = self.same(ids)\nsame[0] %= 4\nreturn keys * ids.count(1)",
    "by a closure": "ids = labels.tolist()\ndef fold():\n    ids[0] %= 4\nfold()\nreturn keys * ids.count(1)",
    "once it is built": "ids = [i if i != 2 else 0 for i in labels.tolist()]\nself.fold(ids)\nreturn keys * sum(ids)",
    "hidden by a comprehension": "ids = labels.tolist()\nreturn keys * sum([ids.count(9) for ids in (ids[:1],)])",
    "spent": "flags = (i // 4 for i in labels.tolist())\nreturn keys * any(flags) + keys * any(flags)",
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", CHANGED.values(), ids=CHANGED)
def test_changed_list_is_not_read_from_its_tensor(load, body):
    job = job_with(load, body, "None")
    try:
        fixed = autofix.repair(**job, examples=8)
    except autofix.RepairError:
        return
    assert_as_original(fixed, job)
