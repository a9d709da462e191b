"""Inputs whose ids pick the unusual rows of a large buffer, which random ids would never meet."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

import torch
from torch import nn

from autofix.inputs.constants import FEW
from autofix.inputs.sample import Sample, Trait
from autofix.inputs.space import InputSpace
from autofix.inputs.values import Integers

RAREST = 3
LARGEST_TABLE = 2**24


def rare_id_samples(space: InputSpace, module: nn.Module) -> Iterator[Sample]:
    """Yield the example with each such id in one place, and in all.

    An input counts as the index of the buffers that it just fits, and of those that the code indexes and it can pass.
    """
    held = (item for part in module.modules() for item in (*part._buffers.items(), *vars(part).items()))
    tables = [(name in space.constants.indexed, value) for name, value in held if _is_table(value)]
    streams = [
        _samples(space.shapes.example, leaf, table)
        for leaf, values in space.values.items()
        if isinstance(values, Integers) and not values.is_lengths and values.example.numel()
        for is_indexed, table in tables
        if len(table) == values.ceiling + 1 or (is_indexed and len(table) <= values.ceiling)
    ]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams)))


def _is_table(value: object) -> TypeGuard[torch.Tensor]:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_meta or value.is_complex():
        return False
    return value.dim() > 0 and len(value) > FEW and 0 < value.numel() <= LARGEST_TABLE


def _samples(example: Sample, leaf: int, table: torch.Tensor) -> Iterator[Sample]:
    rows, leaves = table.detach().cpu().reshape(len(table), -1).double(), example.leaves
    given = leaves[leaf]
    for row in unusual_rows(rows):
        traits = frozenset([] if rows[row].isfinite().all() else [Trait.NON_FINITE])
        is_middle = (torch.arange(given.numel()) == given.numel() // 2).reshape(given.shape)
        for places in (is_middle, torch.ones_like(is_middle))[: given.numel()]:
            leaves[leaf] = given.masked_fill(places.to(given.device), row)
            sample = example.with_leaves(leaves).all_borrowed()
            yield replace(sample, traits=traits, borrowed=sample.borrowed - ({leaf} if places.all() else set()))


def unusual_rows(rows: torch.Tensor) -> list[int]:
    """Return one row of each kind, the rarest kind first. The extremes of a wide table of fractions mean nothing."""
    kinds = [rows.isnan().any(1), rows.isinf().any(1), (rows == 0).all(1)]
    finite = rows[rows.isfinite()]
    if finite.numel() and (rows.shape[1] == 1 or (finite == finite.round()).all()):
        values, counts = finite.unique(return_counts=True)
        rarest = values[counts.argsort(stable=True)[:RAREST]] if 2 * len(values) < finite.numel() else []
        kinds += [(rows < 0).any(1), *((rows == value).any(1) for value in (values[0], values[-1], *rarest))]
    # Random ids meet what a tenth of the rows hold.
    found = sorted((int(kind.sum()), int(kind.int().argmax())) for kind in kinds if 0 < 10 * kind.sum() < len(rows))
    return list(dict.fromkeys(row for _, row in found))
