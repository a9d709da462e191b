"""Compares a program with the original while a `relu` that every input leaves at 0 lets its operand through."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from autofix.diagnose.export import Program
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.running.nested import NestedMode
from autofix.running.suite import Case, Suite
from autofix.torch_private import is_mutating
from autofix.verification.variants import first_difference, plain_samples

INPUTS = 16
WATCHED_INPUTS = 4


def differences_with_open_gates(job: Job, suite: Suite, program: Program, cases: Sequence[Case]) -> list[str]:
    """Return a doubt if the two differ once both compute `abs` in its place. The program may refuse such values."""
    reference, samples = suite.reference, plain_samples(suite, cases, INPUTS)
    shut = {"relu", "clamp"} if samples else set()
    for sample in samples[:WATCHED_INPUTS]:
        if shut:
            reference.run(sample, watch := _Gates())
            shut &= watch.shut
    if not shut:
        return []
    module, run = copy_module(reference.pristine), program.undecomposed
    with _Gates(opened=shut):
        found = first_difference(job, suite, module, run, samples)
    opened = f"a `{min(shut)}` gives only zeros; with each `{min(shut)}` as `abs`"
    return [f"{opened} in the model and in the program, {found}"] if found else []


class _Gates(NestedMode):
    """Notes which kinds of gate gave only zeros in some call, and computes `abs` for the `opened` ones."""

    def __init__(self, opened: Collection[str] = ()) -> None:
        super().__init__()
        self._opened, self.shut = opened, set[str]()

    def compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        kind = _kind_of(operator.overloadpacket.__name__.removesuffix("_"), args)
        if kind in self._opened:
            return args[0].abs_() if is_mutating(operator) else args[0].abs()
        result = operator(*args, **kwargs)
        if kind and not self._opened and result.numel() and not result.any():
            self.shut.add(kind)
        return result


def _kind_of(name: str, args: Any) -> str:
    """Return "relu" or "clamp" if the operator is one that cuts floats off at 0."""
    if name not in ("relu", "clamp", "clamp_min") or type(args[0]) is not torch.Tensor:
        return ""
    bounds = [each for each in args[1:] if each is not None]
    is_from_0 = name == "relu" or (len(bounds) == 1 and isinstance(args[1], int | float) and args[1] == 0)
    return name.removesuffix("_min") if is_from_0 and args[0].is_floating_point() else ""
