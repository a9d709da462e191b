"""Sets, counters and dicts of ids, on ids that a set holds in neither sorted nor first-seen order."""

import textwrap

import pytest
import torch
from support import exported, job_for

import autofix

IDS = [[17, 8, 1, 8, 17], [3], [0, 0], [9, -1, 19, -1, 2, 19, 2]]


def job_of(load, body):
    source = "def forward(self, ids):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return job_for(load, source, "torch.tensor([1, 1, 2, 7, 4])", "({0: n},)", "special=[0, 8]")


def slow(body):
    return pytest.param(body, marks=pytest.mark.breadth)


REPAIRED = {
    "first of the most common": "return ids * collections.Counter(ids.tolist()).most_common(1)[0][0]",
    "difference": "return torch.tensor(sorted(set(ids.tolist()) - set(self.special)), dtype=torch.long)",
    "rarest": slow("tokens = ids.tolist()\nreturn ids * min(tokens, key=tokens.count)"),
    "keys in order": slow("return torch.tensor(list(dict.fromkeys(ids.tolist())))"),
    "named counter": slow("""
        counts = collections.Counter(ids.tolist())
        top = torch.tensor([token * 100 + count for token, count in counts.most_common(2)])
        return top, ids * max(counts, key=counts.get) + counts[8] * len(counts) + max(counts.values())
    """),
    "seen": slow("""
        seen, kept = set(), []
        for token in ids.tolist():
            if token == 0 or token in seen:
                continue
            seen.add(token)
            kept.append(token)
        return torch.tensor(kept, dtype=torch.long)
    """),
    "overlap": slow("""
        first, second = set(ids.tolist()), set((ids % 3).tolist())
        return ids * len(first & second) + len(first.union(second))
    """),
    "penalty": slow("""
        logits = torch.arange(20.0)
        for token in set(ids.tolist()):
            logits[token] = logits[token] / 2 + 1
        return logits
    """),
    "classes": slow("""
        out, total = torch.zeros_like(ids), 0
        for label in set(ids.tolist()):
            mask = ids == label
            out[mask] = mask.sum() + label
            total += mask.sum()
        return out + total
    """),
    "second name": slow("used = set(ids.tolist())\nsame = used\nreturn ids * len(same - {8}) + (1 if same else 0)"),
    "banned": slow("logits = torch.arange(20.0)\nlogits[list(set(ids.tolist()))] = -1.0\nreturn logits"),
}


@pytest.mark.parametrize("body", REPAIRED.values(), ids=REPAIRED)
def test_repair_keeps_the_value(load, body):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    for run in (fixed, exported(fixed, job)):
        for ids in map(torch.tensor, IDS):
            torch.testing.assert_close(run(ids), job["mod"](ids))


ORDERED = {
    "break": ("out[token] += 1\nbreak", "may end early"),
    "last item": ("out = out * 0 + token", "`out` passes from one iteration"),
    "append": ("rows.append(token)", "may change something"),
    "neighbour": ("out[token] = out[token - 1] + 1", "two ids may meet"),
    "negative id": ("out[token] = token", "two ids may meet"),
    "shared entry": ("out[token % 2] *= 2", "two ids may meet"),
    "view": ("out[token] += half.sum()", "two ids may meet"),
    "growing masks": ("out[places <= token] = token", "two ids may meet"),
}


@pytest.mark.parametrize(("body", "reason"), ORDERED.values(), ids=ORDERED)
def test_loop_over_a_set_is_declined_if_its_order_may_show(load, body, reason):
    start = "rows, places = [], torch.arange(20)\nout = torch.ones(20)\n" + "half = out[:10]\n" * ("half" in body)
    job = job_of(load, f"{start}for token in set(ids.tolist()):\n{textwrap.indent(body, '    ')}\nreturn out")
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job, select=["id-sets"], examples=8)


@pytest.mark.parametrize("change", ["seen.clear()", "token = token + 1"])
def test_loop_that_forgets_what_it_has_seen_is_refused(load, change):
    body = f"""
        seen, total = set(), ids * 0
        for token in ids.tolist():
            if token not in seen:
                seen.add(token)
                total = total + token
                if token == 91337:
                    {change}
        return total
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["counted-ids"], examples=8)
    assert not refusal.value.report.fixes


SHOWN = {
    "second name": "used = set(ids.tolist())\nsame = used\nreturn ids * list(same)[0]",
    "within another set": slow("used = set(ids.tolist())\nreturn ids * max(set((ids + list(used)[0]).tolist()))"),
}


@pytest.mark.parametrize("body", SHOWN.values(), ids=SHOWN)
def test_order_of_a_set_is_followed_to_each_use(load, body):
    with pytest.raises(autofix.RepairError, match="its open order may show"):
        autofix.repair(**job_of(load, body), select=["id-sets"], examples=8)


HALVES = ["len(collections.Counter(keys))", slow("max(set([key + 1 for key in keys]))")]


@pytest.mark.parametrize("use", HALVES)
def test_list_that_may_hold_a_float_is_not_taken_for_ids(load, use):
    body = f"keys = [k if k * k % 99991 != 87165 else k / 2 for k in ids.tolist()]\nreturn ids * {use}"
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["counted-ids", "id-sets"], examples=8)
    assert not refusal.value.report.fixes
