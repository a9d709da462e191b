"""Results that no drawn input returns, so that only a pattern's own reason keeps them right."""

import textwrap

import pytest
import torch
from support import exported, job_for, patterns_of, verified

import autofix
from autofix.patterns.backends.runtime_layers import _cross_entropy
from autofix.running import suite

RARE = 91_337
LAYERS = (
    f"known=nn.Buffer(torch.ones(100_000).long().index_fill(0, torch.tensor({RARE}), 0)), "
    "experts=nn.ModuleList([nn.Identity(), nn.Identity()]), tables={}"
)
X = torch.tensor([[1.0, 2], [4, 3], [5, 6]])


@pytest.fixture(autouse=True)
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def job_with(load, body, members=""):
    """The body's `y` is returned only where `known` is 0, which it is for the rare id."""
    lines = [
        "import functools",
        "known = self.known[ids]",
        body,
        "return torch.stack([y, torch.ones_like(y)])[known][0]",
    ]
    source = (
        f"{members}\n\n" * bool(members) + "def forward(self, x, ids):\n" + textwrap.indent("\n".join(lines), "    ")
    )
    shapes = "({0: torch.export.Dim('n', min=3, max=16)}, None)"
    return job_for(load, source, "torch.randn(5, 2), torch.tensor([4211])", shapes, LAYERS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


TENTHS = "hops = torch.full_like(x[:, 0], 0.1).tolist()\n"
EXACT = {
    "store into joined bytes": (
        "small = x.argmax(1).byte()\nlevels = small.tolist() + small.tolist()\nlevels[0] += 300\n"
        "y = torch.tensor(levels)",
        [301, 0, 1, 1, 0, 1],
    ),
    "bins between no edges": slow(
        "edges = np.flatnonzero((known.repeat(2) > 0).numpy())\n"
        "y = torch.from_numpy(np.digitize(x[:, 0].numpy(), edges))",
        [0, 0, 0],
    ),
    "running maximum of nothing": slow("y = x[x.argmax(1) * 0 + known > 0].cummax(0).values.sum(0)", [0, 0]),
    "flag ahead of flags": slow("y = torch.from_numpy(np.insert((x[:, 0] > 2).numpy(), 0, True)).long()", [1, 0, 1, 1]),
    "bytes and a Python integer": (
        "pairs = zip((x.argmax(1) * 100 + 100).byte(), (x.argmax(1) + 100).tolist())\n"
        "y = torch.tensor([int(a + b) + int(a // (b + 200)) for a, b in pairs])",
        [49, 202, 49],
    ),
    "skipped div": (
        "hops = (x.argmax(1) + 1) * known\n"
        'y = torch.tensor([int(torch.div(hop + 7, hop, rounding_mode="floor")) if hop else 5 for hop in hops])',
        [5, 5, 5],
    ),
    "div by a Python float": (
        TENTHS + "y = torch.tensor([int(a.div(b).ceil()) for a, b in zip(torch.full_like(x[:, 0], 0.3), hops)])",
        [3, 3, 3],
    ),
    "integer tensor by a Python float": slow(
        TENTHS + "y = torch.tensor([int(a / b) for a, b in zip(x.argmax(1) + 2, hops)])",
        [30, 20, 30],
    ),
    "arange with a start": slow(
        "rows = [torch.arange(start=1, end=n + 2) for n in x.argmax(1).tolist()]\n"
        "y = nn.utils.rnn.pad_sequence(rows).sum(0)",
        [3, 1, 3],
    ),
    "new axis between slices": ("y = (x @ x.T)[-8:, None, -8:].sum(1)[0]", [5, 10, 17]),
    "new axis by name": slow("y = x[:, 0][np.newaxis, -8:].sum(1)", [10]),
    "compared index": slow(
        "y = torch.zeros_like(x[:, 0])\nfor index in x.argmax(1).unique():\n"
        "    y = y + self.experts[index](x[:, 0]) * ~(index == 0)",
        [1, 4, 5],
    ),
    "function of map": (
        "gains = [1, 2]\ny = torch.stack(list(map(functools.partial(torch.mul, other=gains.pop()), x.unbind(0))))",
        (2 * X).tolist(),
    ),
    "function of a waiting map": slow(
        "bias = x[0]\nrows = map(bias.add, x.unbind(0))\nbias = bias * 0\ny = torch.stack(list(rows)) + bias",
        (X + X[0]).tolist(),
    ),
    "function of reduce": slow("steps = [torch.sub, torch.add]\ny = functools.reduce(steps.pop(), x)", [10, 11]),
    "list that grows by a tuple": slow(
        "total, sums = x[0], []\nfor row in x:\n    total = total + row\n    sums += (total,)\n"
        "y = torch.stack(sums)[-1]",
        [11, 13],
    ),
    "draw that two lines read": (
        "order = torch.rand(x.shape[0]).argsort().tolist()\ny = torch.zeros_like(x)\ny[order] = x[order]",
        X.tolist(),
    ),
    "tensor taken off a list": slow(
        "waiting = [x, x * 2, x * 3]\ny = nn.utils.rnn.pad_sequence(waiting.pop().split(2)).sum((0, 1)) * len(waiting)",
        [60, 66],
    ),
    "list that its own extension reads": (
        "sums = [x[0]]\nsums += [row + sums[-1] for row in x]\ny = torch.stack(sums)[-1]",
        [6, 8],
    ),
    "cache keys that print alike": (
        "n, y = x.shape[0], 0\nfor layer in self.experts:\n    if (layer, n) not in self.tables:\n"
        "        self.tables[layer, n] = torch.arange(n) * (2 if layer is self.experts[0] else 3)\n"
        "    y = y + self.tables[layer, n]",
        [0, 5, 10],
    ),
    "branches of two ranks": slow("h = x.sum(0) if x[0, 0] > 0 else x\ny = h.sum()[None]", [21]),
    "byte for a function with an operator's name": slow(
        "def pad(x, code):\n    return x + code * 16 // 16\n"
        "code = (x[0].argmax() + 33).byte()\ny = pad(x, code) if x.sum() > 0 else x",
        (X + 2).tolist(),
    ),
    "one kernel size for two axes": slow(
        "y = F.avg_pool2d(x.new_ones(1, x.shape[0] + 1, x.shape[0] + 1), x.shape[:1], 1).sum()[None]",
        [4],
    ),
}


@pytest.mark.parametrize(("body", "want"), EXACT.values(), ids=EXACT)
def test_hidden_result_is_the_originals(load, body, want):
    job = job_with(load, body)
    fixed = autofix.repair(**job, examples=8)
    for run in (job["mod"], fixed, verified(fixed)):
        assert run(X, torch.tensor([RARE])).tolist() == want


FIRST, OTHER = "x[:, 0][torch.arange(x.shape[0]) < 2]", "x[:, 1][torch.arange(x.shape[0]) <= known]"
BROADCASTS = {
    "operator": (f"y = {FIRST} - {OTHER}", [-1, 2]),
    "tensor that a mask fills": slow(f"y = {OTHER}.masked_fill({FIRST} > 2, 9)", [2, 9]),
    "twice": slow(f"other = {OTHER}\ny = (other - {FIRST}) * other", [2, -4]),
    "comparison": slow(f"y = ({FIRST} > {OTHER}).long()", [0, 1]),
    "function": slow(f"y = torch.maximum({FIRST}, {OTHER})", [2, 4]),
    "second axis": slow(
        "places = torch.arange(x.shape[0])\ny = x.T[:, places < 2] - x.T[:, places <= known]", [[0, 3], [0, 1]]
    ),
    "in place": slow(f"y = {FIRST}\ny -= {OTHER}", [-1, 2]),
}


@pytest.mark.parametrize(("body", "want"), BROADCASTS.values(), ids=BROADCASTS)
def test_selection_of_one_row_broadcasts_against_another(load, body, want):
    job = job_with(load, body)
    assert verified(autofix.repair(**job, examples=8))(X, torch.tensor([RARE])).tolist() == want


def test_branch_that_only_scales_by_a_buffer_is_kept_at_a_size_of_one(load):
    source = """
        def forward(self, x, ids):
            extra = (1 - self.known[ids]).float()
            if x.shape[0] > 1:
                extra = extra * self.gain
            return x + extra
    """
    layers = LAYERS + ", gain=nn.Buffer(torch.tensor([2.0]))"
    job = job_for(load, source, "torch.randn(5, 2), torch.tensor([4211])", "({0: n}, None)", layers)
    assert exported(autofix.repair(**job, examples=8), job)(X[:1], torch.tensor([RARE])).tolist() == [[2, 3]]


def test_batch_of_one_is_not_taken_for_a_selection_of_one_row(load):
    job = job_with(load, "mask = x[:, 0] > 0\ny = x[mask][None] * torch.arange(mask.sum().item())[:, None]")
    assert autofix.report(autofix.repair(**job, examples=8)).verdict == "unchanged"


def test_selections_by_masks_that_are_computed_alike_need_no_repair(load):
    job = job_with(load, "y = x[x[:, 0] > 0] - x.sin()[x[:, 0] > 0]")
    assert autofix.report(autofix.repair(**job, examples=8)).verdict == "unchanged"


DOUBTED = {
    "running sum": ("y = torch.from_numpy(np.floor(x.numpy().cumsum(0) * 0))", "last bit of `x.numpy().cumsum(0)`"),
    "integer or float": (
        "count = max(known.bool().sum().item(), 0.5)\ny = torch.from_numpy(np.full(x.shape[0], count) / 4)",
        "holds integers or floats",
    ),
    "integer or float from a respelled max": slow(
        "count = max(0, (0.5 - known).item())\nx = x * float(count)\n"
        "y = torch.from_numpy(np.full(x.shape[0], count) / 4)",
        "holds integers or floats",
    ),
    "flag or mask": ("s = x[:, 0]\nkeep = s.max() < 1 or s > 1\ny = keep.sum()[None]", "a single flag or a mask"),
    "bool or tensor": slow("long = x.shape[0] > 8 or x.max() > 1\ny = x[0] * ~long", "Python's bool or a tensor"),
    "bool or tensor in a list": slow(
        "flags = [x.shape[0] > 8 or x.max() > 1]\ny = x[0] * ~flags[0]", "Python's bool or a tensor"
    ),
    "int32 or integer": slow(
        "y = x[0] * (min((x.argmax() * 9).int(), 250) * 40503 * 40503 % 7) * int(x.argmax())", "only the tensor wraps"
    ),
    "byte or integer": slow(
        "y = x[0] * (min((x.argmax() * 9).byte(), 250) + 128) * int(x.argmax())", "only the tensor wraps around"
    ),
}


@pytest.mark.parametrize(("body", "note"), DOUBTED.values(), ids=DOUBTED)
def test_result_whose_kind_values_decide_is_inconclusive(load, body, note):
    report = autofix.report(autofix.repair(**job_with(load, body), examples=8, allow_inconclusive=True))
    assert report.verdict == "inconclusive" and note in " ".join(report.notes)


GAINS = "gains = iter((2, 1))\n"
REFUSED = {
    "iterator in a loop": GAINS + "y = x[0]\nfor row in x:\n    y = y + row * next(gains, 1)",
    "iterator in micro-batches": slow(GAINS + "y = torch.cat([part * next(gains, 1) for part in x.split(2)])"),
    "list among numbers": "gains = [1] * 20 + [2]\ny = torch.tensor([n * gains.pop() for n in x.argmax(1).tolist()])",
    "list in a helper": slow(
        "def take(items):\n    return items.pop() if items else 1\n"
        "gains, y = [2], x[0]\nfor row in x:\n    y = y + row * take(gains)"
    ),
    "list with another name": slow(
        "y = x[0]\nfirst = [y]\nsums = first\nfor row in x:\n    y = y + row\n    sums += (y,)\n"
        "y = torch.stack(first).sum(0) + torch.stack(sums).sum(0)"
    ),
}


@pytest.mark.parametrize("body", REFUSED.values(), ids=REFUSED)
def test_change_in_each_iteration_is_not_made_once(load, body):
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job_with(load, body), examples=8)


