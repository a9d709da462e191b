"""Repeats a comparison on another device and in other float types."""

from __future__ import annotations

import contextlib
import itertools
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
from autofix.running.placement import CPU, Placement
from autofix.running.reference import Reference
from autofix.running.suite import Case, Suite
from autofix.source.patchset import PatchSet
from autofix.targets import find_target
from autofix.targets.base import Target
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


def home_of(job: Job) -> Placement:
    """Return where the job has its model and each of its inputs."""
    leaves = enumerate(Sample(job.args, job.kwargs).leaves)
    on_host = frozenset(index for index, leaf in leaves if getattr(leaf, "device", None) == CPU)
    return Placement(job.home, on_host=on_host, like=job.module)


def placements(job: Job) -> list[Placement]:
    """Return where a comparison is due after the search: on the model's own device, and where `device=` asks."""
    home = [home_of(job.origin)] if job.origin else []
    if job.device is None:
        return home
    device = torch.device(job.device)
    if device.type == "cpu":
        return home + [Placement(CPU)] * (job.home != CPU)
    device = torch.device(device.type, device.index or 0)
    there = home[0] if home and home[0].device == device else Placement(device, takes_attributes=False)
    return [*home * (there not in home), *(replace(there, dtype=dtype) for dtype in FLOAT_TYPES)]


def _as_it_runs(reference: Reference, placement: Placement) -> tuple[Placement, Reference]:
    """Move the model as `Module.to` does. Where it then fails, leave lengths on the host, or take attributes along."""
    leaves = enumerate(reference.example.leaves)
    lengths = frozenset(at for at, x in leaves if isinstance(x, torch.Tensor) and x.dim() < 2 and not is_float(x))
    options = itertools.product((placement.takes_attributes, True), (placement.on_host, lengths))
    errors = []
    for takes_attributes, on_host in [] if placement.like else dict.fromkeys(options):
        try:
            tried = replace(placement, takes_attributes=takes_attributes, on_host=on_host)
            return tried, reference.placed(tried)
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return placement, reference.placed(placement)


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
    is_generated: bool = False,
) -> Elsewhere:
    """`example` replaces the suite's for export. A generated module has its dtypes written in, and one device."""
    result, target = Elsewhere(), find_target(job.target)
    samples = [case.sample for case in cases or suite.cases if Trait.STRAY not in case.sample.traits]
    for index, asked in enumerate(placements(job)):
        assert asked.device is not None
        own = home_name(job).rpartition(" ")[2]
        where = f"{device_name(asked.device)} {str(asked.dtype or own).removeprefix('torch.')}"
        if is_generated and not where.endswith(f" {own}"):
            result.not_run.append(f"not on {where}, since the padded module is generated for {own}")
            continue
        try:
            placement, reference = _as_it_runs(suite.reference, asked)
        except InputError as error:
            if index == 0 and job.origin is None:
                raise InputError(f"on {where}, {error}") from None
            result.not_run.append(f"not on {where}, where the original itself fails")
            continue

        def there(placement: Placement = placement) -> nn.Module:
            return placement.module(build())

        moved = (placement.sample(sample) for sample in samples)
        placed = [Case(sample, None) for sample in moved if _survives_rounding(sample, suite, placement.dtype)]
        verifier = Verifier(reference, suite.shapes.names, job.rtol, job.atol)
        verifier.compares_devices = job.sizes == "exact"
        problem: Failure | Obstacle | None = verifier.eager(adapt(there()), placed)
        if problem is None and exported:
            given = placement.sample(example or suite.reference.example).to(placement.device)
            program = export(there, given, spec, job, Target() if target.runs_on_cpu else target, patches, suite, adapt)
            problem = verifier.program(program, placed, Excused()) if isinstance(program, Program) else program
        if isinstance(problem, Failure):
            result.problem = _placed(problem, where, placement)
        elif problem:
            result.problem = replace(problem, message=f"on {where}, {problem.message}")
        if problem:
            break
        result.largest_errors[where] = verifier.comparison.largest_error
    return result


def _survives_rounding(sample: Sample, suite: Suite, dtype: torch.dtype | None) -> bool:
    """Tell whether the original still accepts the input once its values are rounded."""
    given = suite.reference.example.leaves
    back = [leaf.to(like.dtype) if is_float(leaf) else leaf for leaf, like in zip(sample.leaves, given)]
    return dtype in (None, torch.float32) or suite.reference.accepts(sample.with_leaves(back))


def _placed(failure: Failure, where: str, placement: Placement) -> Failure:
    def retry(sample: Sample) -> Failure | None:
        found = failure.retry(placement.sample(sample))
        return _placed(found, where, placement) if found else None

    return replace(failure, stage=f"{failure.stage} on {where}", retry=retry)
