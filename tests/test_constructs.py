"""Constructs in combination, each of which was once refused."""

import textwrap

import pytest
import torch
from support import job_for

import autofix

pytestmark = pytest.mark.breadth

BODIES = {
    "guard inside a branch": "if x.sum() > 0:\n    for _ in range(len(x) // 4):\n        x = self.linear(x)\nreturn x",
    "guard inside an elif": "if x.sum() > 0:\n    x = -x\nelif x[0, 1] >= x[0, 2]:\n"
    "    for _ in range(x.shape[0] // 4):\n        x = self.linear(x)\nreturn x",
    "break in a loop that the example skips": "for _ in range(x.shape[0] // 4):\n    for _ in range(3):\n"
    "        x = self.linear(x)\n        if x.size(0) == 7:\n            break\nreturn x",
    "list that a setting leaves empty": "y, extra = [], []\nfor row in x:\n    y.append(row * 2)\n"
    "    if self.training:\n        extra.append(row)\nreturn (torch.stack(y), *extra)",
    "either size needs padding": "if x.shape[0] % 2 == 1 or x.shape[1] % 2 == 1:\n"
    "    x = F.pad(x, (0, x.shape[1] % 2, 0, x.shape[0] % 2))\nreturn x",
    "list of numbers that may stay empty": "kept = []\nfor count in (x > 0).sum(1).tolist():\n    if count > 2:\n"
    "        kept.append(count)\nreturn torch.tensor(kept, dtype=torch.long)",
    "pairs of running totals": "ends = itertools.accumulate((x > 0).sum(1).tolist(), initial=1)\n"
    "return torch.tensor([end * start for start, end in itertools.pairwise(ends)])",
    "numpy quantiles": "low, high = np.percentile(x.numpy(), [25, 90])\n"
    "return x * float(np.ptp(x.numpy()) + high - low)",
    "index of an outer loop": "y = x.new_zeros(4)\nfor i in range(0, x.shape[0], 2):\n"
    "    for j in range(x.shape[0]):\n        y = y + x[j] * i\nreturn y",
    "index that starts as a number": "y, best = x.new_zeros(4), 0\nfor _ in range(x.shape[0]):\n"
    "    y = y + x[best]\n    best = (x @ y).argmin()\nreturn y",
    "state on self": "self.total = x.new_zeros(4)\nfor row in x:\n    self.total = self.total / 2 + row\n"
    "return self.total",
    "walrus in a test": "if (spare := x.shape[0] % 3) != 0:\n    x = F.pad(x, (0, 0, 0, 3 - spare))\nreturn x",
    "sorted by a key": "ranks = (x > 0).sum(1)\nreturn x[sorted(range(len(x)), key=lambda i: -ranks[i].item())]",
    "any and set": "counts = (x > 0).sum(1).tolist()\nreturn x * len(set(counts)) * any(k > 3 for k in counts)",
    "caught error": "try:\n    flip = bool(x.sum() < 0)\nexcept Exception:\n    flip = False\nreturn -x if flip else x",
    "dict assignment": "y = {'x': x}\nif x.sum() > 0:\n    y['y'] = x * 2\nelse:\n    y['y'] = x + 1\nreturn y",
    "flag inside a loop": "for _ in range(3):\n    if x.sum() < 0:\n        break\n    x = x - 0.3\nreturn x",
    "bounded growth": "steps = 0\nwhile x[-1].sum() > 0 and steps < 4:\n"
    "    x = torch.cat([x, x[-1:] - 0.2])\n    steps += 1\nreturn x",
    "elif after a static test": "if self.training:\n    x = -x\nelif x.sum() > 0:\n    x = x * 2\nreturn x",
    "assert inside a branch": "if x.sum() > 0:\n    x = -x\nelse:\n    assert not x.isnan().any()\nreturn x",
    "shapes compared": "return x if x.shape == (3, 4) else -x",
    "list as an index": "return x[[i for i in range(len(x)) if x[i, 0] > 0]]",
    "list that may stay empty": "y = []\nfor t in range(2, x.shape[0]):\n    y.append(x[t - 2] * 2)\n"
    "return torch.stack(y) if y else x[:0]",
    "slice written in a loop": "y = x.clone()\nfor start in range(0, x.shape[0], 2):\n"
    "    end = min(start + 2, x.shape[0])\n    y[start:end] = x[start:end] - x[:end].mean(0)\nreturn y",
    "row unpacked in a loop": "y = x.new_zeros(4)\nfor row in (x[:, :2] > 0).long():\n"
    "    low, high = row.tolist()\n    y = y + x[low : high + 2].sum(0)\nreturn y",
    "list of pairs": "spans = []\nfor start in range(0, x.shape[0], 2):\n    spans.append((start, start + 3))\n"
    "return torch.stack([x[start:end].sum(0) for start, end in spans])",
    "list extended by its last item": "ends = [0]\nfor row in x:\n"
    "    ends.extend(((row > 0).cumsum(0) + ends[-1]).tolist())\nreturn torch.tensor(ends)",
    "numpy scalar": "return x * np.ceil(np.log(len(x))).astype('int').item()",
    "next power of two": "return F.pad(x.T, (0, 2 ** math.ceil(math.log2(len(x))) - len(x)))",
    "write to an operand of hidden size": "y = x.clone()\nif x.shape[0] > 2:\n    y[2] = x[0] + 1\nreturn y",
    "defaultdict of mixed ranks": "log = collections.defaultdict(list)\nfor row in x:\n"
    "    for key, value in {'top': row.max(), 'out': self.linear(row)}.items():\n        log[key].append(value)\n"
    "return {key: torch.stack(values, dim=-1) for key, values in log.items()}",
    "list of dicts": "steps = []\nfor row in x:\n    steps.append({'twice': row * 2, 'top': row.max()})\n"
    "return torch.stack([step['twice'] for step in steps]), steps[-1]['top']",
    "closure with state": "total, seen = x.new_zeros(4), []\ndef add(row):\n    nonlocal total\n"
    "    total = total / 2 + row\n    seen.append(total)\nfor row in x:\n    add(row)\nreturn total, torch.stack(seen)",
}
REFUSED = {
    "one list under two places": (
        "outs = [[]] * 2\nfor row in x:\n    outs[0].append(row)\n    outs[1].append(-row)\n"
        "return torch.stack(outs[0])",
        "would differ",
    ),
    "keys that short inputs lack": (
        "log = {}\nfor t in range(2, x.shape[0]):\n    log.setdefault('row', []).append(x[0] * t)\nreturn x * len(log)",
        "would differ",
    ),
    "keys that rare values lack": (
        "log, h = collections.defaultdict(list), x.abs().sum(0) + 1\nwhile h.max() > 1:\n    h = h / 2\n"
        "    log['h'].append(h)\nreturn x * len(log)",
        "depend on whether the loop runs",
    ),
}


