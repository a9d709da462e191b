"""Loops that keep a number which may be None, or that ask whether their list is still empty."""

import pytest
import torch
from support import exported, job_for, verified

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
    "best row": """
        best = None
        for pair in torch.stack([ids, ids.flip(0)], 1):
            if pair[0] % 2 and (best is None or pair[1] > best[1]):
                best = pair
        return ids.new_zeros(2) if best is None else best
    """,
    "first row wins until a better one": """
        best = top = None
        for pair in torch.stack([ids, ids.flip(0)], 1):
            score = (pair[0] % 3 / 2).item()
            if top is None or score > top:
                best, top = pair, score
        return best
    """,
    "best pair": """
        best = None
        for pair in torch.stack([ids, ids.flip(0)], 1):
            if best is None or pair[0] % 3 > best[0]:
                best = (pair[0] % 3, pair)
        return best[1]
    """,
    "total of some rows": """
        total = None
        for pair in torch.stack([ids, ids.flip(0)], 1):
            if pair[0] % 2:
                total = pair if total is None else total + pair
        return ids.new_zeros(2) if total is None else total
    """,
    "sums of spans, or none": """
        sums, start = [], -1
        for place, token in enumerate(ids.tolist()):
            if token % 2 and start < 0:
                start = place
            if not token % 2 and start >= 0:
                sums.append(ids[start:place].sum())
                start = -1
        return torch.stack(sums) if sums else ids.new_zeros(0)
    """,
    "spaced places, of which there may be none": """
        last, kept = -9, []
        for place in (ids > 2).nonzero().flatten().tolist():
            if place - last >= 2:
                kept.append(place)
                last = place
        return ids[kept]
    """,
    "list that gets its last item after the loop": """
        sums, last = [], ids[0]
        for token in ids[ids > 2]:
            sums.append(last + token)
            last = token
        sums.append(last)
        return torch.stack(sums)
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
    for run in (fixed, verified(fixed)):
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


BEST = """
        best = None
        for step in (1, 2):
            moved = ids + step
            if moved.sum() % 5 < 2:
                best = moved
        return {}
"""


def test_program_raises_where_none_makes_the_original_raise(load):
    job = job_of(load, BEST.format("best * 2"))
    program = exported(autofix.repair(**job, examples=8), job)
    assert program(torch.tensor([2, 2, 2, 2, 2])).tolist() == [8] * 5
    with pytest.raises(RuntimeError):
        program(torch.tensor([2, 2, 2, 2, 0]))


def test_refusal_says_that_a_result_may_be_none(load):
    with pytest.raises(autofix.RepairError, match="may be None after one branch only"):
        autofix.repair(**job_of(load, BEST.format("best")), examples=8)
