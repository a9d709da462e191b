"""The work of a repair follows the model's size."""

import pytest
import torch
from support import job_for

import autofix
from autofix import progress
from autofix.diagnose import export
from autofix.inputs.generate import edge_samples
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe import facts
from autofix.patterns.branches import lowering
from autofix.running import budget, runner
from autofix.running.budget import Budget
from autofix.running.cost import UNLIMITED, Cost, Estimator, Meter, TooCostly
from autofix.running.forecast import RUNS_TO_TRUST, Forecast
from autofix.search.session import contained, prepare
from autofix.source.patchset import PatchSet

GATE = "def forward(self, x):\n    return x * 2 if x.sum() > 0 else x"
ATTENTION = """
    def forward(self, x):
        sizes.append(x.shape[0])
        {}
        return (x @ x.T).softmax(-1) @ x
"""


class Recorder(progress.Listener):
    def __init__(self):
        self.lines = []

    def stage(self, text, inputs):
        self.lines.append(text)

    def say(self, text):
        self.lines.append(text)


def test_first_blocker_is_shown_before_inputs_are_drawn(load):
    with progress.listening(recorder := Recorder()):
        autofix.check(**job_for(load, GATE, "torch.ones(3)"), examples=12)
    first, second, third, fourth = recorder.lines[:4]
    assert (first, second, fourth) == ("running the original", "exporting", "drawing inputs")
    assert third.startswith("blocker: ") and "x.sum() > 0" in third


def test_no_program_is_exported_or_decomposed_twice(load):
    with progress.listening(recorder := Recorder()):
        report = autofix.report(autofix.repair(**job_for(load, GATE, "torch.ones(3)"), examples=12))
    assert (recorder.lines.count("exporting"), recorder.lines.count("decomposing")) == (len(report.fixes) + 1, 1)


def test_check_that_refuses_a_size_of_one_is_found_before_decomposing(load, monkeypatch):
    monkeypatch.setattr(export, "WORTH_A_TRIAL", 0)
    source = """
        def forward(self, x, lengths):
            is_padding = torch.arange(int(lengths.max())) >= lengths[:, None]
            return x.masked_fill(is_padding, 0).sum(1) / len(x), is_padding.T
    """
    job = job_for(load, source, "torch.randn(3, 6), torch.tensor([6, 2, 4])", "({0: n, 1: m}, {0: n})")
    with progress.listening(recorder := Recorder()):
        report = autofix.report(autofix.repair(**job, examples=40))
    assert any("Runtime assertion failed" in blocker.message for blocker in report.blockers)
    assert recorder.lines.count("decomposing") == 1
    inputs = torch.ones(1, 1), torch.tensor([1])
    assert report.exported_program.module()(*inputs)[0].tolist() == [1.0]


@pytest.mark.parametrize(("operators", "drawn"), [(10, 200), (101, 100)])
def test_model_of_many_operators_shares_its_inputs_with_a_generator(load, operators, drawn):
    job = job_for(load, f"def forward(self, x):\n    return sum([x] * {operators})", "torch.ones(3)")
    given = []
    report = autofix.report(autofix.repair(**job, inputs=lambda rng: given.append(0) or ((torch.randn(3),), {})))
    assert len(given) == drawn and report.examples == 2 * drawn + 1


def attention(load, line=""):
    job = job_for(
        load, ATTENTION.format(line), "torch.randn(5, 4)", "({0: torch.export.Dim('n', min=1, max=100_000)},)"
    )
    sizes = type(job["mod"]).forward.__globals__["sizes"] = []
    return job, sizes


def test_huge_range_is_tried_as_far_as_it_is_affordable(load):
    job, sizes = attention(load)
    report = autofix.report(autofix.repair(**job, examples=12))
    smallest, largest = report.size_ranges["n"]
    assert smallest == 1 and largest > 1000
    assert max(size for size in sizes if isinstance(size, int)) ** 2 <= budget.LARGEST_TENSOR
    assert f"n from 1 to {largest} (declared: 1 to 100000; the rest by the guards)" in str(report)


def test_branch_at_a_size_too_costly_to_run_is_not_dropped(load):
    job, _ = attention(load, "x = x[:3] * 0 + 7 if x.shape[0] > 90_000 else x[:3]")
    program = autofix.report(autofix.repair(**job, examples=12)).exported_program.module()
    assert program(torch.ones(90_001, 4)).unique().tolist() == pytest.approx([7])


def test_both_ends_of_an_affordable_range_are_tried(load):
    job = job_for(load, GATE, "torch.ones(5)", "({0: torch.export.Dim('n', min=2, max=30_000)},)")
    assert autofix.report(autofix.repair(**job, examples=12)).size_ranges == {"n": (2, 30_000)}


def test_cost_is_estimated_from_the_sizes():
    def metered(rows, limit=UNLIMITED):
        x = torch.ones(rows, 4)
        with Meter(limit) as meter:
            (x @ x.T).softmax(-1) @ x
        return meter

    estimator = Estimator({"n": 8}, metered(8).by_operator, {"n": (16, metered(16).by_operator)})
    assert estimator.cost({"n": 100}) == pytest.approx(metered(100).cost)
    with pytest.raises(TooCostly):
        metered(1_000_000, metered(100).cost)


