"""Runs everything that needs a GPU, within ten minutes, and writes the results to one file."""

import argparse
import contextlib
import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpus_cases as corpus
import padding
import torch

import autofix

ROOT = Path(__file__).parents[1]
FIELD = ["empty_proposal_head", "equilibrium_layer", "graph_attention_readout", "streaming_gru_detector"]
REPAIR_SECONDS, TIMING_SECONDS = 330, 240
FASTER, OVERHEAD = 2, 1.35
"""The goals for the padded front end: against the original, and against its convolutions alone."""


def repair(name, device):
    case = corpus.load(*corpus.case_paths([name]))
    report = autofix.report(
        autofix.repair(**case.build(), target=getattr(case, "TARGET", "export"), device=device, examples=20)
    )
    print(f"{report.verdict}: " + ", ".join(f"{where} {error:.1e}" for where, error in report.largest_errors.items()))


def timing(device, channels):
    with contextlib.redirect_stdout(io.StringIO()) as table:
        rows = padding.front_end(device, 20 if device == "cuda" else 1, channels)
    print(table.getvalue())
    for (clips, frames), (original, _, padded, alone) in zip(padding.CLIPS, rows):
        outcome = "met" if original / padded >= FASTER and padded / alone <= OVERHEAD else "missed"
        print(
            f"- {clips} x {frames}: {original / padded:.2f}x faster, {padded / alone:.2f}x the convolutions: {outcome}"
        )


def in_child(arguments, deadline):
    """Return whether it succeeded, and what it printed. A device-side assert ruins only that process."""
    try:
        limit = max(deadline - time.monotonic(), 0)
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=limit, cwd=ROOT)
    except subprocess.TimeoutExpired:
        return False, "out of time"
    errors = done.stderr.strip().splitlines()[-12:] if done.returncode else []
    return not done.returncode, "\n".join([done.stdout.strip(), *errors]).strip()


def run_all(options):
    names = options.cases or [*(path.stem for path in sorted(ROOT.glob("corpus/core/*.py"))), *FIELD]
    own = [__file__, "--device", options.device, "--channels", str(options.channels), "--part"]
    parts = [["-m", "pytest", "-q", "-m", "gpu", "tests/test_devices.py"], *([*own, name] for name in names)]
    deadline = time.monotonic() + REPAIR_SECONDS
    with ThreadPoolExecutor(options.jobs) as pool:
        tests, *repairs = pool.map(lambda part: in_child(part, deadline), parts)
    timed = in_child([*own, "timing"], time.monotonic() + TIMING_SECONDS)  # alone, so that nothing disturbs it
    card = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    lines = [f"# autofix {autofix.__version__} on {card}, torch {torch.__version__}", "", "## Repairs", ""]
    lines += [f"- `{name}` {text}" for name, (_, text) in zip(names, repairs)]
    lines += ["", "## Tests", "", "```", tests[1], "```", "", "## The padded front end", "", timed[1], ""]
    options.output.write_text("\n".join(lines))
    print(f"wrote {options.output}")
    return all(has_passed for has_passed, _ in (tests, *repairs, timed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="instead of core and some of field")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script")
    parser.add_argument("--channels", type=int, default=padding.CHANNELS)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device here")
    if options.part is None:
        sys.exit(not run_all(options))
    timing(options.device, options.channels) if options.part == "timing" else repair(options.part, options.device)


if __name__ == "__main__":
    main()
