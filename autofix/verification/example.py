"""Checks that plain clones of the example's tensors may stand in for them, as they do in every run and in a program."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.running.reference import Reference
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

    def as_given(_: nn.Module, args: Any, kwargs: Any) -> Any:
        clones, structure = tree_flatten((args, kwargs))
        like = {key: _like(given[index], clones[index]) for key, index in firsts.items()}
        return tree_unflatten([like.get(id(leaf), clone) for leaf, clone in zip(given, clones)], structure)

    module, verifier = reference.copy(), Verifier(reference, names, job.rtol, job.atol)
    module.register_forward_pre_hook(as_given, prepend=True, with_kwargs=True)
    failure = verifier.check("eager", reference.runner(module), reference.example, effects=False)
    if failure and failure.error is None:
        raise InputError(
            f"in the example {' and '.join(lost)}, and a plain clone gives another result; a program sees only shapes "
            "and values, so pass plain tensors and make the difference an argument"
        )


def _lost(tensor: torch.Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "is a Parameter"
    return "requires grad" if tensor.requires_grad else "has Python attributes" if vars(tensor) else ""


def _like(given: torch.Tensor, clone: torch.Tensor) -> torch.Tensor:
    clone = nn.Parameter(clone, False) if isinstance(given, nn.Parameter) else clone
    vars(clone).update(vars(given))
    return clone.requires_grad_(given.requires_grad)
