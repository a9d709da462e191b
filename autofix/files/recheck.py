"""Checks the patched files as written: a fresh process loads them, exports, and compares with the live repair."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autofix.cli.loading import loaded, split_reference
from autofix.diagnose.export import summary
from autofix.errors import InputError
from autofix.files.plan import HOOK, Plan
from autofix.inputs.sample import Sample
from autofix.outputs import with_selection
from autofix.padding.stage import PADDED_FILE
from autofix.session import contained
from autofix.verification.compare import Comparison, flatten
from autofix.verification.running import Runner

MOST_INPUTS = 48


def _tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, part in module.named_modules():
        for name, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}", value


def _results(program: Any, samples: Iterable[Sample], device: torch.device) -> list[dict[str, Any] | None]:
    runner = Runner(program.run_decompositions().module(), device, None)
    return [None if (outcome := runner(sample)).error else flatten(outcome.result) for sample in samples]


def problem_with(plan: Plan, reference: str, script_args: Sequence[str]) -> str | None:
    """None if the files give the program that was verified."""
    report, suite, source = plan.result.report, plan.result.suite, plan.source
    samples = [case.sample for case in suite.observed[:MOST_INPUTS]]
    with contained():
        expected = _results(report.exported_program, samples, plan.job.home)
    with tempfile.TemporaryDirectory(prefix="autofix-") as scratch:
        folder, payload = Path(scratch, "patched"), Path(scratch, "payload.pt")
        _stage(plan.layout(), source.root, folder)
        location, name = split_reference(reference)
        location = str(folder / source.entry.relative_to(source.root)) if source.entry else location
        torch.save(
            {
                "reference": f"{location}:{name}" if name else location,
                "script_args": list(script_args),
                "folder": str(folder),
                "tensors": dict(_tensors(suite.reference.pristine)),
                # Flat, because the inputs' own classes exist only once the files are loaded.
                "inputs": [sample.leaves for sample in samples],
                "expected": expected,
                "shapes_code": report.dynamic_shapes_code if plan.spec_is_new and not plan.spec_is_written else "",
                "is_padded": plan.result.is_generated,
                "outputs": plan.job.outputs if plan.keeps_outputs else None,
                "on_host": samples[0].on_host,
                "strict": plan.job.strict,
                "device": plan.job.home,
            },
            payload,
        )
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-P", "-m", __name__, str(payload)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL)
        answer = payload.with_suffix(".txt")
        if not answer.exists():
            return (done.stderr.strip().splitlines() or [f"the process ended with status {done.returncode}"])[-1]
        return answer.read_text().replace(str(folder) + os.sep, "") or None


def _stage(files: dict[Path, bytes], root: Path, folder: Path) -> None:
    """The files, with links to whatever else lies beside the originals, such as weights."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    for parent in {parent for name in files for parent in name.parents}:
        for entry in (root / parent).iterdir() if (root / parent).is_dir() else ():
            if not (folder / parent / entry.name).exists() and entry.name != "__pycache__":
                (folder / parent / entry.name).symlink_to(entry)


def _check(payload: dict[str, Any]) -> str:
    sys.path.insert(0, payload["folder"])
    if Path(payload["folder"], f"{HOOK}.py").is_file():
        importlib.import_module(HOOK)
    with loaded(payload["reference"], payload["script_args"]) as source, contained():
        job, module = source.arguments, source.arguments["mod"]
        for name, tensor in _tensors(module):
            if name in payload["tensors"]:
                tensor.data = payload["tensors"][name].data
        module = with_selection(module, payload["outputs"])
        if payload["is_padded"]:
            module = importlib.import_module(Path(PADDED_FILE).stem).padded(module)
        example = Sample(job.get("args", ()), job.get("kwargs") or {}, on_host=payload["on_host"])
        samples = [example.with_leaves(leaves) for leaves in payload["inputs"]]
        names: dict[str, Any] = {"torch": torch, "dynamic_shapes": job.get("dynamic_shapes")}
        exec(payload["shapes_code"], names)
        first = samples[0].to(payload["device"]).fresh()
        program = torch.export.export(
            module, first.args, first.kwargs, dynamic_shapes=names["dynamic_shapes"], strict=payload["strict"]
        )
        for got, want in zip(_results(program, samples, payload["device"]), payload["expected"]):
            if want is not None and got is None:
                return "their program refuses a valid input"
            if want is not None and (found := Comparison().difference(got, want, lambda place: 0.0, "")):
                return f"{found.output} {found.text}"
    return ""


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        verdict = _check(torch.load(path, weights_only=False))  # written by the parent process a moment ago
    except Exception as error:
        verdict = str(error) if isinstance(error, InputError) else summary(error)
    path.with_suffix(".txt").write_text(verdict)
