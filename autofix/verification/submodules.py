"""Finds where two versions of a model part ways."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.running.compare import Comparison, no_noise
from autofix.running.reference import Reference
from autofix.torch_private import tree_map_only
from autofix.verification.sequences import DRIFT

Results = dict[tuple[str, int], Any]
"""By a submodule's path and the number of its call, in the order in which they returned."""


def first_to_differ(job: Job, reference: Reference, other: nn.Module, sample: Sample) -> str | None:
    """Return the path of the first submodule whose result differs. Both models must call it equally often."""
    want, got = (_results(reference, module, sample) for module in (reference.copy(), other))
    ours, theirs = (Counter(path for path, _ in each) for each in (want, got))
    comparison = Comparison(job.rtol, job.atol, DRIFT)
    shared = (key for key in want if ours[key[0]] == theirs[key[0]])
    return next((key[0] for key in shared if comparison.difference(got[key], want[key], no_noise)), None)


def _results(reference: Reference, module: nn.Module, sample: Sample) -> Results:
    results: Results = {}
    calls: Counter[str] = Counter()

    def keep(path: str, part: nn.Module, args: Any, result: Any) -> None:
        calls[path] += 1
        results[path, calls[path]] = tree_map_only(torch.Tensor, torch.clone, result)

    for path, part in list(module.named_modules())[1:]:
        if not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_hook(functools.partial(keep, path))
    reference.runner(module)(sample)
    return results