@pytest.mark.parametrize(
    "function, count, is_foretold",
    [
        (lambda n: n + 1 if n > 0 else n, 5, True),
        (lambda n: n + 1, 6, False),  # larger than any that was metered
        (lambda n: torch.ones(n.item()), 5, False),
        (lambda n: torch.ones(100_000 * n.tolist()[0]), 5, False),
    ],
)
def test_meter_is_left_off_only_where_shapes_foretell_the_cost(function, count, is_foretold):
    forecast, estimate, metered = Forecast(), Cost(3, 3, 0, 1), Sample((torch.tensor([5]),), {})
    for _ in range(RUNS_TO_TRUST):
        assert not forecast.stays_within(UNLIMITED, metered, estimate)
        with Meter() as meter:
            function(*metered.args)
        forecast.learn(metered, estimate, meter)
    assert forecast.stays_within(UNLIMITED, Sample((torch.tensor([count]),), {}), estimate) == is_foretold


@pytest.mark.parametrize("copy", [lambda x: torch.cat([x, x]), torch.Tensor.contiguous, torch.Tensor.double, torch.exp])
def test_expanded_view_is_stopped_before_it_is_copied(copy):
    with pytest.raises(TooCostly), Meter(Cost(10, 1e6, 1e6, 1e6)):
        copy(torch.ones(4).expand(2**50, 4))


def test_tensor_made_from_a_list_counts():
    with Meter() as meter:
        torch.tensor([1] * 500)
    assert meter.cost.elements == 500


def test_costly_model_gets_fewer_inputs_unless_examples_is_given(load, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0)
    monkeypatch.setattr(budget, "SECONDS_PER_OPERATION", 0)
    job = job_for(load, GATE, "torch.ones(3)")
    counts = [autofix.report(autofix.repair(**job, examples=count)).examples for count in (None, 40)]
    assert counts[0] < 20 and counts[1] >= 40


def test_function_is_fuzzed_on_values_that_the_model_hides_from_it(load, monkeypatch):
    source = """
        def forward(self, x):
            return self.gate(x.nan_to_num().tanh())

        def gate(self, h):
            if h.sum() > 0:
                h = h.clamp(max=2) + 1
            return h
    """
    job = job_for(load, source, "torch.randn(3, 4)", "({0: n},)")
    assert autofix.report(autofix.repair(**job, examples=40)).functions["Model.gate"] >= 30
    lines = lowering.lines
    monkeypatch.setattr(lowering, "lines", lambda *parts: lines(*parts).replace("max=2", "max=3"))
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=40, select=["branch-to-cond"])
    assert caught.value.report.mismatch.stage == "Model.gate alone"


def test_example_of_size_one_is_grown_in_the_report(load):
    fixed = autofix.repair(**job_for(load, GATE, "torch.ones(1)", "({0: 'batch'},)"), examples=12)
    report = autofix.report(fixed)
    program = torch.export.export(fixed, report.args, report.kwargs, dynamic_shapes=report.dynamic_shapes).module()
    assert (program(torch.ones(1)).tolist(), program(-torch.ones(3)).tolist()) == ([2], [-1] * 3)


def test_large_inputs_are_few_however_cheap_the_model_is():
    assert Budget(Cost(), 1000).inputs == 200 and Budget(Cost(), 5_000_000).inputs == 20


def test_costly_model_is_observed_once_for_all_its_functions(load, monkeypatch):
    source = "def half(self, x):\n    return x[::2]\ndef forward(self, x):\n    return self.half(x).sum(0)"
    job, found, runs = job_for(load, source, "torch.randn(5, 4)", "({0: n},)"), [], []
    with contained():
        suite = prepare(Job(job["mod"], job["args"], dynamic_shapes=job["dynamic_shapes"], examples=8))
        suite.fill()
        nodes = {key: [PatchSet().function(key).body[-1].value] for key in suite.calls.executed}
        monkeypatch.setattr(runner, "check_time", lambda: runs.append(1))
        for threshold in (1e9, 0):
            monkeypatch.setattr(facts, "COSTLY_SECONDS_PER_OPERATION", threshold)
            runs.clear()
            found.append(([facts.record(suite, PatchSet(), {key: nodes[key]}) for key in nodes], len(runs)))
    (apart, runs_apart), (shared, runs_shared) = found
    assert shared == apart and all(apart) and runs_apart == 2 * runs_shared == 2 * len(suite.observed)


def test_input_that_the_first_operator_shrinks_is_not_drawn_huge(load):
    source = "def forward(self, x):\n    return F.avg_pool2d(x, 32)"
    job = job_for(load, source, "torch.zeros(2, 3, 192, 320)", "(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)")
    with contained():
        space = prepare(Job(job["mod"], job["args"], {}, job["dynamic_shapes"])).space
    assert max(sample.elements() for sample in edge_samples(space, 0) if sample) <= 4e6
