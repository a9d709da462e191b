"""Repairs models that no pattern was written for: respelled corpus cases, and generated ones.

Each result is compared with the original on the model's own draw(), apart from autofix's fuzzer.
"""

import argparse
import hashlib
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import corpus_cases as corpus
import torch
from grammar import models
from respelling import respell

import autofix
from autofix.diagnose.export import quiet
from autofix.inputs.generate import from_strategy


def load_text(text, folder):
    path = Path(folder, f"case_{hashlib.sha256(text.encode()).hexdigest()[:10]}.py")
    path.write_text(text)
    return corpus.load(path)


def outcome(text, folder, examples):
    """repaired, fine, refused, inconclusive, WRONG or CRASHED, and the case's file."""
    torch.set_num_threads(1)
    case = load_text(text, folder)
    job = case.build()
    try:
        report = autofix.report(autofix.repair(**job, target=getattr(case, "TARGET", "export"), examples=examples))
    except autofix.RepairError as error:
        return error.report.verdict, case.__file__
    except Exception as error:
        return "CRASHED", f"{case.__file__}: {error!r}"
    try:
        with quiet():
            corpus.assert_equal_on_draws(case, report.exported_program.module(), 20)
    except Exception as error:
        return "WRONG", f"{case.__file__}: {error}"
    return "repaired" if report.fixes else "fine", case.__file__


def respelled(path, seed, folder):
    original = corpus.load(path)

    def is_same_model(text):
        try:
            case = load_text(text, folder)
            corpus.assert_equal_on_draws(original, lambda *args, **kwargs: case.build()["mod"](*args, **kwargs), 8)
        except Exception:
            return False
        return True

    return respell(path.read_text(), random.Random(f"{seed} {path.stem}"), is_same_model)


def generated(count, seed):
    distinct = list(dict.fromkeys(from_strategy(models, 3 * count + 10, seed)))
    return random.Random(seed).sample(distinct, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["respelled", "generated"])
    parser.add_argument("--count", type=int, default=500, help="of generated models")
    parser.add_argument("--examples", type=int, default=60, help="the fuzzer's budget")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    folder, counts = tempfile.mkdtemp(prefix="autofix-cases-"), Counter()
    if options.kind == "generated":
        texts = generated(options.count, options.seed)
    else:
        texts = [respelled(path, options.seed, folder) for path in corpus.case_paths(["core", "traps", "field"])]
    # ProcessPoolExecutor hangs in Python 3.11 once its workers have been retired.
    with get_context("spawn").Pool(options.jobs, maxtasksperchild=60) as pool:
        for result, detail in pool.imap(partial(outcome, folder=folder, examples=options.examples), texts):
            counts[result] += 1
            if result not in ("repaired", "fine"):
                print(f"{counts.total():4} {result}: {detail}", flush=True)
    print(
        f"of {len(texts)} {options.kind} models: "
        + ", ".join(f"{count} {result}" for result, count in counts.most_common())
    )
    return int(bool(counts["WRONG"] + counts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main())
