"""A model on an accelerator is repaired as a copy on the CPU, and meets its own device last."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch

from autofix.diagnose.export import Program, export
from autofix.errors import InputError
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.running.compare import flatten
from autofix.running.placement import CPU, Placement
from autofix.running.reference import Reference
from autofix.search.result import Result
from autofix.targets.base import Target
from autofix.torch_private import tree_map_only
from autofix.verification.devices import device_name, home_of


def on_cpu(job: Job) -> Job:
    """Return the job with copies on the CPU; the job itself if its model cannot run there, or runs other code."""
    if job.home == CPU:
        return job
    example = Sample(job.args, job.kwargs).to(CPU)
    try:
        module = Placement(CPU).module(job.module)
        hosted = Reference(module, example, CPU)
    except (InputError, RuntimeError, TypeError):
        return job
    if any(isinstance(each, torch.Tensor) and each.device != CPU for each in flatten(hosted.first_result).values()):
        return job
    here, there = _instructions_run(hosted), _instructions_run(Reference.of(job))
    if any(there.get(code) != here[code] for code in here):  # a device may run Python code of its own as well
        return job
    return replace(job, module=module, args=example.args, kwargs=example.kwargs, origin=job)


def _instructions_run(reference: Reference) -> dict[CodeType, set[int]]:
    instructions: dict[CodeType, set[int]] = defaultdict(set)

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if not is_model_code(frame.f_code.co_filename):
            return None
        frame.f_trace_opcodes = True
        instructions[frame.f_code].add(frame.f_lasti)
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame asks before tracing starts
    sys.settrace(trace)
    try:
        reference.run(reference.example)
    finally:
        sys.settrace(previous)
    return instructions


def brought_home(result: Result, job: Job) -> Result:
    """Give a result from the CPU the weights, the example and the program of the job's own device."""
    if job.origin is None:
        return result
    report, finding, home = result.report, result.ending.finding, home_of(job.origin)
    if report.args is job.args:
        report.args, report.kwargs = job.origin.args, report.kwargs | job.origin.kwargs
    example = home.sample(Sample(report.args, report.kwargs)).to(home.device)
    report.args, report.kwargs = example.args, example.kwargs
    report.initial_state = tree_map_only(torch.Tensor, lambda x: x.to(home.device), report.initial_state)
    if result.module is None or finding.program is None:
        return result
    result.module, suite, patches = home.module(result.module), result.suite, result.ending.attempt.patches
    target = Target() if suite.target.runs_on_cpu else suite.target
    build = functools.partial(copy_module, result.module)
    program = export(build, example, report.dynamic_shapes, job, target, patches, suite, finding.program.adapt)
    if isinstance(program, Program):
        kept = {"deployed": finding.program.deployed, "target": suite.target} if suite.target.runs_on_cpu else {}
        finding.program, report.exported_program = replace(program, **kept), program.exported  # type: ignore[arg-type]
    else:
        message = f"on {device_name(job.origin.home)}, {program.message}"
        report.blockers.append(replace(program, message=message).public(patches))
        report.verdict, report.reason, result.module, finding.holds = "refused", "a blocker remains", None, False
    return result
