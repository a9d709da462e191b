"""Works out which axes a model lets vary, for a job that names none."""

from __future__ import annotations

import random

import torch

from autofix.inputs.choices import RandomChoices
from autofix.inputs.infer import infer_space
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import read_shapes, spec_with
from autofix.observe.constants import Constants
from autofix.verification.reference import Reference

MOST_AXES = 24
DRAWS = 24


def variable_axes(reference: Reference, example: Sample) -> set[tuple[int, int]]:
    tensors = [(index, leaf) for index, leaf in enumerate(example.leaves) if isinstance(leaf, torch.Tensor)]
    axes = [(index, axis) for index, leaf in tensors for axis, size in enumerate(leaf.shape) if size > 1][:MOST_AXES]
    if not axes:
        return set()
    shapes = read_shapes(reference.pristine, example, spec_with(reference.pristine, example, set(axes)))
    space = infer_space(shapes, Constants(), reference.growth, reference.accepts, reference.is_cheap)
    sizes = shapes.sizes_of(example)

    def accepts(at: dict[str, int], seed: int) -> bool:
        sample = space.draw(RandomChoices(random.Random(seed)), space.following(at))
        return sample is not None and reference.accepts(sample)

    # Several draws, since only one of the model's branches may need the size that the example has.
    seeds = [seed for seed in range(DRAWS) if accepts(sizes, seed)]

    def varies(name: str) -> bool:
        link = space.links.get(name)
        name = link.form.symbol if link else name
        larger = sizes | {name: sizes[name] + space.steps.get(name, 1)}
        return sum(accepts(larger, seed) for seed in seeds) > 0.85 * len(seeds)

    grids = {(packing.leaf, 1) for packing in space.packings if packing.kind == "grid"}
    packed = {at for packing in space.packings for at in (packing.axis, (packing.leaf, 0)) if at in shapes.axes}
    return {at for at, form in shapes.axes.items() if at in packed or varies(form.symbol)} - grids


def grown(reference: Reference) -> Sample:
    """The example with a batch of 1 made 2, since export fixes a size of 1."""
    example = reference.example
    leaves = example.leaves
    single = [isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and len(leaf) == 1 for leaf in leaves]
    doubled = [torch.cat([leaf, leaf]) if grow else leaf for leaf, grow in zip(leaves, single)]
    candidates = [doubled]
    # One length for a packed axis: cut it in two instead.
    for index, leaf in enumerate(leaves):
        if single[index] and leaf.dim() == 1 and not leaf.is_floating_point() and leaf.dtype != torch.bool:
            candidates.append([*leaves[:index], torch.cat([leaf - leaf // 2, leaf // 2]), *leaves[index + 1 :]])
    samples = map(example.with_leaves, candidates if any(single) else [])
    return next(filter(reference.accepts, samples), example)