STALE = {
    "length of a list that then grows": (
        "levels = [x[0], x[1]]\norder = torch.arange(len(levels))\nlevels.append(x[2])\n"
        "y = sum(levels[place] for place in order.tolist())",
        "constant-tensors",
    ),
    "divisor taken off a list": slow(
        "hops = [2, 3]\nframes = x.shape[0] / hops.pop()\ny = x[0] if frames.is_integer() else x[1]",
        "whole-division",
    ),
    "sparse product with out": slow(
        "y, nodes = torch.zeros_like(x), torch.arange(x.shape[0])\n"
        "ring = torch.sparse_coo_tensor(torch.stack([nodes, nodes]), x[:, 0], (x.shape[0], x.shape[0]))\n"
        "torch.mm(ring, x, out=y)",
        "sparse-products",
    ),
}


@pytest.mark.parametrize(("body", "pattern"), STALE.values(), ids=STALE)
def test_code_that_would_give_another_value_is_not_written_out(load, body, pattern):
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_with(load, body), ignore=["item-by-index"], examples=8)
    assert pattern not in [fix.pattern for fix in refusal.value.report.fixes]


HELPERS = {
    "method of another object": (
        "class Front:\n    gain = 3\n\n    def cut(self, x):\n        return (x * self.gain).split(2)\n\n"
        "gain, cut = 1, Front().cut",
        "y = nn.utils.rnn.pad_sequence(self.cut(x)).sum((0, 1))",
        [30, 33],
    ),
    "closure over an argument": slow(
        "def adder(self, pieces, base):\n    count = len(pieces)\n    return lambda y: y + base[0] * count",
        "add = self.adder(x.split(2), x)\nx = x * 10\ny = add(x[0])",
        [12, 24],
    ),
}


