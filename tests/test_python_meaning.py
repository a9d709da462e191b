"""Python and numpy on values that no sample holds: they skip what would raise, and their integers have no limit."""

import ast
import bisect
import math
import re
import textwrap
from unittest import mock

import numpy as np
import pytest
import torch
from support import exported, job_for, model_source, verified

import autofix
from autofix.analysis.reflection import may_read_by_name
from autofix.patterns.libraries.runtime_numbers import _float_range
from autofix.patterns.operators.runtime import _all_chunks
from autofix.patterns.sizes.runtime_arithmetic import _bisected
from autofix.rebuild.state import has_other_name
from autofix.running import suite

RARE = 91_337
WHOLE, POSITIVE, FLOATS = "torch.arange(100_000) % 4", "1 + torch.arange(100_000) % 3", "torch.arange(100_000) % 13 / 2"
HELPERS = """
def share(self, count):
    return 12 // count

def bucket(self, key):
    return (key * 31 + 7) % 101

def second(self, values):
    return values.numpy()[1]

def per(self, count):
    return 7 / count

def is_one(self, place):
    return self.small.index_select(0, place).sum() == 1
"""


@pytest.fixture(autouse=True)
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def job_with(load, body, usual, rare):
    """`values` are three usual ones on every drawn input, and `k` is the second as a number."""
    lines = ["values = self.table[ids]", *["k = values[1].item()"] * bool(re.search(r"\bk\b", body)), body]
    source = f"{HELPERS}\ndef forward(self, x, ids):\n" + textwrap.indent("\n".join(lines), "    ")
    layers = f"table=nn.Buffer(({usual}).index_fill(0, torch.tensor({RARE}), {rare})), gains=[0.1, 0.9, 0.3, 0.7]"
    layers += ", small=nn.Buffer(torch.arange(4.0))"
    shapes = "(None, {0: torch.export.Dim('n', min=2, max=16)})"
    return job_for(load, source, "torch.randn(5, 4), torch.tensor([4211, 17, 5])", shapes, layers)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


