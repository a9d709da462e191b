"""Runs `autofix corpus` on this folder, and loads its cases for the benchmarks."""

import argparse
import copy
import importlib.util
import random
import sys
from pathlib import Path

from autofix.corpus.cases import Settings
from autofix.corpus.command import Options, run_corpus
from autofix.errors import InputError

FOLDER = Path(__file__).parent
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
    import torch
    from torch.utils._pytree import tree_leaves

    original, rng = case.build()["mod"], random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(count):
        args, kwargs = case.draw(rng)
        with torch.no_grad():
            want = copy.deepcopy(original)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            got = function(*args, **kwargs)
        for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
            if isinstance(b, torch.Tensor) and b.is_floating_point():
                scale = b[b.abs() < 1e4].abs().max().item() if (b.abs() < 1e4).any() else 0
                torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4 * scale + 1e-7, equal_nan=True)
            else:
                torch.testing.assert_close(a, b, rtol=0, atol=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases or folders; by default every case expected to hold")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--update", action="store_true", help="accept the results as the expected ones")
    given = parser.parse_args()
    options = Options(given.jobs, update=given.update, skip_refused=not given.names)
    try:
        return run_corpus(FOLDER, given.names, Settings(seed=given.seed), options)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
