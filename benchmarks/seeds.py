"""Repairs each corpus case once, then puts that repair to the fuzzer under other seeds. None should be rejected."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import corpus_cases as corpus
import torch

from autofix.job import Job
from autofix.search.attempt import Examiner
from autofix.search.session import contained, prepare, run_repair


def rejections(path, seeds):
    """None if the case is not repaired at all."""
    torch.set_num_threads(1)
    case = corpus.load(path)
    built = case.build()
    job = Job(
        built["mod"], built["args"], built["kwargs"], built["dynamic_shapes"], target=getattr(case, "TARGET", "export")
    )
    result = run_repair(job)
    if not result.report:
        return None
    found = []
    for seed in range(1, seeds):
        with contained():
            other = replace(job, seed=seed)
            (suite := prepare(other)).fill()
            examiner = Examiner(other, suite)
            finding = examiner.compare(result.ending.attempt, result.ending.finding.program)
        if not finding.holds:
            found.append(f"seed {seed}: {finding.failure.stage}: {finding.failure.difference}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["core", "fine", "traps", "field", "qwen3_omni_audio"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    paths, repairs, rejected = corpus.case_paths(options.names), 0, 0
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for path, found in zip(paths, pool.map(rejections, paths, [options.seeds] * len(paths))):
            print(f"{path.stem}: {'not repaired' if found is None else '; '.join(found) or 'holds'}", flush=True)
            repairs, rejected = repairs + (found is not None), rejected + bool(found)
    print(f"{rejected} of {repairs} repairs rejected under any of {options.seeds} seeds")
    return int(rejected > 0)


if __name__ == "__main__":
    sys.exit(main())
