"""Rewrites that samples alone would pass. Each is exact, checked at run time, or doubted."""

import pytest
import torch
from support import exported, job_for, model_source, patterns_of

import autofix
from autofix.running import suite

RARE = 91_337
IDS = "torch.tensor([4211, 17, 5])", "({0: n},)"
X_AND_IDS = "torch.randn(5, 4), torch.tensor([4211, 17])", "({0: n}, None)"
ROWS = "torch.randn(5, 4)", "({0: n},)"
RARE_IDS = torch.tensor([RARE, RARE])


@pytest.fixture(autouse=True)
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def table(usual, rare, name="table"):
    return f"{name}=nn.Buffer(({usual}).index_fill(0, torch.tensor({RARE}), {rare}))"


def repaired(job, **options):
    fixed = autofix.repair(**job, examples=12, **options)
    return autofix.report(fixed), exported(fixed, job)


COUNTS = table("1 + torch.arange(100_000) % 3", 0)
LARGE = table("torch.arange(100_000) % 7", 2**62 + 1)


def test_equal_sizes_are_an_assumption_about_the_models_own_inputs(load):
    source = """
        def blocks(self, x, weights):
            spare = -x.shape[0] % 4
            blocks = F.pad(x, (0, 0, 0, spare)).view(-1, 4, 4).transpose(0, 1).flatten(1)
            weights = F.pad(weights, (0, spare))
            if weights.shape[0] % 4:
                weights = weights.tolist()
            return blocks.softmax(0), x[:, 0] * weights[: x.shape[0]]

        def forward(self, x, weights):
            return self.blocks(x * 2, weights)
    """
    shapes = "({0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})"
    report = autofix.report(autofix.repair(**job_for(load, source, "torch.randn(11, 4), torch.randn(11)", shapes)))
    assert "equal-inputs" in patterns_of(report)
    assert any("weights.shape[0] == x.shape[0]" in each for each in report.assumptions)
    assert report.diff.index("def forward") < report.diff.index("weights.shape[0] == x.shape[0]")


def test_sum_that_only_rare_inputs_make_larger_than_what_it_is_added_to(load):
    source = """
        def forward(self, x, ids):
            rows = x[0] * torch.ones(self.widths[ids[0]].item(), 1)
            total = 0
            for _ in range(self.table[ids[1]].item()):
                total = (total + rows).tanh()
            return (x[:1] + total).sum(0)
    """
    widths = table("torch.ones(100_000, dtype=torch.long)", 3, "widths")
    job = job_for(load, source, *X_AND_IDS, f"{COUNTS}, {widths}")
    x = job["args"][0]
    torch.testing.assert_close(repaired(job)[1](x, RARE_IDS), job["mod"](x, RARE_IDS))


def test_sum_that_fits_what_it_is_added_to_needs_no_iteration(load):
    source = """
        def forward(self, x, ids):
            total = 0
            for _ in range(self.table[ids[1]].item()):
                total = (total + x).tanh()
            return x.cos() + total / 2
    """
    job = job_for(load, source, *X_AND_IDS, COUNTS)
    (report, program), x = repaired(job), job["args"][0]
    assert patterns_of(report) == ["loop-to-while"] and not report.assumptions
    torch.testing.assert_close(program(x, RARE_IDS), x.cos())


@pytest.mark.parametrize("header", ["for _ in range(count):", "while place >= 0:"])
def test_first_iteration_is_not_run_for_a_loop_that_has_none(load, header):
    source = f"""
        def forward(self, x, ids):
            count = self.table[ids[1]].item()
            rows, place = [x[:1]], self.table[ids[1]] - 1
            {header}
                rows.append(x.index_select(1, place[None]).mean(0, keepdim=True) * x[:1])
                place = place - 1
            return torch.cat(rows)
    """
    job = job_for(load, source, *X_AND_IDS, COUNTS)
    fixed, x = autofix.repair(**job, examples=12), job["args"][0]
    program = torch.export.export(fixed, job["args"], dynamic_shapes=job["dynamic_shapes"])
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(each.module()(x, RARE_IDS), x[:1])


