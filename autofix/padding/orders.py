"""The rows of the padding table for operations that sort, search or count."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from autofix.padding.graphs import is_dynamic, operator_name
from autofix.padding.moves import compacted, reshaped
from autofix.padding.sizes import Padded, Sizes
from autofix.padding.table import Call, extreme, rule


def _order(sizes: Sizes, value: Padded, dim: int, **options: Any) -> torch.Tensor:
    """Return `argsort` with the valid places first. No value in the padding could promise that, given ties and NaN."""
    order = sizes.filled(value, 0, [dim]).sort(dim=dim, **options)[1]
    return compacted(order, order < sizes.true(value.shape[dim]), dim) if value.dynamic_axes([dim]) else order


@rule("sort", "topk")
def ordered(call: Call) -> Any:
    value, dim = call.first, call["dim"]
    if not value.dynamic_axes([dim]) and not any(map(is_dynamic, call.shape[dim:][:1])):
        return call.run()
    options = {"descending": call.arguments.get("largest") or call.arguments.get("descending", False)}
    order = _order(call.sizes, value, dim, **options, **({"stable": True} if call.arguments.get("stable") else {}))
    order = call.sizes.fit(order, call.shape)
    return value.data.gather(dim, order), order


@rule("_unique2", "unique_consecutive")
def unique(call: Call) -> list[torch.Tensor]:
    sizes, count = call.sizes, call.shape[0]
    if call.arguments.get("dim") is not None and len(call.first.shape) > 1:
        raise call.refuse("along an axis")
    flat = reshaped(sizes, call.first, [sympy.Mul(*call.first.shape)])
    places, is_sorting = sizes.places(flat.shape[0]), operator_name(call.node) == "_unique2"
    total = sizes.true(flat.shape[0])
    order = torch.where(places < total, _order(sizes, flat, 0), places) if is_sorting else places
    values = flat.data.index_select(0, order)
    is_first = (values != sizes.take(values, 0, places - 1)) | (places == 0)
    is_first = sizes.filled(Padded(is_first, flat.shape), False)
    sizes.bind(count, is_first.long().sum())
    ranks = is_first.long().cumsum(0) - 1
    inverse = reshaped(sizes, Padded(ranks.scatter(0, order, ranks), flat.shape), call.first.shape).data
    starts = compacted(places, is_first, 0)
    counts = torch.where(places + 1 < sizes.true(count), sizes.take(starts, 0, places + 1), total) - starts
    # What is not asked for is empty.
    parts = [(inverse, call["return_inverse"]), (counts, call["return_counts"])]
    return [values.index_select(0, starts), *(part if is_asked else places[:0] for part, is_asked in parts)]


@rule("bincount")
def counted(call: Call) -> torch.Tensor:
    sizes, value, bins = call.sizes, call.first, call.shape[0]
    top = sizes.filled(Padded(value.data.long(), value.shape), -1).amax() + 1
    sizes.bind(bins, torch.maximum(top, sizes.true(sympy.sympify(call["minlength"]))))
    weights = call.aligned(call["weights"], value.shape) if call["weights"] else torch.ones_like(value.data)
    weights = sizes.filled(Padded(weights.to(call.dtype), value.shape), 0)
    places = sizes.inside(value.data.long(), sizes.padded(bins))
    return weights.new_zeros(sizes.padded(bins)).scatter_add(0, places, weights)


@rule("searchsorted", "bucketize")
def searched(call: Call) -> torch.Tensor:
    name = "boundaries" if operator_name(call.node) == "bucketize" else "sorted_sequence"
    edges = call[name]
    if call.arguments.get("sorter") or (len(edges.shape) > 1 and not isinstance(call["self"], Padded)):
        raise call.refuse("with a sorter")
    data = call.sizes.filled(edges, extreme(edges.data.dtype, largest=True), [-1])
    found = call.run(**{name: call.sizes.fit(data, call.shape[:-1] if len(edges.shape) > 1 else [])})
    return torch.minimum(found, call.sizes.true(edges.shape[-1]).to(found.dtype))
