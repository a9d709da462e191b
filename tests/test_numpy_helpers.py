"""The helpers that stand for numpy's functions, against numpy itself."""

import itertools

import numpy as np
import pytest
import torch
from support import exported, job_for

import autofix
from autofix.patterns.libraries import runtime_numbers as numbers

SPECIAL = [0.0, 1.0, -2.5, np.inf, -np.inf, np.nan]


def assert_equal(got, want):
    torch.testing.assert_close(got, torch.from_numpy(np.asarray(want)), equal_nan=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    for rows, widths in itertools.product((1, 2, 3), (0, 2, (1, 7), (2,), ((0, 1), (5, 0)), ((3, 4),), ((1,), (2,)))):
        values = np.arange(rows * 2).reshape(rows, 2) + 1
        assert_equal(numbers._padded(torch.from_numpy(values), widths, mode), np.pad(values, widths, mode))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolve(mode):
    rng = np.random.default_rng(0)
    for size, width, last in itertools.product(range(1, 6), range(1, 6), (1, np.inf)):
        values, kernel = rng.normal(size=size), np.append(rng.normal(size=width - 1), last)
        got = numbers._convolved(torch.from_numpy(values), torch.from_numpy(kernel), mode)
        assert_equal(got, np.convolve(values, kernel, mode))


def test_interp():
    points = np.array([*SPECIAL, 0.5, 2, 3])
    for knots in ([1.0], [0.0, 1.0], [0.0, 1.0, 1.0], [0.0, 0.0, 2.0], [-np.inf, 0.0, np.inf]):
        for values in itertools.product(SPECIAL, repeat=len(knots)):
            got = numbers._interpolated(*(torch.tensor(each, dtype=torch.float64) for each in (points, knots, values)))
            assert_equal(got, np.interp(points, knots, values))
    with pytest.raises(RuntimeError):
        numbers._interpolated(torch.zeros(1), torch.tensor([1.0, 0.0]), torch.zeros(2))


@pytest.mark.breadth
@pytest.mark.parametrize(
    "code",
    [
        "np.column_stack([np.digitize(a[:, 0], [1, 0.1]), np.minimum.accumulate(a, axis=1)[:, -1]])",
        "np.insert(np.concatenate(np.unique(a.argmax(1), return_inverse=True, return_counts=True)), 0, -1)",
        "np.union1d(np.setdiff1d(np.arange(4), a.argmax(1)), np.intersect1d(a.argmin(1), np.delete(a.argmax(1), 0)))",
        "np.stack([a * scale for scale in range(3)], axis=1)",
        "np.convolve(np.pad(a[:, 0], 2, mode='reflect'), np.ones(3) / 3, mode='same')",
        "np.append(np.bincount(a.argmax(1), minlength=4), 1.5)",
        "np.interp(a[::-1, ::-1], np.arange(3), np.interp([0, 1, 2], [0, 0.2, 2], [1, 2, 5]))",
    ],
)
def test_model_that_calls_them_is_repaired(load, code):
    methods = f"def forward(self, x):\n    a = x.numpy()\n    return torch.from_numpy({code})"
    job = job_for(load, methods, "torch.randn(5, 4)", "({0: n},)")
    fixed = autofix.repair(**job, examples=16)
    assert len(autofix.report(fixed).assumptions) == code.count("np.arange(3)")
    program = exported(fixed, job)
    for x in (torch.randn(1, 4), torch.randn(9, 4)):
        torch.testing.assert_close(program(x), job["mod"](x))


def test_digitize():
    with_nan = [np.nan], [np.nan, np.nan], [0.0, 1.0, np.nan], [np.nan, 1.0, 0.0]
    for edges, right in itertools.product(
        ([], [0.0], [-2.5, 0.0, 0.0, 1.0], [np.inf, 1.0, 0.1], [1, 1], [1, 0], *with_nan), (False, True)
    ):
        for values in (np.array([*SPECIAL, 0.1], dtype=np.float32), np.array([-1, 0, 1, 2**53 + 1])):
            got = numbers._digitized(torch.from_numpy(values), numbers._as_array(edges), right)
            assert_equal(got, np.digitize(values, edges, right))


def test_delete():
    values = np.arange(12).reshape(3, 4)
    for places, axis in itertools.product((0, -1, [2, 0, 2], []), (None, 0, -1)):
        got = numbers._deleted(torch.from_numpy(values), torch.tensor(places, dtype=torch.long), axis)
        assert_equal(got, np.delete(values, places, axis))
