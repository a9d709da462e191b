"""The back ends that a repair can aim at."""

from __future__ import annotations

from autofix.errors import InputError
from autofix.job import Job
from autofix.targets.aoti import Aoti
from autofix.targets.base import Target
from autofix.targets.compile import Compile
from autofix.targets.executorch import ExecuTorch
from autofix.targets.onnx import Onnx
from autofix.targets.tensorrt import TensorRT
from autofix.targets.tvm import Tvm

TARGETS = {target.name: target for target in (Target(), Onnx(), Tvm(), Aoti(), ExecuTorch(), Compile(), TensorRT())}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"target {name!r} is not supported; choose from {', '.join(TARGETS)}")
    TARGETS[name].require()
    return TARGETS[name]


def target_of(job: Job) -> Target:
    named = find_target(job.target)
    return job.backend or named
