"""Runs what needs a GPU: corpus repairs, the tests marked `gpu`, and the timing of the padded front end."""

import argparse
import contextlib
import copy
import io
import multiprocessing
import os
import random
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpus_cases as corpus
import padding
import torch
from torch.utils._pytree import tree_map_only

import autofix
from autofix.verification.devices import without_tf32

ROOT = Path(__file__).parents[1]
EVERYTHING = ["tests", "core", "field", "core:host", "core:padded", "timing"]
WAYS = {
    "": {},
    "host": {},
    "padded": {"sizes": "padded"},
    "static": {"sizes": "static"},
    "onnx": {"target": "onnx"},
    "aoti": {"target": "aoti"},
    "compile": {"target": "compile"},
}
"""What may follow a case or a folder, after a colon. With `host`, the model stays on the CPU."""
DRAWS = 10
FASTER, OVERHEAD = 2, 1.35
"""The goals for the padded front end: against the original, and against its convolutions alone."""


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def on_device(job, device):
    """Return the job with its model and inputs on the device, or None if the case itself then mixes devices."""
    job = job | moved({"args": job["args"], "kwargs": job.get("kwargs") or {}}, device)
    try:
        with torch.no_grad():
            copy.deepcopy(job["mod"].to(device))(*copy.deepcopy(job["args"]), **copy.deepcopy(job["kwargs"]))
    except (RuntimeError, TypeError):
        return None
    return job


def repair(name, way, options):
    case = corpus.load(*corpus.case_paths([name]))
    there = None if way == "host" else on_device(case.build(), options.device)
    settings = {"target": getattr(case, "TARGET", "export"), **getattr(case, "OPTIONS", {}), **WAYS[way]}
    fixed = autofix.repair(**there or case.build(), **settings, device=options.device, examples=options.examples)
    report = autofix.report(fixed)
    errors = ", ".join(f"{where.split()[-1]} {error:.0e}" for where, error in list(report.largest_errors.items())[1:])
    print(f"{report.verdict} from the {'device' if there else 'CPU'}: {errors}")
    if there and hasattr(case, "draw") and report.initial_state is None and settings.get("sizes") != "static":
        assert_equal_on_draws(case, report, "sizes" in settings, options.device)


def assert_equal_on_draws(case, report, is_padded, device):
    """Compare the program with the original apart from the fuzzer, on the case's own inputs."""
    original, rng = case.build()["mod"].to(device), random.Random(0)
    for _ in range(DRAWS):
        args, kwargs = moved(case.draw(rng), device)
        with torch.no_grad(), without_tf32():
            want = copy.deepcopy(original)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            got = copy.deepcopy(report.exported_program.module())(*args, **kwargs)
        corpus.assert_equal(*moved((autofix.trim(*got) if is_padded else got, want), "cpu"))


def tests(options):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/test_devices.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    print(done.stdout.strip())
    done.check_returncode()


def timing(options):
    rows = padding.front_end(options.device, 20 if options.device == "cuda" else 1, options.channels)
    for (clips, frames), (original, _, padded, alone) in zip(padding.CLIPS, rows):
        outcome = "met" if original / padded >= FASTER and padded / alone <= OVERHEAD else "missed"
        print(f"{clips} x {frames}: {original / padded:.2f}x faster, {padded / alone:.2f}x the convolutions: {outcome}")


def run_part(part, options, sender):
    torch.set_num_threads(1)
    name, _, way = part.partition(":")
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            {"tests": tests, "timing": timing}.get(name, lambda _: repair(name, way, options))(options)
            has_passed = True
        except BaseException as error:
            print(error if isinstance(error, autofix.RepairError) else traceback.format_exc())
            has_passed = False
    sender.send((has_passed, text.getvalue().strip()))


def in_child(part, options, deadline):
    """Return whether the part passed, and write what it printed. A device-side assert ruins only that process."""
    context, start = multiprocessing.get_context("forkserver"), time.monotonic()
    has_passed, text = False, "out of time"
    if start < deadline:
        receiver, sender = context.Pipe(duplex=False)
        (child := context.Process(target=run_part, args=(part, options, sender))).start()
        sender.close()
        try:
            has_passed, text = receiver.recv() if receiver.poll(deadline - start) else (has_passed, text)
        except EOFError:
            text = "the process died"
        child.kill()
    text = f"\n\n```\n{text}\n```\n" if "\n" in text else f" {text}"
    with options.output.open("a") as file:
        file.write(f"- `{part}` {'passed' if has_passed else 'FAILED'} in {time.monotonic() - start:.0f} s:{text}\n")
    return has_passed


def parts_of(names):
    for name, colon, way in (each.partition(":") for each in names):
        found = [name] if name in ("tests", "timing") else [path.stem for path in corpus.case_paths([name])]
        if not found or way not in WAYS:
            sys.exit(f"{name + colon + way} names no case or folder of the corpus, or no way to run it")
        yield from (each + colon + way for each in found if not each.startswith("_"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=EVERYTHING, help=f"default: {' '.join(EVERYTHING)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script")
    parser.add_argument("--channels", type=int, default=padding.CHANNELS)
    parser.add_argument("--examples", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=480, help="for all but the timing")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device here")
    card = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    options.output.write_text(f"# autofix {autofix.__version__} on {card}, torch {torch.__version__}\n\n")
    parts, deadline = list(parts_of(options.parts)), time.monotonic() + options.seconds
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that these imports leave CUDA usable after a fork
    multiprocessing.set_forkserver_preload(["autofix.api", "torch._dynamo", "torch._inductor.decomposition"])
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda part: in_child(part, options, deadline), [p for p in parts if p != "timing"]))
    if "timing" in parts:  # alone, so that nothing disturbs it
        passed.append(in_child("timing", options, time.monotonic() + 120))
    print(f"{sum(passed)} of {len(passed)} passed; wrote {options.output}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
