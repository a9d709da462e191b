"""The speed of autofix and of what it makes, each as a ratio from one run."""

import argparse
import statistics
import tempfile
import textwrap
import time
from collections import defaultdict

import torch
from generality import corpus, load_text

import autofix
from autofix.diagnose.export import quiet
from autofix.rewrite.catalog import catalog

HEADER = """\
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

n, m = torch.export.Dim("n", min=2, max=4096), torch.export.Dim("m", min=1, max=64)
"""
MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range({layers}))
        self.gru, self.ramps = nn.GRU(512, 512), {{}}

    def forward(self, x, lengths):
{body}
"""
# Each works on 1,024 rows of 512 features, in 8 segments.
BODIES = {
    "branches": [
        "return self.mlp(x) if x.abs().mean() > 0.1 else -x",
        "if x.shape[0] % 48:\n    x = F.pad(x, (0, 0, 0, 48 - x.shape[0] % 48))\nreturn self.mlp(x)",
    ],
    "loops": [
        "for _ in range(lengths[0].item() // 32 + 2):\n    x = x + self.mlp(x)\nreturn x",
    ],
    "batched": ["return torch.cat([self.mlp(part - part.mean(0)) for part in x.split(256)])"],
    "ragged": [
        "return self.mlp(pad_sequence(x.split(lengths.tolist()), batch_first=True))",
        "parts = self.mlp(x)[None, None].split(lengths.tolist(), dim=2)\n"
        "return torch.cat([F.scaled_dot_product_attention(s, s, s) for s in parts], dim=2)",
    ],
    "sizes": ["return self.mlp(x[: int(len(x) * 0.75)]) / math.sqrt(len(x))"],
    "operators": ["return F.max_pool1d(self.mlp(x).T, 2)"],
    "state": [
        "rows = x.shape[0]\nif rows not in self.ramps:\n    self.ramps[rows] = torch.arange(rows)[:, None] / rows\n"
        "return self.mlp(x + self.ramps[rows])"
    ],
    "libraries": [
        "return self.gru(x[:, None].expand(-1, 4, -1))[0]",
        "return self.mlp(x - torch.from_numpy(np.mean(x.numpy(), axis=0)))",
    ],
    "ranks": ["return self.mlp(x[:, None, None, None].repeat(1, 1, 2, 1, 1))"],
    "backends": ["return self.mlp(x[torch.searchsorted(lengths.cumsum(0), torch.arange(x.shape[0]))])"],
}
TARGETS = {"ranks": "tensorrt", "backends": "tensorrt"}


def job_of(body, folder, layers=0, filler=""):
    text = HEADER + filler + MODEL.format(layers=layers, body=textwrap.indent(body, " " * 8))
    module = load_text(text, folder)
    torch.manual_seed(0)
    example = torch.randn(12, 512), torch.tensor([5, 3, 4])
    return {"mod": module.Model().eval(), "args": example, "dynamic_shapes": ({0: module.n}, {0: module.m})}


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def against(original, others, inputs, rounds=41):
    """Median ratios to the original's time, taking turns so that drift hits all alike."""
    with torch.no_grad():
        times = [[seconds(function, *inputs) for function in (original, *others)] for _ in range(rounds + 1)][1:]
    return [statistics.median(row[place] / row[0] for row in times) for place in range(1, len(others) + 1)]


def repaired_models(folder):
    inputs = torch.randn(1024, 512), torch.tensor([128, 120, 136, 128, 124, 132, 128, 128])
    ratios = defaultdict(list)
    print("| Family | Patterns | Exported program | Eager |\n|---|---|---|---|")
    for family, bodies in BODIES.items():
        used = set()
        for body in bodies:
            job = job_of(body, folder)
            fixed = autofix.repair(**job, examples=24, target=TARGETS.get(family, "export"))
            report = autofix.report(fixed)
            used |= {fix.pattern for fix in report.fixes}
            ratios[family].append(against(job["mod"], [report.exported_program.module(), fixed], inputs))
        assert any(f".{family}." in type(catalog()[name]).__module__ for name in used), f"no fix from {family}"
        print(f"| {family} | {', '.join(sorted(used))} | {means(ratios[family])} |", flush=True)
    print(f"| all | | {means([row for rows in ratios.values() for row in rows])} |")


def means(rows):
    return " | ".join(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows))


def growth(folder):
    body = "for layer in self.layers:\n    x = x + layer(x)[: int(len(x))].tanh()\nreturn x if x.sum() > 0 else -x"

    def repair_time(layers, lines):
        filler = "".join(f"\ndef unused_{i}(x):\n    y = x + {i}\n    return y\n" for i in range(lines // 4))
        return seconds(autofix.repair, **job_of(body, folder, layers, filler))

    repair_time(1, 0)  # the first export of a process loads much of torch
    base = repair_time(4, 2000)
    print("| Ten times the | Time of a repair |\n|---|---|")
    print(f"| layers (4 to 40) | {repair_time(40, 2000) / base:.1f}x |")
    print(f"| lines (2,000 to 20,000) | {repair_time(4, 20000) / base:.1f}x |")


def draft_export(names):
    right, paths = 0, corpus.case_paths(names)
    for path in paths:
        case = corpus.load(path)
        try:
            with quiet():
                corpus.assert_equal_on_draws(case, torch.export.draft_export(**case.build()).module(), 30)
            right += 1
        except Exception:
            continue
    print(f"torch.export.draft_export is right on {right} of {len(paths)} cases")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["models", "growth", "draft"])
    parser.add_argument("names", nargs="*", default=["core", "field", "traps"], help="corpus folders, for draft")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "draft":
            return draft_export(options.names)
        return repaired_models(folder) if options.part == "models" else growth(folder)


if __name__ == "__main__":
    main()
