"""Repeats a comparison on another device and in other float types."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from autofix.diagnose.export import Adapt, Program, as_it_is, export
from autofix.diagnose.obstacle import Obstacle
from autofix.errors import InputError
from autofix.inputs.sample import Sample, Trait, is_float
from autofix.job import Job
from autofix.running.reference import moved
from autofix.running.suite import Case, Suite
from autofix.source.patchset import PatchSet
from autofix.targets import find_target
from autofix.verification.verifier import Excused, Failure, Verifier

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """With TF32, a right rewrite differs from the original by more than many wrong ones do."""
    # Those that others inherit from come first.
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [torch.backends, cudnn, torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    matmul = None
    with contextlib.suppress(RuntimeError):  # torch refuses to mix its older switches with `fp32_precision`
        matmul = torch.get_float32_matmul_precision()
    precisions = [backend.fp32_precision for backend in backends]
    try:
        cudnn.allow_tf32 = False  # export reads the older switch, and raises if the two disagree
        if matmul not in (None, "highest"):
            torch.set_float32_matmul_precision("highest")
        for backend in backends:
            if backend.fp32_precision == "tf32":
                backend.fp32_precision = "ieee"
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in precisions[-2:]
        if matmul not in (None, "highest"):
            torch.set_float32_matmul_precision(matmul)
        for backend, precision in zip(backends, precisions):
            backend.fp32_precision = precision


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def home_name(job: Job) -> str:
    floats = [each for each in (*job.module.parameters(), *Sample(job.args, job.kwargs).leaves) if is_float(each)]
    return f"{device_name(job.home)} {str(floats[0].dtype).removeprefix('torch.') if floats else 'float32'}"


def placements(job: Job) -> list[tuple[torch.device, torch.dtype | None]]:
    """Where `device=` asks for a comparison, beyond the one on the model's own device."""
    if job.device is None:
        return []
    device = torch.device(job.device)
    if device.type == "cuda":
        return [(torch.device("cuda", device.index or 0), dtype) for dtype in FLOAT_TYPES]
    return [] if device == job.home else [(device, None)]


@dataclass
class Elsewhere:
    largest_errors: dict[str, float] = field(default_factory=dict)
    not_run: list[str] = field(default_factory=list)
    problem: Failure | Obstacle | None = None


def compare_elsewhere(
    job: Job,
    suite: Suite,
    build: Callable[[], nn.Module],
    spec: Any,
    patches: PatchSet,
    exported: bool = True,
    adapt: Adapt = as_it_is,
    cases: list[Case] | None = None,
    example: Sample | None = None,
) -> Elsewhere:
    result = Elsewhere()
    for index, (device, dtype) in enumerate(placements(job)):
        where = f"{device_name(device)} {str(dtype or 'own dtype').removeprefix('torch.')}"
        try:
            reference = suite.reference.placed(device, dtype)
        except InputError as error:
            if index == 0:
                raise InputError(f"on {where}, {error}") from None
            result.not_run.append(f"not on {where}, where the original itself fails")
            continue
        samples = [
            case.sample.to(dtype=dtype) for case in cases or suite.cases if Trait.STRAY not in case.sample.traits
        ]
        placed = [Case(sample, None) for sample in samples if _survives_rounding(sample, suite, dtype)]
        verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
        problem: Failure | Obstacle | None = verifier.eager(adapt(_built_there(build, device, dtype)), placed)
        if problem is None and exported:
            there = functools.partial(_built_there, build, device, dtype)
            program = export(
                there,
                (example or reference.example).to(device, dtype),
                spec,
                job,
                find_target(job.target),
                patches,
                suite,
                adapt,
            )
            problem = verifier.program(program, placed, Excused()) if isinstance(program, Program) else program
        if isinstance(problem, Failure):
            result.problem = _placed(problem, where, dtype)
        elif problem:
            result.problem = replace(problem, message=f"on {where}, {problem.message}")
        if problem:
            break
        result.largest_errors[where] = verifier.comparison.largest_error
    return result


def _built_there(build: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    return moved(build(), device, dtype)


def _survives_rounding(sample: Sample, suite: Suite, dtype: torch.dtype | None) -> bool:
    """Rounded values may index elsewhere, so they too meet the CPU first."""
    given = suite.reference.example.leaves
    back = [leaf.to(like.dtype) if is_float(leaf) else leaf for leaf, like in zip(sample.leaves, given)]
    return dtype in (None, torch.float32) or suite.reference.accepts(sample.with_leaves(back))


def _placed(failure: Failure, where: str, dtype: torch.dtype | None) -> Failure:
    def retry(sample: Sample) -> Failure | None:
        found = failure.retry(sample.to(dtype=dtype))
        return _placed(found, where, dtype) if found else None

    return replace(failure, stage=f"{failure.stage} on {where}", retry=retry)
