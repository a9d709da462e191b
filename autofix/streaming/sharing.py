"""Finds parts of the state that share memory which a call writes to. As tensors of a program they would share none."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from autofix.rebuild.state import memory_of
from autofix.torch_private import tensor_version, tree_leaves


def written_while_shared(states: Iterable[Mapping[str, Any]]) -> tuple[str, str] | None:
    """Return two paths whose tensors overlap in one of the states, and are written in place before the next."""
    shared: list[tuple[tuple[str, str], torch.Tensor, int]] = []
    for attributes in states:
        if found := next((paths for paths, x, version in shared if tensor_version(x) != version), None):
            return found
        leaves = ((path, x) for path, value in attributes.items() for x in tree_leaves(value))
        tensors = [(path, x) for path, x in leaves if isinstance(x, torch.Tensor) and x.numel()]
        tensors.sort(key=lambda each: memory_of(each[1]))
        shared = [
            ((first, second), a, tensor_version(a))
            for _, alike in itertools.groupby(tensors, lambda each: memory_of(each[1]))
            for (first, a), (second, b) in itertools.combinations(alike, 2)
            if _overlap(a, b)
        ]
    return None


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two views of one memory have an entry in common, as the halves of a split do not."""
    if first.data_ptr() == second.data_ptr() or first.dtype != second.dtype:
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool)
    own, other = (marks.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (first, second))
    own.fill_(True)
    return bool(other.any())
