"""Repairs every corpus case, and checks it against its expected verdict and patterns.

A case defines build(), the keyword arguments of torch.export.export, and draw(rng), a fresh valid (args, kwargs).
autofix never sees draw(): it is used here to test the repair apart from autofix's own fuzzer.
"""

import argparse
import copy
import importlib.util
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
EXPECTED = FOLDER / "expected.json"
FORMAT_VERSION = 1
DRAWS = 30
SECONDS_PER_CASE = 400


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


def repair_case(path, seed):
    import torch

    import autofix

    torch.set_num_threads(1)
    case = load(path)
    job = case.build()
    try:
        fixed = autofix.repair(**job, target=getattr(case, "TARGET", "export"), seed=seed)
    except autofix.RepairError as error:
        return {"verdict": error.report.verdict, "patterns": []}
    report = autofix.report(fixed)
    program = torch.export.export(**job | {"mod": fixed, "dynamic_shapes": report.dynamic_shapes})
    assert_equal_on_draws(case, program.run_decompositions().module(), DRAWS)
    return {"verdict": report.verdict, "patterns": sorted({fix.pattern for fix in report.fixes})}


def in_own_process(path, seed):
    command = [sys.executable, __file__, "--child", str(path), "--seed", str(seed)]
    start = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_PER_CASE)
    except subprocess.TimeoutExpired:
        return {"verdict": "timed out"}, SECONDS_PER_CASE
    if done.returncode:
        return {"verdict": "failed", "error": done.stderr[-600:]}, time.monotonic() - start
    return json.loads(done.stdout.splitlines()[-1]), time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases or folders; by default every case expected to hold")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--update", action="store_true", help="accept the results as the expected ones")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("\n" + json.dumps(repair_case(options.child, options.seed)))
        return 0

    expected = json.loads(EXPECTED.read_text())["cases"]
    paths = case_paths(options.names)
    if not options.names:  # a refusal takes the longest, and has nothing to lose
        paths = [path for path in paths if expected.get(path.stem, {}).get("verdict") in ("verified", "unchanged")]
    if not paths:
        parser.error("no such case")
    differing = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for path, (result, seconds) in zip(paths, pool.map(lambda path: in_own_process(path, options.seed), paths)):
            wanted = expected.get(path.stem)
            if options.update and "patterns" in result:
                wanted = expected[path.stem] = result
            differing += result != wanted
            remark = ", ".join(result["patterns"]) if result == wanted else f"got {result}, expected {wanted}"
            print(f"{result['verdict']:13}{seconds:5.0f} s  {path.parent.name}/{path.stem}: {remark}", flush=True)
    if options.update:
        rows = ",\n".join(f"    {json.dumps(name)}: {json.dumps(expected[name])}" for name in sorted(expected))
        EXPECTED.write_text(f'{{\n  "version": {FORMAT_VERSION},\n  "cases": {{\n{rows}\n  }}\n}}\n')
    print(f"{len(paths) - differing} of {len(paths)} as expected")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
