"""Makes the next input of a decoding loop from a call's result."""

from __future__ import annotations

import itertools
from typing import Any

from autofix.inputs.generate import plainest_at, samples_at
from autofix.inputs.sample import Sample
from autofix.inputs.space import InputSpace
from autofix.objects.registry import is_object, paired
from autofix.torch_private import tree_map


def fed(sample: Sample, result: Any) -> Sample:
    """Return the input with the result's objects in place of its own."""
    inputs = sample.args, sample.kwargs
    returned = {id(given): new for given, new in paired(inputs, result)}
    args, kwargs = tree_map(lambda each: returned.get(id(each), each), inputs, is_leaf=is_object)
    return Sample(args, kwargs, on_host=sample.on_host).all_borrowed()


def beside(space: InputSpace, sample: Sample, result: Any, seed: int) -> Sample:
    """Return an input to feed the result's objects into. Its other parts, such as a mask, have grown with them."""
    sizes = space.shapes.sizes_of(sample) | _changed(space, sample, result)
    drawn = itertools.islice(samples_at(space, sizes, seed), 8)
    return next((each for each in drawn if each and not each.traits), sample)


def starts(space: InputSpace, result: Any) -> list[Sample]:
    """Return the example, and inputs whose growing sizes are at the ends of their ranges. `result` is the example's."""
    shapes = space.shapes
    sizes, grown = shapes.sizes_of(shapes.example), _changed(space, shapes.example, result)
    symbols = [symbol for symbol in space.free_symbols() if symbol.name in grown]
    ends = [{each.name: each.least for each in symbols}, {each.name: (each.high or 0) - 1 for each in symbols}]
    fitting = (space.following(sizes | end) for end in ends if end and min(end.values()) >= 0)
    return [shapes.example, *filter(None, (plainest_at(space, each) for each in fitting))]


def _changed(space: InputSpace, sample: Sample, result: Any) -> dict[str, int]:
    """Return the sizes that differ in the next call: those of the returned objects, and the linked ones."""
    after, sizes = fed(sample, result), space.shapes.sizes_of(sample)
    changed = {
        form.symbol: (after.size(*at) - form.offset) // form.scale
        for at, form in space.shapes.axes.items()
        if after.structure == sample.structure and after.size(*at) != sample.size(*at)
    }
    # A mask may be the free size, and the cache the one that is linked to it.
    links = [(link.form, changed[name]) for name, link in space.links.items() if name in changed and not link.counts]
    roots = {form.symbol: (size - form.offset) // form.scale for form, size in links}
    moved = space.following(sizes | roots | changed, keep=changed)
    return {name: size for name, size in moved.items() if size != sizes[name]}