EXACT = {
    "list behind and": ("return x if k < 4 and self.gains[k] > 0.5 else -x", WHOLE, 9),
    "shift behind and": ("return x if k >= 0 and (5 >> k) & 1 else -x", WHOLE, -3),
    "power behind and": ("return x if k > 0 and k**-1.0 < 0.6 else -x", POSITIVE, 0),
    "any of map": ("return x if any(map(self.is_one, (values[:1], values[1:2]))) else -x", WHOLE, 777),
    "powers of 2 beside a float": (
        "return torch.tensor([min(0.01 * 2**v, 1e25) + 3.0 / (1 << v) for v in values.tolist()])",
        WHOLE,
        70,
    ),
    "power of 2 beside a float": ("return x * min(0.01 * 2**k, 1e25)", WHOLE, 70),
    "negative power of 2 beside a float": ("return x * float(2**k)", WHOLE, -3),
    "carried power of 2 beside a float": (
        "count, waits = 0, []\nfor v in torch.arange(k + 2):\n    count = count + 1 if v > 0 else 0\n"
        "    waits.append(min(0.01 * 2**count, 30.0))\nreturn torch.tensor(waits)",
        WHOLE,
        70,
    ),
    "isqrt": ("return x * (math.isqrt(values[1].item()) % 7)", WHOLE, 10**18 - 1),
    "large float": (
        "return x[: math.ceil(values[1])].sum(0) * min(int(values[1]), 3) + int(values[1]) % 7",
        FLOATS,
        1e30,
    ),
    "large floats": ("return torch.tensor([min(int(v), 3) for v in values.tolist()])", FLOATS, 1e30),
    "digits of large floats": ("return torch.tensor([int(v) % 7 for v in values.tolist()])", FLOATS, 1e30),
    "difference of large floats": ("return x * (int(values[1]) - int(values[1] / 2) > 9)", FLOATS, 1e30),
    "quotient of a large float": ("return x * (int(values[1]) // 2**20)", FLOATS, 1e20),
    "skipped shared division": (
        "return torch.tensor([v + 12 // k if v < k else 0 for v in values.tolist()])",
        POSITIVE,
        0,
    ),
    "integer that is divided by": ("return x / max(int(values[1]), 1e-6)", WHOLE, 2**60 + 1),
    "count beside a float": ("c = (values > 1).sum().item()\nreturn x * (max(c, 0.5) % 2) * int(values[0])", WHOLE, 9),
    "helper past int64": ("return torch.tensor([self.bucket(v) for v in values.tolist()])", WHOLE, 2**62 + 1),
    "skipped helper": ("return torch.tensor([self.share(v) if v > 1 else 0 for v in values.tolist()])", POSITIVE, 0),
    "sum of flags": (
        "return torch.tensor([int(v > 5) + (v > 6) * (v > 0) + round(v > 7) for v in values.tolist()])",
        WHOLE,
        9,
    ),
    "division in a chain": ("return torch.tensor([int(0 < v <= 4 // v) for v in values.tolist()])", POSITIVE, 0),
    "skipped shared divisor": ("return torch.tensor([v // k if v < k else 0 for v in values.tolist()])", POSITIVE, 0),
    "two targets": (
        "out = []\nfor v in values.tolist():\n    a, b = v, v + 1\n    if v > 5:\n        a = b = 2\n"
        "    out.append(a + b)\nreturn torch.tensor(out)",
        WHOLE,
        9,
    ),
    "value of an empty loop": (
        "out = []\nfor v in values.tolist():\n    out += [6 // v for _ in range(v)]\nreturn torch.tensor(out)",
        POSITIVE,
        0,
    ),
    "store of the same kind": (
        "out = [v // 2 for v in values.tolist()]\nout[1] += 1\nreturn torch.tensor(out)",
        WHOLE,
        9,
    ),
    "extreme behind and": (
        "few = values[(values <= values[0]) & (values[1] < 9)]\n"
        "return x if few.numel() > 0 and few.amax(0) > 1 else -x",
        WHOLE,
        9,
    ),
    "extreme behind and in a loop": (
        "for _ in range(values[0].item()):\n    few = values[(values > 0) & (values[1] < 9)]\n"
        "    if values[1] < 9 and few.min() > 1:\n        x = x * 2\nreturn x",
        POSITIVE,
        9,
    ),
    "no steps": ("return torch.linspace(0, 1, k), torch.hann_window(k)", POSITIVE, 0),
    "divisor from min": ("return (x / float(x[0, 0]) * (2 / min(values[1], 8))).tanh()", POSITIVE, 0),
    "float quotient": ("return x * (float(values[1]) // 2.2)", WHOLE, 11),
    "numpy scalar widens": (
        "v = values.numpy()\nflags = (v >= 0).astype(np.uint8)\n"
        "return torch.from_numpy((flags * v[1]).astype(np.float32) + (flags < v[1]))",
        WHOLE,
        256,
    ),
    "numpy ceil": ("return x * float(np.minimum(np.ceil(7 / values.numpy()[1]), 9.0))", POSITIVE, 0),
    "numpy by 0": (
        "a = ids.numpy() + 5\na //= values.numpy()\nreturn torch.from_numpy(a + np.mod(7, values.numpy()))",
        POSITIVE,
        0,
    ),
    "numpy range": ("return torch.tensor(np.arange(k, 9).sum() + np.arange(9, k, -2).sum())", WHOLE, 20),
    "numpy NaN": (
        "v = values[1:2].numpy()\nreturn torch.tensor(np.median(v[v < 9])), torch.from_numpy(np.sign(v))",
        FLOATS,
        "torch.nan",
    ),
    "numpy unpacked": (
        "v = values[:2].numpy() + 0\nlow, high = v\nhigh += high // 8\nreturn torch.from_numpy(v) + high + low",
        WHOLE,
        9,
    ),
    "numpy update wraps": (
        "v = values.numpy().astype(np.uint8)\nlevel = v[1]\nlevel += v[1]\nreturn x * int(level)",
        WHOLE,
        250,
    ),
    "numpy scalar returned": ("return (x * (7 / self.second(values))).tanh()", POSITIVE, 0),
    "no frequencies": ("return torch.fft.fftfreq(k), torch.fft.rfftfreq(k)", POSITIVE, 0),
    "list is a copy": (
        "out = [int(v) for v in values.tolist()]\nout[1] = out[1] % 8\nreturn torch.tensor(out) - values",
        WHOLE,
        9,
    ),
    "unpacked write": ("head, *rest = values.mul_(k // 9 + 1)\nreturn torch.stack(rest) - head", WHOLE, 9),
    "unpacked into itself": (
        "values = values // 9\nvalues, *rest = values[:, None] + x[:1, :2] * 0\nreturn torch.stack(rest) - values",
        WHOLE,
        9,
    ),
    "sum of a row in bytes": (
        "rows = values[:, None].expand(-1, 4)\nreturn torch.tensor([int(row.sum(dtype=torch.uint8)) for row in rows])",
        WHOLE,
        100,
    ),
    "search among NaN": (
        "ordered = np.sort(values.numpy())\n"
        "return [torch.from_numpy(np.searchsorted(ordered, values.numpy(), side=s)) for s in ('left', 'right')]",
        FLOATS,
        "math.nan",
    ),
    "percentile below infinity": ("return x * float(np.percentile(values.numpy(), 50))", FLOATS, "math.inf"),
    "whole quantile below infinity": ("return x * float(np.quantile(values[:2].numpy(), 0))", FLOATS, "math.inf"),
    "zipped batches of a selection": (
        "kept = x.flip(0)[torch.arange(5) > k - 9]\n"
        "return torch.cat([a + b for a, b in zip(x.split(2), kept.split(2))])",
        WHOLE,
        9,
    ),
    "negative repeat": (
        "rows = [torch.tensor([1.0] * (9 - v - k)) for v in values.tolist()]\nreturn pad_sequence(rows)",
        WHOLE,
        20,
    ),
    "range past its stop": ("return x * torch.tensor(range(k, 9)).sum() if ids[0] % 2 else x", WHOLE, 20),
    "broadcast behind and": (
        "high = values[(values > 8)]\nlow = values[(values < values[1] - 8)]\nmore = torch.cat([high, high, high])\n"
        "return x if (values > 8).sum() == 0 and (more - low).sum() + ids.sum() % 2 > 0 else -x",
        WHOLE,
        20,
    ),
    "length of a range past its stop": ("starts = range(9 - k)\nreturn x * len(starts)", WHOLE, 20),
    "items of a range past its stop": (
        "return torch.tensor([2 * i for i in range(9 - k)], dtype=torch.long)",
        WHOLE,
        20,
    ),
    "chunks of nothing": ("return pad_sequence(x[(values[1] < 9).expand(5)].split(2))", WHOLE, 9),
    "piece that is bound again": (
        "out = []\nfor part in torch.arange(k + 3).split(torch.stack([values[1], values[1] * 0 + 3]).tolist()):\n"
        "    part = part[:8]\n    out.append(len(part))\nreturn torch.tensor(out)",
        POSITIVE,
        9,
    ),
    "row that is bound again": (
        "out = []\nfor row in values[:, None]:\n    row = row.clamp(max=8)\n    out.append(int(row[0]))\n"
        "return torch.tensor(out)",
        WHOLE,
        9,
    ),
    "quotient past 2**53": ("return x if math.floor(k / 10**9) % 2 else -x", f"({WHOLE}) * 10**9", 17 * 10**17 - 1),
    "sum of floats": (
        "return x * math.ceil(sum(v / 100 for v in values[1].repeat(17 + len(ids)).tolist()))",
        f"({WHOLE}) * 100",
        5,
    ),
    "number over a vector": ("return torch.tensor([int(49 / v) for v in values.tolist()])", POSITIVE, 49),
    "number over an array": ("return torch.from_numpy((49 / values.numpy()).astype(np.int64))", POSITIVE, 49),
    "root that is cut": ("return torch.tensor([int(v ** (1 / 3)) for v in values.repeat(9).tolist()])", WHOLE, 125),
    "sum of bytes wraps": ("return sum(values.byte()[:, None].expand(-1, 2)).long()", POSITIVE, 255),
    "scalars of two dtypes": (
        "wide = self.small[2].double() * 50\nreturn torch.tensor([int(v * wide) for v in values])",
        FLOATS,
        0.29,
    ),
    "test after a break": (
        "while 12 // k < 99:\n    x, k = x / 2, k - 9\n    if k < 1:\n        break\nreturn x",
        f"8 * ({POSITIVE})",
        9,
    ),
    "skipped division beside a mask": (
        "x, chosen = x.clone(), (x[:, 0] > 0) & (values[1] > 0)\nif chosen.any():\n"
        "    x[chosen] = x[chosen] * (1 / k)\nreturn x",
        POSITIVE,
        0,
    ),
    "skipped extreme of another selection": (
        "x, chosen = x.clone(), (x[:, 0] > 0) & (values[1] > 0)\nif chosen.any():\n"
        "    x[chosen] = values[values <= 9 * values[1] - 1].max().float()\nreturn x",
        POSITIVE,
        0,
    ),
    "first iteration of none": (
        "kept, total = values[(values < 9) & (values[1] < 9)], 0\nfor i in range(len(kept)):\n"
        "    total = 0.5 * total + x[int(kept[i]), 0]\nreturn x + total",
        WHOLE,
        9,
    ),
}