def job_with(load, body):
    return job_for(load, "def forward(self, x):\n" + textwrap.indent(body, "    "), "torch.randn(3, 4)", "({0: n},)")


def test_loop_whose_first_round_would_fail_may_run_none(load):
    source = "def forward(self, x):\n    y = [x[0]]\n    for t in range(1, x.shape[0]):\n        y.append(x[t] * t)\n"
    job = job_for(load, source + "    return torch.stack(y)", "torch.randn(6, 4)", "({0: n},)")
    program = autofix.report(autofix.repair(**job, examples=20)).exported_program.module()
    assert program(torch.ones(1, 4)).tolist() == [[1] * 4]
    assert program(torch.ones(3, 4))[:, 0].tolist() == [1, 1, 2]


def test_recursion_that_follows_a_size_is_refused_by_name(load):
    source = "def forward(self, x):\n    return x if x.shape[0] < 4 else self.forward(x[::2]) * 2"
    with pytest.raises(autofix.RepairError, match="calls itself"):
        autofix.repair(**job_for(load, source, "torch.randn(9, 4)", "({0: n},)"), examples=20)


def test_tiny_sizes_alone_leave_a_model_unchanged_unless_the_user_gives_one(load):
    source = "def forward(self, x):\n    return self.linear(x[::3]).T.contiguous()"
    job = job_for(load, source, "torch.randn(40, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    report = autofix.report(autofix.repair(**job, examples=40))
    assert report.verdict == "unchanged" and "falls to 1" in report.assumptions[0]
    report = autofix.report(autofix.repair(**job, examples=40, inputs=[((torch.ones(2, 4),), {})]))
    assert report.exported_program.module()(torch.ones(2, 4)).shape == (4, 1) and not report.assumptions


def test_padding_to_an_even_length_needs_no_branch(load):
    source = """
        def forward(self, x):
            if x.shape[0] % 2:
                x = F.pad(x, (0, 0, 0, 2 - x.shape[0] % 2))
            return x
    """
    (blocker,) = autofix.check(**job_for(load, source, "torch.randn(3, 4)", "({0: n},)"), examples=20)
    assert blocker.pattern == "needless-branch"


def test_operand_of_attention_per_segment_is_computed_once(load):
    source = """
        def forward(self, x, lengths):
            parts = self.linear(x)[None, None].split(lengths.tolist(), dim=2)
            return torch.cat([F.scaled_dot_product_attention(s, s, s) for s in parts], dim=2)
    """
    job = job_for(load, source, "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})")
    graph = autofix.report(autofix.repair(**job, examples=20)).exported_program.graph
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)) == 1


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_construct_is_repaired(load, body):
    job = job_with(load, body)
    program = autofix.report(autofix.repair(**job, examples=40)).exported_program.module()
    for x in (torch.full((3, 4), 0.5), -torch.ones(3, 4), torch.ones(2, 4), torch.arange(28.0).view(7, 4)):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.parametrize(("body", "reason"), REFUSED.values(), ids=REFUSED)
def test_table_that_a_buffer_cannot_hold_is_refused(load, body, reason):
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job_with(load, body), examples=40)