def test_power_is_assumed_to_fit_although_no_input_changes_its_exponent(load):
    source = """
        def gain(self, level):
            return 5**level % 7

        def forward(self, x, ids):
            return x * self.gain(self.table[ids[0]].item())
    """
    job = job_for(load, source, *X_AND_IDS, table("torch.full((100_000,), 2)", 62))
    (report, program), x = repaired(job), job["args"][0]
    assert any("within int64" in each for each in report.assumptions)
    torch.testing.assert_close(program(*job["args"]), x * 4)
    with pytest.raises(RuntimeError):
        program(x, RARE_IDS)


def test_next_power_of_two_needs_no_assumption(load):
    source = "def forward(self, x):\n    return x * 2 ** (x.shape[0] - 1).bit_length()"
    assert not repaired(job_for(load, source, *ROWS))[0].assumptions


@pytest.mark.parametrize("key", ["", ", key=lambda score: -score"])
def test_sorted_floats_are_checked_for_nan(load, key):
    source = f"def forward(self, ids):\n    return torch.tensor(sorted(self.table[ids].tolist(){key}))"
    report, program = repaired(job_for(load, source, *IDS, table("torch.rand(100_000)", "torch.nan")))
    assert any("NaN" in each for each in report.assumptions)
    with pytest.raises(RuntimeError):
        program(torch.tensor([3, RARE, 4]))


@pytest.mark.parametrize(
    "result", ["sum(values) % 1009", "sum(values) / len(values)", "sum(values) > 9", "sum([v + 1 for v in values]) > 9"]
)
def test_sum_past_int64_is_exact(load, result):
    source = f"def forward(self, ids):\n    values = self.table[ids].tolist()\n    return torch.ones(2) * ({result})"
    job = job_for(load, source, *IDS, LARGE)
    report, program = repaired(job)
    assert not report.assumptions
    torch.testing.assert_close(program(RARE_IDS), job["mod"](RARE_IDS))


def test_sum_is_assumed_to_fit_with_padded_sizes(load):
    source = "def forward(self, x, lengths):\n    return x[: sum(lengths.tolist())].sum(0)"
    job = job_for(load, source, "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})")
    report = autofix.report(autofix.repair(**job, examples=12, sizes="padded"))
    assert any("within int64" in each for each in report.assumptions)


@pytest.mark.parametrize("item", ["v * v // 2**62", "v**2 > 5", "(v + v) // 4", "min(3 * v, 9)"])
def test_arithmetic_past_int64_raises(load, item):
    source = f"def forward(self, ids):\n    return torch.tensor([{item} for v in self.table[ids].tolist()])"
    report, program = repaired(job_for(load, source, *IDS, LARGE))
    assert any("within int64" in each for each in report.assumptions)
    with pytest.raises(RuntimeError):
        program(RARE_IDS)


def test_product_that_must_fit_in_a_tensor_needs_no_assumption(load):
    source = "def forward(self, ids):\n    return torch.tensor([v * v + 1 for v in self.table[ids].tolist()])"
    assert not repaired(job_for(load, source, *IDS, LARGE))[0].assumptions


def test_recurrent_subclass_that_calls_super_may_not_override_what_that_reaches(load):
    module = load("""
        import torch

        class Clipped(torch.nn.GRU):
            def permute_hidden(self, hidden, order):
                return hidden.clamp(max=99)

            def forward(self, x):
                return super().forward(x)
    """)
    shapes = ({0: torch.export.Dim("n", max=64)},)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(module.Clipped(4, 3).eval(), (torch.randn(5, 2, 4),), dynamic_shapes=shapes, examples=8)
    assert "overrides `permute_hidden`" in refusal.value.report.declined["recurrent-layers"]


STOPPING = {
    "fixed length": "any(self.flags[places[i : i + 1]].sum() > 0 for i in range(2))",
    "fixed length, all": "all(self.flags[part].sum() < 1 for part in (places[:1], places[1:2]))",
    "range": "any(self.flags[i * places[1]] | self.flags[places[0]] for i in range(places.shape[0]))",
    "call": "any(self.flags.index_select(0, place[None]).sum() > 0 for place in places)",
}


@pytest.mark.breadth
@pytest.mark.parametrize("test", STOPPING.values(), ids=STOPPING)
def test_items_after_the_one_that_decides_do_not_raise(load, test):
    source = f"def forward(self, ids):\n    places = self.table[ids]\n    return ids * ({test})"
    layers = table("torch.arange(100_000) % 4", 7777) + ", flags=nn.Buffer(torch.arange(400) % 400 == 1)"
    job = job_for(load, source, IDS[0], "({0: torch.export.Dim('n', min=2, max=64)},)", layers)
    ids = torch.tensor([17, RARE])
    torch.testing.assert_close(repaired(job)[1](ids), job["mod"](ids))


