"""Integers, floats and narrow dtypes stay what they are, also where only a rare value tells them apart."""

import math
import textwrap
from unittest import mock

import pytest
import torch
from support import exported, job_for, verified

import autofix
from autofix.patterns.operators import runtime
from autofix.running import suite

RARE = 91_337
WHOLE, FLOATS = "torch.arange(100_000) % 4", "1.5 + torch.arange(100_000) % 5"


@pytest.fixture(autouse=True)
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def job_with(load, body, usual, rare):
    """`values` are usual ones on every drawn input."""
    source = "def forward(self, ids):\n" + textwrap.indent(f"values = self.table[ids]\n{body}", "    ")
    layers = f"table=nn.Buffer(({usual}).index_fill(0, torch.tensor({RARE}), {rare})), speed=0.7, missing=99_999"
    return job_for(load, source, "torch.tensor([4211, 17, 5])", "({0: torch.export.Dim('n', min=2, max=16)},)", layers)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


HALVED = "weights = [0.5 if v > 9 else 1 for v in values.tolist()]\n"
EXACT = {
    "floor of a large integer tensor": slow("return ids + math.floor(values.max()) % 5", WHOLE, 2**58 + 1),
    "ceiling of each large integer tensor": slow(
        "return torch.tensor([math.ceil(v) % 5 for v in values])", WHOLE, 2**58 + 1
    ),
    "setting that no input read": (
        "return torch.tensor([int(v * self.speed) if v > 9 else v for v in values.tolist()])",
        WHOLE,
        90,
    ),
    "setting under an if": slow(
        "sizes = []\nfor v in values.tolist():\n    if v > 9:\n        v *= 1 - self.speed\n"
        "    sizes.append(math.ceil(v))\nreturn torch.tensor(sizes)",
        "(torch.arange(100_000) % 4).to(torch.uint8)",
        10,
    ),
    "float among integers": (f"{HALVED}return values.float() * torch.tensor(weights) / sum(weights)", WHOLE, 90),
    "rounded float among integers": slow(
        "return torch.tensor([math.ceil(7.5 if v > 9 else 1) for v in values.tolist()], dtype=torch.int32)", WHOLE, 90
    ),
    "NaN in second place": ("return torch.tensor([float(max(0, v)) for v in values])", FLOATS, "math.nan"),
    "sum of bytes": ("return sum(v + 1 for v in values).float()", f"({WHOLE}).to(torch.uint8)", 254),
    "numpy's round": ("return ids * round(values.numpy()[1], 2)", f"({FLOATS}).double()", 2.675),
    "chained comparison": slow("return ids if 0.1 <= values.numpy()[1] <= 0.3 else -ids", FLOATS, 0.3),
    "numpy's scalar among numbers": slow("return ids * float(values.numpy()[1] in (0.1, 0.3))", FLOATS, 0.3),
    "constant past the dtype": slow(
        "return torch.from_numpy(values.numpy() != self.missing)", f"({WHOLE}).short()", 99_999 - 2**17
    ),
    "ravel of a column": (
        "pairs = torch.stack([values, values], 1).numpy()\nfirst = pairs[:, 0].ravel()\nfirst[first > 9] = 0\n"
        "return torch.from_numpy(pairs)",
        FLOATS,
        90,
    ),
    "ravel of a copy": slow(
        "pairs = torch.stack([values, values], 1).numpy().T.copy()\nflat = pairs.ravel()\nflat[flat > 9] = 0\n"
        "return torch.from_numpy(pairs)",
        FLOATS,
        90,
    ),
}


@pytest.mark.parametrize(("body", "usual", "rare"), EXACT.values(), ids=EXACT)
def test_rare_value_keeps_its_kind(load, body, usual, rare):
    job, ids = job_with(load, body, usual, rare), torch.tensor([17, RARE, 4])
    program = verified(autofix.repair(**job, examples=12))
    torch.testing.assert_close(program(ids), job["mod"](ids), equal_nan=True)


DOUBTED = {
    "logarithm that is cut": ("return torch.from_numpy(np.floor(np.log10(values.numpy())))", "last bit"),
    "power that is cast": slow(
        "roots = values.numpy() ** (1 / 3)\nreturn torch.from_numpy(roots.astype(np.int64))", "last bit"
    ),
    "sum of numpy's scalars": slow("a = values.numpy()\nreturn ids * int(sum([a[0], a[1]]) * 100)", "numpy's scalars"),
    "pow of numpy's scalars": slow("return ids * float(pow(values.numpy()[0], 3))", "numpy's scalars"),
    "divmod of numpy's scalars": slow("return ids * float(divmod(values.numpy()[0], 0.5)[0])", "numpy's scalars"),
    "dtype that an item decides": slow(f"{HALVED}return torch.tensor(weights).cumsum(0).float()", "give it a dtype"),
}


