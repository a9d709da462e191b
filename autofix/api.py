"""The library's functions."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from autofix.errors import InputError, RepairError, Unfinished
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.padding.modules import pad as pad
from autofix.padding.modules import trim as trim
from autofix.reporting.model import Blocker, Report
from autofix.search.repeats import keep_apart, refuse_repeats
from autofix.search.session import run_repair
from autofix.search.standalone import run_verify, run_verify_file
from autofix.tensor_inputs import compile_backend as compile_backend

_REPORT = "_autofix_report"
_OBJECTS = "_autofix_objects"
"""Loading a pickle registers these classes again."""


def repair(
    mod: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    target: str = "export",
    sizes: str = "exact",
    state: str = "inside",
    max_sizes: Mapping[str, int] | None = None,
    inputs: Any = None,
    outputs: Any = None,
    device: str | torch.device | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    examples: int | None = None,
    seed: int = 0,
    timeout: float | None = None,
    select: Collection[str] | None = None,
    ignore: Collection[str] | None = None,
    allow_inconclusive: bool = False,
) -> nn.Module:
    """A module that exports, and that equalled `mod` on every fuzzed input. Raises RepairError if there is none.

    The first five arguments are those of `torch.export.export`. `mod` is left as it is and shares its parameters with
    the result. Export the result with the `args`, `kwargs` and `dynamic_shapes` of `report(result)`.
    """
    job = Job(
        mod,
        args,
        kwargs or {},
        dynamic_shapes,
        strict,
        target,
        sizes,
        max_sizes,
        inputs,
        outputs,
        device,
        rtol,
        atol,
        examples,
        seed,
        timeout,
        select,
        ignore,
        allow_inconclusive,
        state,
    )
    result = run_repair(job)
    if result.module is None:
        raise RepairError(str(result.report), result.report)
    if keep_apart(result.report, mod, Sample(job.args, job.kwargs)):
        result.module.register_forward_pre_hook(refuse_repeats, prepend=True, with_kwargs=True)
    vars(result.module)[_REPORT] = result.report
    if result.suite.objects:
        vars(result.module)[_OBJECTS] = result.suite.objects
    return result.module


def report(module: nn.Module) -> Report:
    """The report of a module that `repair` returned."""
    found = getattr(module, "__dict__", {}).get(_REPORT)
    if not isinstance(found, Report):
        raise InputError(f"this {type(module).__name__} did not come from autofix.repair, so it has no report")
    return found


def check(mod: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None, **options: Any) -> list[Blocker]:
    """The blockers, in the order in which they would be met; empty if the model is fine. Takes `repair`'s options.

    Blockers hide each other, so each is fixed on a private copy in order to find the next.
    """
    job = Job(mod, args, kwargs or {}, **options)
    try:
        found = run_repair(job).report
    except Unfinished as late:
        found = late.report
    keep_apart(found, mod, Sample(job.args, job.kwargs))
    return found.blockers


def verify(
    original: nn.Module,
    other: nn.Module | ExportedProgram | str | os.PathLike[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Fuzz `other` against `original`. The report is true if they agree. Takes `repair`'s options.

    `other` is a module, an exported program, or the path of a .onnx, .pt2 or .pte file.
    """
    job = Job(original, args, kwargs or {}, **options)
    try:
        if isinstance(other, str | os.PathLike):
            return run_verify_file(job, Path(other))
        return run_verify_file(job, other) if isinstance(other, ExportedProgram) else run_verify(job, other)
    except Unfinished as late:
        return late.report
