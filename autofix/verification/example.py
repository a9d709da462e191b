"""Checks that plain clones may stand in for the inputs' tensors, as they do in every run and in a program."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.facts import record
from autofix.observe.probes import executed_functions
from autofix.running.reference import Reference
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.torch_private import tree_flatten, tree_unflatten
from autofix.verification.verifier import Verifier


def require_same_with_clones(job: Job, reference: Reference, names: list[str]) -> None:
    """Raise InputError if the original's result depends on something of the example that a clone loses."""
    given = Sample((job.origin or job).args, (job.origin or job).kwargs).leaves
    firsts = {id(leaf): index for index, leaf in reversed([*enumerate(given)]) if isinstance(leaf, torch.Tensor)}
    lost = [
        f"`{names[index]}` {text}"
        for index, leaf in enumerate(given)
        if id(leaf) in firsts and (text := _lost(leaf) if firsts[id(leaf)] == index else "is another input's tensor")
    ]
    if not lost:
        return

    def as_given(clones: list[Any]) -> list[Any]:
        like = {key: _like(given[index], clones[index]) for key, index in firsts.items()}
        return [like.get(id(leaf), clone) for leaf, clone in zip(given, clones)]

    if _differs(Verifier(reference, names, job.rtol, job.atol), reference.example, as_given):
        raise InputError(
            f"in the example {' and '.join(lost)}, and a plain clone gives another result; a program sees only shapes "
            "and values, so pass plain tensors and make the difference an argument"
        )


def differences_with_one_tensor(suite: Suite, verifier: Verifier) -> list[str]:
    """Return a doubt if the original tells, by a test such as `q is k`, that a call gives two inputs one tensor."""
    leaves, names = suite.reference.example.leaves, suite.shapes.names
    tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if len(tensors) < 2 or not _compares_identities(suite):
        return []
    for first, second in itertools.combinations(tensors, 2):

        def repeated(leaves: list[Any], first: int = first, second: int = second) -> list[Any]:
            return [*leaves[:second], leaves[first], *leaves[second + 1 :]]

        samples = (case.sample for case in suite.cases if not case.sample.traits)
        alike = (each for each in samples if _form(each.leaves[first]) == _form(each.leaves[second]))
        for sample in itertools.islice(alike, suite.reference.budget.scaled(4, 1)):
            if _differs(verifier, sample.with_leaves(repeated(sample.leaves)).fresh(), repeated):
                return [
                    f"the original gives another result if `{names[first]}` and `{names[second]}` are one tensor; a "
                    "program sees only shapes and values, so make the difference an argument"
                ]
    return []


def written_inputs(suite: Suite) -> list[str]:
    """Return the inputs that the original writes to in place, if another has their dtype and so could share memory."""
    leaves = suite.reference.example.leaves
    outcomes = (case.cached for case in suite.cases if case.cached)
    written = {index for outcome in outcomes for index in outcome.written}
    dtypes = [getattr(leaf, "dtype", None) for leaf in leaves]
    return [suite.shapes.names[index] for index in sorted(written) if dtypes.count(dtypes[index]) > 1]


def _compares_identities(suite: Suite) -> bool:
    sides: dict[FunctionId, list[ast.expr]] = {}
    for key, function in executed_functions(suite, PatchSet()).items():
        for node in ast.walk(function):
            match node:
                case ast.Compare(left, [ast.Is() | ast.IsNot(), *_], [right, *_]) if not isinstance(
                    right, ast.Constant
                ):
                    sides.setdefault(key, []).append(left)
    seen = record(suite, PatchSet(), sides) if sides else {}
    return any(value.is_tensor for runs in seen.values() for run in runs for value in run)


def _differs(verifier: Verifier, sample: Sample, change: Callable[[list[Any]], list[Any]]) -> bool:
    """Tell whether the original gives another result if it gets these leaves in place of the sample's clones."""

    def changed(_: nn.Module, args: Any, kwargs: Any) -> Any:
        clones, structure = tree_flatten((args, kwargs))
        return tree_unflatten(change(clones), structure)

    module = verifier.reference.copy()
    module.register_forward_pre_hook(changed, prepend=True, with_kwargs=True)
    failure = verifier.check("eager", verifier.reference.runner(module), sample, effects=False)
    return failure is not None and failure.error is None


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _lost(tensor: torch.Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "is a Parameter"
    return "requires grad" if tensor.requires_grad else "has Python attributes" if vars(tensor) else ""


def _like(given: torch.Tensor, clone: torch.Tensor) -> torch.Tensor:
    clone = nn.Parameter(clone, False) if isinstance(given, nn.Parameter) else clone
    vars(clone).update(vars(given))
    return clone.requires_grad_(given.requires_grad)
