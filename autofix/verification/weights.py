"""Compares a program with the original under other weights. The model's own may hide a term for all but rare inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from autofix.diagnose.export import Program
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.rebuild.state import memory_of
from autofix.running.reference import LARGEST_FLOAT64_COPY, Reference
from autofix.running.suite import Case, Suite
from autofix.verification.variants import first_difference, plain_samples

INPUTS = 24


def differences_with_other_weights(job: Job, suite: Suite, program: Program, cases: Sequence[Case]) -> list[str]:
    """Return a doubt if the two differ once both have their weights drawn anew. The program may refuse such weights."""
    reference, samples = suite.reference, plain_samples(suite, cases, INPUTS)
    own = _weights(reference)
    if not samples or not 0 < sum(each.numel() for each in own.values()) <= LARGEST_FLOAT64_COPY:
        return []
    generator = torch.Generator().manual_seed(job.seed)
    new = {id(each): _redrawn(each, generator) for each in dict.fromkeys(own.values())}
    module = program.exported.module()
    _load(module, own, new)
    found = first_difference(job, suite, copy_module(reference.pristine, replaced=new), program.adapt(module), samples)
    return [f"with other weights in the model and in the program, {found}"] if found else []


def _weights(reference: Reference) -> dict[str, torch.Tensor]:
    """Return the floats of `state_dict`. In a model that writes to itself, a buffer may be a cache or state instead."""
    model = reference.pristine
    weights: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in () if reference.run.has_written else model.named_buffers(remove_duplicate=False):
        path, _, last = name.rpartition(".")
        weights |= {} if last in model.get_submodule(path)._non_persistent_buffers_set else {name: buffer}
    is_plain = (torch.Tensor, nn.Parameter).__contains__
    return {k: x for k, x in weights.items() if is_plain(type(x)) and x.is_floating_point() and not x.is_sparse}


def _redrawn(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Add noise as large as the largest entry, or as 1 in a vector. What is never negative, as a variance, stays so."""
    values = weight.detach()
    finite = values.nan_to_num(0, 0, 0).abs()
    scale = max(float(finite.max()) if values.numel() else 0, 1 / max(values.shape[1:].numel(), 1) ** 0.5)
    drawn = values + scale * torch.randn(values.shape, generator=generator).to(values)
    drawn = drawn if (values < 0).any() else drawn.abs()
    return nn.Parameter(drawn, weight.requires_grad) if isinstance(weight, nn.Parameter) else drawn


def _load(module: nn.Module, own: dict[str, torch.Tensor], new: dict[int, torch.Tensor]) -> None:
    """Give a program's module the new weights. It holds a parameter from a plain list under a name of its own."""
    by_memory = {memory_of(each): each for each in own.values() if isinstance(each, nn.Parameter)}
    for path, part in module.named_modules():
        for table in (part._parameters, part._buffers, vars(part)):
            for name, held in table.items():
                old = own.get(f"{path}.{name}".removeprefix("."))
                if old is None and isinstance(held, nn.Parameter):
                    old = by_memory.get(memory_of(held))
                if old is not None and torch.is_tensor(held):
                    table[name] = new[id(old)]
