"""Inference of valid inputs from one example."""

import pytest
import torch
from support import job_for

from autofix.inputs.sample import Trait
from autofix.job import Job
from autofix.search.session import contained, prepare

DYNAMIC = "torch.export.Dim.DYNAMIC"


def suite_for(load, body, inputs, shapes, layers="", signature="x, y", **options):
    job = job_for(load, f"def forward(self, {signature}):\n    return {body}", inputs, shapes, layers)
    with contained():
        suite = prepare(Job(job["mod"], job["args"], dynamic_shapes=job["dynamic_shapes"], **options))
        suite.fill()
        return suite


def ordinary(suite):
    return [case.sample.args for case in suite.cases if Trait.STRAY not in case.sample.traits]


@pytest.mark.parametrize(
    ("body", "inputs", "shapes", "relation", "holds"),
    [
        (
            "x.split(y.tolist())",
            "torch.randn(9), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            "y holds lengths that sum to x.shape[0]",
            lambda x, y: y.sum() == len(x),
        ),
        (
            "[x[a:b] for a, b in zip(y, y[1:])]",
            "torch.randn(9), torch.tensor([0, 4, 9])",
            "({0: n}, {0: m + 1})",
            "y holds offsets that rise from 0 to x.shape[0]",
            lambda x, y: y[0] == 0 and y[-1] == len(x) and (y.diff() >= 0).all(),
        ),
        (
            "x.split(y.prod(1).tolist())",
            "torch.randn(7), torch.tensor([[1, 3], [2, 2]])",
            "({0: n}, {0: m})",
            "the products of the rows of y sum to x.shape[0]",
            lambda x, y: y.prod(1).sum() == len(x),
        ),
        (
            "x[:, : y.max()]",
            "torch.randn(3, 7), torch.tensor([7, 2, 4])",
            "({0: n, 1: m}, {0: n})",
            "y holds lengths that fit in x.shape[1]",
            lambda x, y: y.max() <= x.shape[1],
        ),
        (
            "x * y",
            "torch.randn(2, 3), torch.tensor([[1, 1, 1], [1, 0, 0]])",
            "({0: n, 1: m}, {0: n, 1: m})",
            "y is a mask that marks a prefix of each row",
            lambda x, y: (y.diff() <= 0).all(),
        ),
        (
            "x + F.embedding(y, torch.ones(37, 1)).sum()",
            "torch.randn(2), torch.tensor([[5, 9, 3], [2, 8, 7]])",
            "(None, {0: n, 1: m})",
            "y holds integers from 0 to 36",
            lambda x, y: y.max() <= 36,
        ),
        (
            "x + y.view(len(x), 3).sum(1)",
            "torch.randn(4), torch.randn(12)",
            f"({{0: {DYNAMIC}}}, {{0: {DYNAMIC}}})",
            "y.shape[0] equals 3 * x.shape[0]",
            lambda x, y: len(y) == 3 * len(x),
        ),
    ],
    ids=["sum", "offsets", "grid", "fit", "mask", "ids", "derived"],
)
def test_relation_is_found_and_kept(load, body, inputs, shapes, relation, holds):
    suite = suite_for(load, body, inputs, shapes, examples=80)
    assert relation in suite.space.relations()
    drawn = ordinary(suite)
    assert all(holds(*args) for args in drawn)
    assert len({tuple(args[1].shape) for args in drawn}) >= 5


def test_nested_and_keyword_inputs(load):
    source = "def forward(self, batch, *, lengths):\n    return batch['frames'][0].split(lengths.tolist())"
    model = job_for(load, source, "0")["mod"]
    shapes = {"batch": {"frames": [{0: torch.export.Dim("total", max=50)}]}, "lengths": {0: torch.export.Dim("count")}}
    job = Job(model, ({"frames": [torch.randn(9)]},), {"lengths": torch.tensor([4, 5])}, shapes, examples=40)
    with contained():
        suite = prepare(job)
        suite.fill()
    assert suite.space.relations() == ["lengths holds lengths that sum to batch['frames'][0].shape[0]"]
    assert suite.ranges()["total"] == (1, 50)


def test_sizes_aim_at_both_ends_and_around_each_constant(load):
    shapes = "({0: torch.export.Dim('t', min=3, max=5000)},)"
    suite = suite_for(load, "x[: len(x) // self.hop * self.hop]", "torch.randn(400)", shapes, "hop=317", signature="x")
    assert {3, 316, 317, 318, 634, 635, 5000} <= {len(x) for (x,) in ordinary(suite)}


def test_inputs_that_would_exhaust_memory_are_dropped(load):
    suite = suite_for(load, "torch.zeros(int(x.exp().sum()))", "torch.rand(3)", "None", signature="x", examples=100)
    assert len(suite.cases) > 50
    assert max(x.exp().sum() for (x,) in ordinary(suite)) <= 2e8


def test_sizes_aim_at_a_stored_table_and_at_joint_tests(load):
    shapes = "({0: torch.export.Dim('t', min=2, max=900), 1: torch.export.Dim('w', min=2, max=900)},)"
    body = "x if len(x) > self.table.size(0) or (len(x) == 23 and x.shape[1] == 23) else -x"
    suite = suite_for(load, body, "torch.randn(3, 3)", shapes, "table=torch.ones(217)", signature="x")
    drawn = {tuple(x.shape) for (x,) in ordinary(suite)}
    assert {216, 217, 218} <= {rows for rows, _ in drawn}
    assert {(23, 23), (23, 22), (24, 23)} <= drawn


def test_integers_that_look_like_a_mask_get_other_values_too(load):
    suite = suite_for(load, "x * 2", "torch.tensor([[0, 1, 1, 0]])", "({1: n},)", signature="x")
    assert any(case.sample.args[0].max() > 1 for case in suite.cases)


def test_example_may_hold_the_largest_integer(load):
    suite = suite_for(load, "x.clamp(max=9)", "torch.tensor([3, 2**63 - 1, 5])", "None", signature="x", examples=8)
    assert max(sample.args[0].max() for sample in suite.more_samples(100)) == 2**63 - 1


def test_floats_hit_a_huge_constant_and_hold_several_nans(load):
    suite = suite_for(load, "x == -3e38", "torch.randn(5, 4)", "None", signature="x", examples=8)
    drawn = [sample.args[0] for sample in suite.more_samples(300)]
    assert any((x == -3e38).any() for x in drawn) and any(x.isnan().sum() > 1 for x in drawn)
