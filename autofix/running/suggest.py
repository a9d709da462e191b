"""Works out which axes a model lets vary, for a job that names none, and grows an example of size 1."""

from __future__ import annotations

import random
from typing import Any

import torch

from autofix.inputs.choices import RandomChoices
from autofix.inputs.constants import Constants
from autofix.inputs.infer import infer_space
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import dims_by_axis, read_shapes, spec_with
from autofix.running.cost import Meter
from autofix.running.reference import Reference
from autofix.torch_private.specs import is_auto, is_dynamic_hint

MOST_AXES = 24
DRAWS = 24


def variable_axes(reference: Reference, example: Sample) -> set[tuple[int, int]]:
    tensors = [(index, leaf) for index, leaf in enumerate(example.leaves) if isinstance(leaf, torch.Tensor)]
    axes = [(index, axis) for index, leaf in tensors for axis, size in enumerate(leaf.shape) if size > 1][:MOST_AXES]
    if not axes:
        return set()
    shapes = read_shapes(reference.pristine, example, spec_with(reference.pristine, example, set(axes)))
    space = infer_space(
        shapes, Constants(), reference.growth(), reference.accepts, reference.is_cheap, reference.budget.is_tight
    )
    sizes = shapes.sizes_of(example)

    def accepts(at: dict[str, int], seed: int) -> bool:
        sample = space.draw(RandomChoices(random.Random(seed)), space.following(at))
        return sample is not None and reference.accepts(sample)

    # Several draws, since only one of the model's branches may need the size that the example has.
    seeds = [seed for seed in range(reference.budget.scaled(DRAWS, 2)) if accepts(sizes, seed)]

    def varies(name: str) -> bool:
        link = space.links.get(name)
        name = link.form.symbol if link else name
        larger = sizes | {name: sizes[name] + space.steps.get(name, 1)}
        return sum(accepts(larger, seed) for seed in seeds) > 0.85 * len(seeds)

    grids = {(packing.leaf, 1) for packing in space.packings if packing.kind == "grid"}
    packed = {at for packing in space.packings for at in (packing.axis, (packing.leaf, 0)) if at in shapes.axes}
    return {at for at, form in shapes.axes.items() if at in packed or varies(form.symbol)} - grids


def with_batch_of_two(reference: Reference) -> Sample:
    """Return the example with a first axis of 1 made 2, where the model accepts that."""
    leaves = enumerate(reference.example.leaves)
    single = {(index, 0) for index, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (1,)}
    return _grown(reference, [single], set())


def fitted_to(reference: Reference, spec: Any, grows_auto: bool) -> Sample:
    """Return the example with each dynamic axis of size 1 made 2, since export fixes a size of 1."""
    example = reference.example
    dims = {
        at: dim
        for at, dim in dims_by_axis(reference.pristine, example, spec).items()
        if isinstance(example.leaves[at[0]], torch.Tensor)
        and (is_dynamic_hint(dim) or isinstance(dim, torch.export.Dim))
    }
    ones = {at for at in dims if example.size(*at) == 1}
    needed = {at for at in ones if not is_auto(dims[at])}
    options = [ones, needed | {at for at in ones if at[1] == 0}, needed] if grows_auto else [needed]
    return _grown(reference, options, dims.keys() - ones)


def _grown(reference: Reference, options: list[set[tuple[int, int]]], others: set[tuple[int, int]]) -> Sample:
    """Double the first set of axes with which the model runs; failing that, double the `others` too."""
    example = reference.example

    def doubled(axes: set[tuple[int, int]]) -> list[Any]:
        leaves = example.leaves
        for index, axis in axes:
            leaves[index] = torch.cat([leaves[index]] * 2, axis)
        return leaves

    candidates = [doubled(axes) for axes in options if axes]
    # One length for a packed axis: cut it in two instead.
    for index, leaf in ((index, example.leaves[index]) for index, _ in sorted(options[-1])):
        if leaf.dim() == 1 and not leaf.is_floating_point() and leaf.dtype != torch.bool:
            halves = torch.cat([leaf - leaf // 2, leaf // 2])
            candidates.append([halves if at == index else each for at, each in enumerate(example.leaves)])
    candidates += [doubled(options[-1] | others)] if options[-1] and others else []
    samples = map(example.with_leaves, candidates)
    return next((sample for sample in samples if reference.outcome(sample, Meter()).error is None), example)