@pytest.mark.parametrize(("members", "body", "want"), HELPERS.values(), ids=HELPERS)
def test_inlined_helper_keeps_its_own_variables(load, members, body, want):
    job = job_with(load, body, members)
    assert verified(autofix.repair(**job, examples=8))(X, torch.tensor([RARE])).tolist() == want


@pytest.mark.breadth
@pytest.mark.parametrize("step", ["seed *= 6364136223846793005", "for size in x.shape: seed = seed * 31 + size"])
def test_scripted_product_that_may_wrap_is_inconclusive(load, step):
    members = (
        f"@torch.jit.script\ndef mixed(x, seed: int):\n    {step}\n    x = x * (seed % 101)\n"
        "    return x - 1 if x.max() > 1 else x"
    )
    job = job_with(load, "y = self.mixed(x, 3)", members)
    report = autofix.report(autofix.repair(**job, examples=8, allow_inconclusive=True))
    assert report.verdict == "inconclusive" and "may wrap around in TorchScript" in " ".join(report.notes)


def test_loss_without_smoothing_passes_over_a_banned_class(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert _cross_entropy(torch.tensor([[0.0, -torch.inf]]), torch.tensor([0]), label_smoothing=0.0) == 0


SHARED = {
    "indices": "order = self.drop(x)[:, 0].argsort().tolist()\nreturn x[order], x[order]",
    "items": "rows = [self.drop(row) for row in x]\nreturn torch.stack(rows), torch.stack([r * 1 for r in rows])",
    "pieces": slow("parts = self.drop(x).split(2)\nreturn torch.cat(parts), torch.cat([part * 1 for part in parts])"),
}


@pytest.mark.parametrize("body", SHARED.values(), ids=SHARED)
def test_readers_of_a_list_share_one_dropout_mask_in_training_mode(load, body):
    source = "def forward(self, x):\n" + textwrap.indent(body, "    ")
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)", "drop=nn.Dropout(0.5)")
    fixed = autofix.repair(**job, examples=8).train()
    torch.testing.assert_close(*fixed(torch.randn(40, 4)))