@pytest.mark.parametrize(("body", "doubt"), DOUBTED.values(), ids=DOUBTED)
def test_what_a_rare_value_would_round_otherwise_is_inconclusive(load, body, doubt):
    options = {
        "examples": 12,
        "allow_inconclusive": True,
        "select": ["numpy-to-torch", "length-loop", "python-numbers"],
    }
    report = autofix.report(autofix.repair(**job_with(load, body, FLOATS, 1), **options))
    assert report.verdict == "inconclusive" and doubt in " ".join(report.notes)


@pytest.mark.breadth
def test_choice_between_a_tensor_and_a_number_is_not_vectorised_on_the_way_to_an_integer(load):
    job = job_with(load, "return torch.tensor([math.ceil(min(v, 9.6) * 5) for v in values])", FLOATS, 90)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, examples=12, select=["length-loop"])
    assert "is computed in float64 from `9.6`" in refusal.value.report.declined["length-loop"]


@pytest.mark.breadth
def test_quotient_of_a_number_that_may_be_a_float_is_not_made_whole(load):
    code = """
    def forward(self, x):
        step = 2.5 if self.training else 2
        count = math.ceil(x.shape[0] / step)
        return x * count if count > 1 else -x
    """
    repaired = autofix.repair(**job_for(load, code, "torch.ones(5)", "({0: n},)"), examples=12)
    assert repaired.train()(torch.ones(3)).tolist() == [2, 2, 2]


def test_numbers_read_from_a_tensor_take_no_gradient_along(load):
    code = "def forward(self, x):\n    return x * torch.tensor([value / 2 for value in x.tolist()])"
    repaired = autofix.repair(**job_for(load, code, "torch.randn(5)", "({0: n},)"), examples=12)
    x = torch.tensor([2.0, 6.0], requires_grad=True)
    assert torch.autograd.grad(repaired(x).sum(), x)[0].tolist() == [1, 3]


def test_stable_argsort_keeps_the_order_of_ties(load):
    code = "def forward(self, x):\n    return torch.from_numpy(np.argsort(x.numpy(), kind='stable'))"
    job = job_for(load, code, "torch.randn(5)", "({0: n},)")
    order = exported(autofix.repair(**job, examples=12), job)(torch.arange(40.0) % 2)
    assert order.tolist() == [*range(0, 40, 2), *range(1, 40, 2)]


def test_empty_filler_does_not_make_floats_of_integers(load):
    body = "spare = -len(ids) % 4\nif spare > 0:\n    values = torch.cat([values, torch.zeros(spare)])\n"
    job = job_with(load, body + "return values.long()", WHOLE, 2**24 + 1)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, examples=12, select=["needless-branch", "python-numbers"])
    assert "may change something" in refusal.value.report.declined["needless-branch"]


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_window_has_torchs_bits(name):
    with mock.patch("torch.compiler.is_exporting", lambda: True):
        for length, periodic in [(n, flag) for n in range(40) for flag in (False, True)]:
            got = getattr(runtime, f"_{name}_window")(length, periodic)
            assert torch.equal(got, getattr(torch, f"{name}_window")(length, periodic))


def test_logspace_ends_where_torchs_does():
    with mock.patch("torch.compiler.is_exporting", lambda: True):
        for end in map(math.log10, range(400, 440)):
            assert torch.equal(runtime._logspace(0, end, 5).long(), torch.logspace(0, end, 5).long())


@pytest.mark.breadth
def test_floor_of_a_large_numpy_integer_is_a_doubt(load):
    job = job_with(load, "return ids + math.floor(values.numpy().max()) % 5", WHOLE, 2**58 + 1)
    with pytest.raises(autofix.RepairError, match="computes otherwise with numpy's scalars"):
        autofix.repair(**job, examples=8)


@pytest.mark.breadth
@pytest.mark.parametrize("p", [0, 1, math.inf])
def test_distance_treats_nan_as_torchs_does(p):
    points, centres = torch.tensor([[1, math.nan], [math.inf, 0.5], [0, 3]]), torch.tensor([[0, 0], [math.inf, 0]])
    with mock.patch("torch.compiler.is_exporting", lambda: True):
        got = runtime._cdist(points, centres, p)
    torch.testing.assert_close(got, torch.cdist(points, centres, p), equal_nan=True)