@pytest.mark.breadth
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("body", "usual", "rare"), EXACT.values(), ids=EXACT)
def test_rare_value_gives_the_originals_result(load, body, usual, rare):
    job = job_with(load, body, usual, rare)
    fixed, args = autofix.repair(**job, examples=12), (job["args"][0], torch.tensor([17, RARE, 4]))
    assert not autofix.report(fixed).assumptions
    torch.testing.assert_close(verified(fixed)(*args), job["mod"](*args), equal_nan=True)


DOUBTED = {
    "division in an untaken helper": (
        "rows = [x]\nif k > 1:\n    rows.append(x * self.share(k))\nreturn torch.cat(rows)",
        POSITIVE,
        "12 // count",
    ),
    "extreme of an untaken selection": (
        "rows = [x]\nif k > 1:\n    rows.append(x * (values[values < 9] + 1).max())\nreturn torch.cat(rows)",
        POSITIVE,
        "`max` runs",
    ),
    "truncated round trip": ("return x * int(math.exp(math.log(k) * 0))", POSITIVE, "last bit of `math.log(k)`"),
    "truncated power of a logarithm": slow(
        "level = math.log2(k) * 0\nreturn x * int(2**level)", POSITIVE, "last bit of `math.log2(k)`"
    ),
    "logged quotient under a handler": slow(
        "try:\n    print(f'{7 / k:.2f}')\nexcept ZeroDivisionError:\n    x = -x\nreturn x",
        POSITIVE,
        "export drops this handler",
    ),
    "extreme of an untaken slice": slow(
        "rows, head = [x], values[:k]\nif k > 1:\n    rows.append(x * head.abs().max())\nreturn torch.cat(rows)",
        POSITIVE,
        "head.abs().max()",
    ),
    "carried beside a float": slow(
        "h = values[0].item()\nfor i in range(k):\n    h = h / 2\nreturn x * (h % 7)", WHOLE, "last digits"
    ),
    "untaken selection beside a fixed size": slow(
        "rows, few = [x[0]], x[0][(values[1] < 9).expand(4)]\nif k > 1:\n    rows.append(few + x[1])\n"
        "return torch.cat(rows)",
        POSITIVE,
        "`add` runs",
    ),
    "min with a float": ("return x * (min(int(values[1]), 4e18) % 7)", WHOLE, "last digits"),
    "branch with a float": slow("return x * ((k if k != 2 else 0.5) % 7)", WHOLE, "last digits"),
    "loop with a float": slow(
        "return torch.tensor([float(min(v, 4e18) % 7) for v in values.tolist()])",
        WHOLE,
        "last digits",
    ),
    "min of a tensor and a float": ("return x * math.ceil(50 * min(values[1] / 8, 0.6))", WHOLE, "in float32"),
    "numpy scalar passed on": ("return (x * self.per(values.numpy()[1])).tanh()", POSITIVE, "`per` gets"),
    "broadcast of untaken selections": (
        "rows = [x]\nif k > 1:\n    rows.append(x * (values[values > 8] - ids[values > 8]).sum())\n"
        "return torch.cat(rows)",
        POSITIVE,
        "`sub` runs",
    ),
    "write through min": (
        "left = values[1] * 0 + 9\nused = min(values[1] + 1, left)\nleft -= used\nreturn x * used * int(values[0])",
        WHOLE,
        "is written in place",
    ),
    "chunk": ("return torch.stack([part.sum() for part in torch.arange(k + 20).chunk(4)])", WHOLE, "fewer chunks"),
}


