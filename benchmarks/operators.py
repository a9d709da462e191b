"""Runs torch's common operators through a target, one call at a time, and counts those that autofix leaves blocked."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch
from generality import load_text

import autofix

MODEL = """\
import torch
import torch.nn.functional as F


class Call(torch.nn.Module):
    def forward(self, x, y, ids, a, image, wave):
        spd = a @ a.mT + torch.eye(3)
        z = torch.complex(x, y)
        result = {call}
        parts = result if isinstance(result, (tuple, list)) else [result]
        return [torch.view_as_real(part) if part.is_complex() else part for part in parts]


def inputs(n, t):
    floats = [torch.randn(n, *shape) for shape in ([6], [6], [3, 3], [2, 6, t], [4 * t])]
    return (*floats[:2], torch.randint(6, (n, 6)), *floats[2:]), {{}}
"""


def outcome(call, target, folder):
    """Return fine, repaired, refused or inconclusive, and the patterns or the blocker."""
    torch.manual_seed(0)
    unused = [
        line for name in ("spd", "z") for line in MODEL.splitlines(True) if f" {name} = " in line and name not in call
    ]
    case = load_text("".join(line for line in MODEL.splitlines(True) if line not in unused).format(call=call), folder)
    n, t = torch.export.Dim("n", min=2, max=8), torch.export.Dim("t", min=4, max=12)
    shapes = *[{0: n}] * 4, {0: n, 3: t}, {0: n, 1: 4 * t}
    try:
        fixed = autofix.repair(case.Call(), *case.inputs(3, 7), dynamic_shapes=shapes, target=target, examples=24)
    except autofix.RepairError as error:
        return error.report.verdict, error.report.blockers[-1].message if error.report.blockers else error.report.notes
    fixes = autofix.report(fixed).fixes
    return "repaired" if fixes else "fine", ", ".join(fix.pattern for fix in fixes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the calls that hold one of these")
    parser.add_argument("--target", default="onnx")
    options = parser.parse_args()
    lines = Path(__file__).with_name("operator_calls.txt").read_text().splitlines()
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for call in (line for line in lines if line[0] != "#" and any(word in line for word in options.words or [""])):
            verdict, detail = outcome(call, options.target, folder)
            counts[verdict] += 1
            print(f"{verdict:13}{call}  {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
