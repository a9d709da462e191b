"""Loops that keep a number which may be None, or that ask whether their list is still empty."""

import pytest
import torch
from support import exported, job_for

import autofix

BODIES = {
    "spans": """
        spans, start = [], None
        for place, token in enumerate(ids.tolist()):
            if token % 2 and start is None:
                start = place
            elif not token % 2 and start is not None:
                spans.append((start, place))
                start = None
        return torch.tensor(spans, dtype=torch.long).reshape(-1, 2)
    """,
    "best float": """
        best = None
        for value in (ids % 9 - 5.5).tolist():
            if best is None or value > best:
                best = value
        return ids if best is None else ids * int(best * 2)
    """,
    "end of a slice": """
        end = None
        for place, token in enumerate(ids.tolist()):
            if token == 2:
                end = place
                break
        return ids[:end].sum()
    """,
    "next on a named list": """
        tokens = ids.tolist()
        return ids[: next((place for place, token in enumerate(tokens) if token == 2), len(tokens))].sum()
    """,
    "list that may be empty": """
        kept = []
        for token in ids.tolist():
            if not kept or kept[-1] != token:
                kept.append(token)
        return torch.tensor(kept)
    """,
}
# A first place and a first token of 0 must not pass for None.
IDS = [[0], [2], [1, 2], [0, 0, 3, 3, 2, 5, 4], [1, 3, 5], [2, 1, 1, 0]]


def job_of(load, body):
    return job_for(load, f"    def forward(self, ids):{body}", "torch.tensor([1, 1, 2, 7, 4])", "({0: n},)")


@pytest.mark.breadth
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_repair_keeps_the_value(load, body):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    for run in (fixed, exported(fixed, job)):
        for ids in map(torch.tensor, IDS):
            torch.testing.assert_close(run(ids), job["mod"](ids))


def test_flag_is_not_set_below_an_if_on_one_line(load):
    body = """
        last = None
        for token in ids.tolist():
            if token == 2: last = token
        return ids if last is None else ids * last
    """
    with pytest.raises(autofix.RepairError, match="optional-number: .* shares its line"):
        autofix.repair(**job_of(load, body), select=["optional-number"], examples=8)