@pytest.mark.parametrize(("body", "usual", "doubt"), DOUBTED.values(), ids=DOUBTED)
def test_what_a_rare_value_would_break_is_inconclusive(load, body, usual, doubt):
    report = autofix.report(autofix.repair(**job_with(load, body, usual, 1), examples=12, allow_inconclusive=True))
    assert report.verdict == "inconclusive" and doubt in " ".join(report.notes)


@pytest.mark.breadth
@pytest.mark.parametrize(("step", "listed"), [("h = h * 3 + 1", 1), ("h *= 2", 1), ("h = (h * 3 + 1) % 97", 0)])
def test_carried_integer_that_is_multiplied_is_assumed_to_fit(load, step, listed):
    job = job_with(load, f"h = 1\nfor _ in range(k):\n    {step}\nreturn x * (h % 7)", WHOLE, 1)
    assert autofix.report(autofix.repair(**job, examples=12)).assumptions == ["`h` stays within int64"] * listed


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("body", "assumed"),
    [
        ("sums = [0] + list(itertools.accumulate(values.tolist()))", True),
        ("sums = values.tolist()\nsums = [0] + list(itertools.accumulate(sums))", True),
        ("sums = list(itertools.accumulate(values.tolist()))", True),
        ("sums = list(itertools.accumulate(values.int().tolist()))", False),
    ],
)
def test_running_sums_that_may_pass_int64_are_checked(load, body, assumed):
    job = job_with(load, f"{body}\nreturn torch.tensor(sums, dtype=torch.float64)", WHOLE, 2**62)
    fixed = autofix.repair(**job, examples=12)
    assert any("stays within int64" in each for each in autofix.report(fixed).assumptions) == assumed
    if assumed:
        with pytest.raises(RuntimeError):
            exported(fixed, job)(job["args"][0], torch.tensor([RARE] * 3))