@pytest.mark.breadth
@pytest.mark.parametrize("mask", ["self.drop(x[0])", "self.mask(x[0])", "F.alpha_dropout(x[0], 0.5, self.training)"])
def test_each_iteration_draws_its_own_dropout_mask_in_training_mode(load, mask):
    source = f"def forward(self, x):\n    return torch.stack([row * {mask} for row in x])\n"
    source += "def mask(self, row):\n    return self.drop(row)"
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)", "drop=nn.Dropout(0.5)")
    program = exported(autofix.repair(**job, examples=8).train(), job)
    assert len(program(torch.ones(40, 4)).unique(dim=0)) > 1


@pytest.mark.breadth
@pytest.mark.parametrize(("work", "layer"), [("self.norm(part)", ""), ("part * self.drop(self.norm.weight)", "drop")])
def test_rows_that_training_mode_ties_together_stay_in_their_batches(load, work, layer):
    source = f"def forward(self, x):\n    return torch.cat([{work} for part in x.split(2)])"
    job = job_for(load, source, "torch.randn(6, 4)", "({0: n},)", "norm=nn.BatchNorm1d(4), drop=nn.Dropout(0.0)")
    fixed, x = autofix.repair(**job, select=["micro-batches"], examples=8), torch.randn(6, 4)
    torch.testing.assert_close(exported(fixed, job)(x[:5]), job["mod"](x[:5]))
    fixed.drop.p = job["mod"].drop.p = 0.5
    for model in (fixed, job["mod"]):
        model.get_submodule(layer).train()
    program, results = torch.export.export(fixed, (x,)).module(), []
    for run in (program, job["mod"]):
        torch.manual_seed(0)
        results.append(run(x))
    torch.testing.assert_close(*results)