@pytest.mark.parametrize("line", ["x = x * 2 if {} else -x", "if {}: x = x * 2"])
def test_lookup_in_the_test_of_a_one_line_branch_is_no_doubt(load, line):
    source = f"def forward(self, x, ids):\n    {line.format('self.table[ids].any()')}\n    return x"
    job = job_for(load, source, *X_AND_IDS, "table=nn.Buffer(torch.arange(100_000) % 3 == 0)")
    assert repaired(job, select=["branch-to-select"])[0].verdict == "verified"


def test_lookup_in_a_one_line_branch_is_still_a_doubt(load):
    source = "def forward(self, x, ids):\n    return x * self.table[ids[:1]] if self.table[ids].any() else x"
    job = job_for(load, source, *X_AND_IDS, "table=nn.Buffer(torch.arange(100_000) % 3 == 0)")
    assert repaired(job, select=["branch-to-select"], allow_inconclusive=True)[0].verdict == "inconclusive"


FUNCTIONS = """
@functools.lru_cache
def jitter(rows):
    return torch.rand(rows, 1) * 0

@functools.lru_cache
def ramp(model, rows):
    return torch.arange(rows)[:, None] * model.width
"""
CACHED = {
    "random entry": "self.noise.setdefault(x.shape[0], torch.rand(x.shape[0], 1) * 0)",
    "random function": "jitter(x.shape[0])",
    "attribute that a call sets": "ramp(self, x.shape[0])",
}


@pytest.mark.parametrize("entry", CACHED.values(), ids=CACHED)
def test_cache_entry_that_its_key_does_not_settle_is_inconclusive(load, entry):
    methods = f"""
        def forward(self, x):
            self.width = x.shape[1]
            return x + {entry}
    """
    module = load(model_source(methods, "noise={}") + FUNCTIONS)
    options = {"dynamic_shapes": ({0: module.n},), "examples": 12, "allow_inconclusive": True}
    report = autofix.report(autofix.repair(module.Model().eval(), (torch.randn(5, 4),), **options))
    assert report.verdict == "inconclusive" and "which its key does not hold" in " ".join(report.notes)


FILLS = {
    "update": "ramp += y.shape[0] // 99",
    "write": "ramp[: y.shape[0] // 99] = 1",
    "branch": "if y.shape[0] > 99:\n    ramp = ramp + 1",
}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_cache_entry_that_is_finished_from_other_sizes_is_inconclusive(load, fill):
    fill = fill.replace("\n", "\n" + " " * 16)
    methods = f"""
        def forward(self, x, y):
            if x.shape[0] not in self.ramps:
                ramp = torch.arange(x.shape[0])
                {fill}
                self.ramps[x.shape[0]] = ramp
            return x + self.ramps[x.shape[0]] + y.sum()
    """
    job = job_for(load, methods, "torch.randn(5), torch.randn(3)", "({0: n}, {0: m})", "ramps={}")
    report = autofix.report(autofix.repair(**job, examples=12, allow_inconclusive=True))
    assert report.verdict == "inconclusive" and "which its key does not hold" in " ".join(report.notes)


MANAGERS = """
import contextlib

@contextlib.contextmanager
def optional():
    try:
        yield
    except ValueError:
        pass

class Optional(contextlib.ContextDecorator):
    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is ValueError

forgiving = Optional()
"""


@pytest.mark.parametrize("decorator", ["optional()", "Optional()", "forgiving", "torch.no_grad()"])
def test_raise_under_a_decorator_that_swallows_it_is_no_check(load, decorator):
    methods = f"""
        @{decorator}
        def check(self, x):
            if x.abs().max() > 400:
                raise ValueError

        def forward(self, x):
            self.check(x)
            return x * 2
    """
    model = load(MANAGERS + model_source(methods)).Model().eval()
    options = {"examples": 12, "select": ["raise-to-check"]}
    if decorator == "torch.no_grad()":
        assert autofix.report(autofix.repair(model, (torch.randn(5, 4),), **options)).verdict == "verified"
        return
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(model, (torch.randn(5, 4),), **options)
    assert "catch" in refusal.value.report.declined["raise-to-check"]