@pytest.mark.breadth
def test_pieces_that_zip_may_leave_out_are_an_assumption(load):
    body = "gains = values.new_ones(5)[torch.arange(5) > k - 9]\n"
    body += "pieces = x.split(values.new_ones(x.shape[0]).tolist())\n"
    body += "return torch.stack([piece.sum(0) * gain for piece, gain in zip(pieces, gains)])"
    job = job_with(load, body, WHOLE, 9) | {"dynamic_shapes": None}
    fixed = autofix.repair(**job, examples=12)
    assert any("leaves out no piece" in each for each in autofix.report(fixed).assumptions)


@pytest.mark.breadth
def test_extreme_by_a_key_is_not_taken_for_a_plain_one(load):
    job = job_with(load, "return torch.tensor([max(v, 0, key=abs) for v in values.tolist()])", WHOLE, -3)
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job, examples=12, select=["length-loop", "list-summary"])


@pytest.mark.breadth
def test_closure_sees_a_tensor_grow(load):
    body = "track = x[:1]\nlast = lambda: torch.where(values[1] > 8, track[-1], 0)\n"
    body += "for v in values:\n    track = torch.cat([track, (last() + v)[None]])\nreturn track"
    job = job_with(load, body, WHOLE, 9)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, examples=12, select=["plain-lists"])
    assert not refusal.value.report.fixes