def test_batches_are_not_merged_where_no_module_tells_the_mode(load):
    source = """
        def forward(self, x):
            return self.in_batches(lambda part: part * self.drop(torch.ones(4)), x)
        @staticmethod
        def in_batches(work, x):
            return torch.cat([work(part) for part in x.split(2)])
    """
    job = job_for(load, source, "torch.randn(6, 4)", "({0: n},)", "drop=nn.Dropout(0.5)")
    with pytest.raises(autofix.RepairError, match="no module that holds all their layers"):
        autofix.repair(**job, select=["micro-batches"], examples=8)


@pytest.mark.breadth
def test_size_that_only_a_branch_needs_is_not_checked_outside_it(load):
    source = """
        def forward(self, x, ids):
            rows = x.repeat(2, 1)[torch.cat([self.known[ids] > 0, ids >= 0])]
            return rows.view(-1, 4).sum(0)[:2] if rows.shape[0] % 2 == 0 else x.sum(0)
    """
    job = job_for(load, source, "torch.randn(3, 2), torch.tensor([1, 2, 3])", "({0: n}, {0: n})", LAYERS)
    program = exported(autofix.repair(**job, examples=8), job)
    assert program(X, torch.tensor([1, RARE, 3])).tolist() == [10, 11]


def test_code_that_export_skips_is_not_rewritten(load):
    source = """
        def forward(self, x):
            rows = list(x.unbind())
            return torch.stack([row.max() for row in rows]), torch.stack([row.min() for row in rows])
    """
    report = autofix.report(autofix.repair(**job_for(load, source, "torch.randn(5, 4)", "({0: n},)"), examples=8))
    assert report.diff.count("lambda row: row.min()") == report.diff.count("lambda row: row.max()") == 1


# Calls that give another value each time keep their number and their order, whatever holds their state.
MEMBERS = """
class Rate:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0

    def __call__(self):
        self.value *= 0.5
        return self.value

def counter(self, factor, step):
    count = 1

    def tick():
        nonlocal count
        count = count * factor + step
        return count

    return tick

def take(self, stack):
    return stack.pop()
"""
SCAN = "y = x[0]\nfor row in x.repeat(2, 1):\n    y = torch.tanh(y + row * {})"
EACH = "y = torch.stack([row * {} for row in x])"
BRANCH = "y = x[0]\nif y.sum() > 0:\n    y = y * {0}\ny = y * {0}"
CHANGING = {
    "slots": ("rate = self.Rate()", SCAN, "rate()"),
    "closure": slow("tick = self.counter(1, 1)", EACH, "tick()"),
    "closure that ends as it began": slow("tick = self.counter(-1, 0)", SCAN, "tick()"),
    "closure in a branch": slow("tick = self.counter(1, 1)", BRANCH, "tick()"),
    "partial": slow("tick = functools.partial(next, itertools.count(1))", SCAN, "tick()"),
    "numpy's generator": slow("rng = np.random.default_rng(0)", SCAN, "rng.uniform()"),
    "torch's generator": slow("rng = torch.Generator().manual_seed(0)", SCAN, "torch.rand(2, generator=rng)"),
}


@pytest.mark.parametrize(("start", "code", "call"), CHANGING.values(), ids=CHANGING)
def test_call_is_not_made_once_for_all_iterations_or_branches(load, start, code, call):
    with pytest.raises(autofix.RepairError, match="may change `|a branch changes|side effect"):
        autofix.repair(**job_with(load, f"{start}\n{code.format(call)}", MEMBERS), examples=8)


@pytest.mark.breadth
def test_object_that_is_only_read_does_not_hinder_a_scan(load):
    job = job_with(load, "rate = self.Rate()\n" + SCAN.format("abs(rate.value)"), MEMBERS)
    assert "loop-to-scan" in patterns_of(autofix.report(autofix.repair(**job, examples=8)))


OVERTAKEN = {
    "iterator": ("items = iter([x, -x])", "next(items)", "next(items)"),
    "helper": slow("items = [x, -x]", "self.take(items)", "self.take(items)"),
    "lookup": slow("items = [x, -x]", "items[-1]", "self.take(items)"),
}


@pytest.mark.parametrize(("start", "first", "second"), OVERTAKEN.values(), ids=OVERTAKEN)
def test_call_does_not_overtake_a_read_of_what_it_changes(load, start, first, second):
    job = job_with(load, f"{start}\ny = {first} + x[{second}[:, 0].argsort().tolist()]", MEMBERS)
    with pytest.raises(autofix.RepairError, match="must run before"):
        autofix.repair(**job, examples=8)
