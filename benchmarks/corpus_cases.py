"""Loads the cases of the corpus for the benchmarks."""

import copy
import importlib.util
import random
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

FOLDER = Path(__file__).parents[1] / "corpus"
EXPECTED = FOLDER / "expected.json"


def case_paths(names=()):
    paths = sorted(FOLDER.glob("*/*.py"))
    return [path for path in paths if not names or path.stem in names or path.parent.name in names]


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_equal_on_draws(case, function, count, seed=0):
    original, rng = case.build()["mod"], random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(count):
        args, kwargs = case.draw(rng)
        with torch.no_grad():
            want = copy.deepcopy(original)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            got = function(*args, **kwargs)
        assert_equal(got, want)


def assert_equal(got, want):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor) and b.is_floating_point():
            scale = b[b.abs() < 1e4].abs().max().item() if (b.abs() < 1e4).any() else 0
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4 * scale + 1e-7, equal_nan=True)
        else:
            torch.testing.assert_close(a, b, rtol=0, atol=0)