@pytest.mark.breadth
def test_quotient_by_a_size_that_is_seldom_negative_rounds_up(load):
    source = """
        def forward(self, x, y):
            steps = math.ceil(x.shape[0] / (2 * ((x.shape[0] * 131 + y.shape[0] * 71) % 4093) - 3))
            return x.sum() * steps if (x.shape[0] / 4).is_integer() else y.sum() + steps
    """
    job = job_for(load, source, "torch.randn(9), torch.randn(7)", "({0: n}, {0: m})")
    rows, others = next((a, b) for a in range(2, 65) for b in range(2, 65) if (a * 131 + b * 71) % 4093 < 2)
    fixed, args = autofix.repair(**job, examples=12), (torch.ones(rows), torch.ones(others))
    torch.testing.assert_close(verified(fixed)(*args), job["mod"](*args))


@pytest.mark.parametrize("right", [False, True])
def test_bisection_compares_integers_and_floats_exactly(right):
    table = [-math.inf, -(2**70), -2.5, 3, 3.0, 2**60 - 1, 2.0**60, 2**60 + 1, 2**63, math.inf]
    numbers = [-(2**63), -3, -2, 3, 2**60 - 1, 2**60, 2**60 + 1, 2**63 - 1, -2.5, 2.0**60, math.inf, math.nan]
    search = bisect.bisect_right if right else bisect.bisect_left
    assert [_bisected(table, each, right) for each in numbers] == [search(table, each) for each in numbers]


FEW = "one = values[1:2].float()\nfew = one[one < 9]\n"
IN_ONNX = {
    "negative quotient": ("return x + (k + 9 - 2 * k) // 4", 14),
    "mean of nothing": (f"{FEW}return x * few.mean()", 9),
    "spread of nothing": (f"{FEW}return x * torch.std(few, 0, correction=0)", 9),
    "any of nothing": (f"{FEW}return x * (few > 1).any()", 9),
}


@pytest.mark.breadth
def test_mean_loss_of_a_selection_is_inconclusive_in_onnx(load):
    pytest.importorskip("onnxruntime")
    job = job_with(load, f"{FEW}return F.mse_loss(few, few * 2)", WHOLE, 9)
    report = autofix.report(autofix.repair(**job, examples=12, target="onnx", allow_inconclusive=True))
    assert report.verdict == "inconclusive" and "`mse_loss` of an empty tensor" in " ".join(report.notes)


@pytest.mark.breadth
def test_negative_quotient_of_sizes_rounds_down_in_onnx(load):
    pytest.importorskip("onnxruntime")
    job = job_for(load, "def forward(self, x):\n    return x + (40 - x.shape[0]) // 3", "torch.zeros(5)", "({0: n},)")
    fixed = autofix.repair(**job, examples=12, target="onnx")
    program = torch.onnx.export(fixed, job["args"], dynamic_shapes=job["dynamic_shapes"], verbose=False)
    assert program(torch.zeros(44))[0].tolist() == [-2] * 44


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "rare"), IN_ONNX.values(), ids=IN_ONNX)
def test_rare_value_gives_the_originals_result_in_onnx(load, body, rare):
    pytest.importorskip("onnxruntime")
    job = job_with(load, body, WHOLE, rare)
    fixed, args = autofix.repair(**job, examples=12, target="onnx"), (job["args"][0], torch.tensor([17, RARE, 4]))
    (result,) = torch.onnx.export(fixed, job["args"], verbose=False)(*args)
    torch.testing.assert_close(result, job["mod"](*args), equal_nan=True)


def test_what_one_branch_asserts_is_not_assumed_for_the_other(load):
    body = "kept = values[values < 9]\nif x.sum() > 0:\n    assert kept.shape[0] >= 1\n    x = -x\nreturn x"
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job_with(load, body, WHOLE, 9), examples=12, select=["branch-to-cond", "size-check"])


HEAD = """
class Head(nn.Module):
    def forward(self, x):
        assert {test}
        return x * 2
"""


@pytest.mark.parametrize(
    ("test", "verdict"), [("not (x[1:] > x[:-1]).all()", "inconclusive"), slow("x.dim() == 1", "verified")]
)
def test_assert_on_values_in_a_submodule_that_is_not_picked_is_a_doubt(load, test, verdict):
    methods = "def forward(self, x, task):\n    return self.heads[task](x)"
    model = load(model_source(methods, "heads=nn.ModuleList([nn.Tanh(), Head()])") + HEAD.format(test=test)).Model()
    options = {"examples": 12, "allow_inconclusive": True, "select": ["module-by-index", "raise-to-check"]}
    fixed = autofix.repair(model.eval(), (torch.randn(64), torch.tensor(0)), **options)
    assert autofix.report(fixed).verdict == verdict


def test_list_that_is_read_under_another_name_is_no_statistic(load):
    source = """
        def forward(self, x):
            if (x[1:] > x[:-1]).all():
                self.alarms.append(1)
            return x / (1 + sum(self.history[-1:]))
    """
    job = job_for(load, source, "torch.randn(64)", layers="**dict.fromkeys(('alarms', 'history'), [])")
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job, examples=12, select=["eager-only-output"])


def test_counter_that_is_read_by_a_computed_name_is_state(load):
    source = """
        def forward(self, x):
            damping = 1 + sum(getattr(self, f"{side}_runs") for side in ("rising",))
            self.rising_runs += int((x[1:] > x[:-1]).all())
            return x / damping
    """
    job, ramp = job_for(load, source, "torch.randn(64)", layers="rising_runs=0"), torch.arange(64.0)
    program = exported(autofix.repair(**job, examples=12), job)
    torch.testing.assert_close([program(ramp) for _ in range(3)], [ramp, ramp / 2, ramp / 3])


@pytest.mark.parametrize(
    ("code", "own", "other"),
    [
        ("getattr(a, b + '_runs')", True, True),
        ("getattr(self, f'head_{b}')", False, False),
        ("vars(self)", True, False),
    ],
)
def test_computed_name_may_reach_an_attribute(code, own, other):
    assert [may_read_by_name(ast.parse(code), "rising_runs", is_own) for is_own in (True, False)] == [own, other]


def test_view_is_another_name_for_a_tensor():
    model = torch.nn.Module()
    model.counts, model.own = torch.zeros(3), torch.zeros(3)
    model.first = model.counts[:1]
    assert has_other_name(model, "counts") and not has_other_name(model, "own")


@pytest.mark.parametrize("ends", [(0.3, 900, 0.1), (5.5, 2, 0.5), (7, -3.5, -0.7), (1e6, 1e6 + 9, 0.3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_range_of_floats_has_numpys_bits(ends, dtype):
    assert _float_range(*ends, getattr(torch, dtype)).tolist() == np.arange(*ends, dtype=dtype).tolist()


def test_chunks_count_as_complete_only_at_sizes_that_give_them_all():
    for size in range(40):
        with mock.patch("torch.compiler.is_exporting", return_value=True):
            if size > 16 or size % 5 == 0:
                assert len(_all_chunks(torch.ones(size), 5)) == len(torch.ones(size).chunk(5))
            else:
                pytest.raises(NotImplementedError, _all_chunks, torch.ones(size), 5)


def test_count_of_zero_gives_way_to_its_default(load):
    job = job_for(load, "def forward(self, x):\n    return x / (int((x > 0).sum()) or 4)", "torch.randn(3)")
    program = exported(autofix.repair(**job, examples=12), job)
    assert program(torch.tensor([2.0, 4, -8])).tolist() == [1, 2, -4]
    assert program(torch.tensor([0.0, -4, -8])).tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("write", "want"),
    [("y[i] = 0.0", [[1, 2], [0, 0]]), ("y[i, j] += 1.0", [[1, 2], [3, 5]]), ("y[i - 2] = y[0]", [[1, 2], [1, 2]])],
)
def test_write_at_an_index_that_is_a_scalar_tensor(load, write, want):
    body = f"y, i, j = x.clone(), x[:, 0].argmax(), x[0].argmax()\n    {write}\n    return y"
    job = job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(5, 2)", "({0: n},)")
    program = exported(autofix.repair(**job, examples=8), job)
    assert program(torch.tensor([[1.0, 2], [3, 4]])).tolist() == want


SEARCHES = {
    "count and in": ("return torch.tensor([ids.count(2), ids.count(258), 258 in ids, 7 not in ids])", [3, 0, 0, 1]),
    "index": ("return x[: ids.index(0) if 0 in ids else 1]", [2, 2]),
    "runs": ("return torch.tensor([k for k, _ in itertools.groupby(ids) if k != 0], dtype=torch.long)", [2, 2, 1]),
    "distinct": ("return torch.tensor(sorted(set(ids)))", [0, 1, 2]),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("line", "want"), SEARCHES.values(), ids=SEARCHES)
def test_search_in_a_list_of_narrow_ids(load, line, want):
    source = f"def forward(self, x):\n    ids = x.tolist()\n    {line}"
    job = job_for(load, source, "torch.tensor([3, 0, 2, 1], dtype=torch.uint8)", "({0: n},)")
    program = exported(autofix.repair(**job, examples=12), job)
    assert program(torch.tensor([2, 2, 0, 2, 1, 0], dtype=torch.uint8)).tolist() == want


@pytest.mark.breadth
def test_run_that_a_comprehension_reads_is_not_dropped(load):
    source = """
    def forward(self, x):
        run = [0]
        return torch.tensor([len(list(run)) if k == 12345 else 0 for k, run in itertools.groupby((x * x * x).tolist())])
    """
    job = job_for(load, source, "torch.tensor([3, 0, 2, 1])", "({0: n},)")
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, examples=12)
    assert "list-search" not in [each.pattern for each in refusal.value.report.fixes]


@pytest.mark.breadth
def test_handler_of_a_missing_item_is_not_dropped(load):
    source = """
    def forward(self, x):
        try:
            return x + (x > 1e9).long().tolist().index(0)
        except ValueError:
            return x
    """
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job_for(load, source, "torch.randn(5)", "({0: n},)"), examples=12)


@pytest.mark.breadth
def test_list_of_ids_becomes_a_tensor_inside_a_branch(load):
    source = """
    def forward(self, x):
        if x.sum() > 0:
            x = x * torch.tensor([k + 1 for k in x.argmax(1).tolist()])[:, None]
        return x
    """
    job = job_for(load, source, "torch.randn(5, 2)", "({0: n},)")
    fixed = autofix.repair(**job, examples=12, ignore=["loop-to-while", "loop-to-scan", "branch-to-select"])
    assert exported(fixed, job)(torch.tensor([[1.0, 2], [4, 3]])).tolist() == [[2, 4], [4, 3]]
