"""The rows of the padding table for operations that divide by a count, which must be the true one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from autofix.padding.graphs import operator_name
from autofix.padding.sizes import Padded, Sizes
from autofix.padding.table import Call, reduced_axes, rule


def _mean(sizes: Sizes, value: Padded, axes: Sequence[int], correction: float = 0) -> torch.Tensor:
    """Return the mean with its axes kept, in at least float32."""
    count = sizes.true(sympy.Mul(*(value.shape[axis] for axis in axes)))
    wide = torch.promote_types(value.data.dtype, torch.float32)
    total = sizes.filled(value, 0, axes).to(wide).sum(list(axes), keepdim=True)
    return total / ((count - correction).clamp(min=0) if correction else count)


def _variance(sizes: Sizes, centred: Padded, axes: Sequence[int], correction: float = 0) -> torch.Tensor:
    return _mean(sizes, Padded(centred.data * centred.data, centred.shape), axes, correction)


@rule("mean", "var")
def averaged(call: Call) -> torch.Tensor:
    value, sizes = call.first, call.sizes
    axes = reduced_axes(call) or list(range(len(value.shape)))
    if not value.dynamic_axes(axes):
        return call.run()
    result = _mean(sizes, value, axes)
    if operator_name(call.node) == "var":
        if value.data.is_complex():
            raise call.refuse("for complex numbers")
        correction = 1 if call["correction"] is None else call["correction"]
        result = _variance(sizes, Padded(value.data - result, value.shape), axes, correction)
    return result.reshape([sizes.padded(size) for size in call.shape]).to(call.dtype)


def _normalised(call: Call, value: Padded, axes: Sequence[int], laid_out: Sequence[Any]) -> list[torch.Tensor]:
    """Normalise over these axes, and apply the call's weight and bias, each reshaped to `laid_out`."""
    if any(user.args[1] and user.users for user in call.node.users):
        raise call.refuse("that returns its statistics")
    centred = Padded(value.data - _mean(call.sizes, value, axes), value.shape)
    result = centred.data * (_variance(call.sizes, centred, axes) + call["eps"]).rsqrt()
    result = result.reshape(call.first.data.shape)
    result = result * call["weight"].data.reshape(laid_out) if call["weight"] else result
    result = result + call["bias"].data.reshape(laid_out) if call["bias"] else result
    return [result.to(call.first.data.dtype)]


@rule("native_layer_norm")
def layer_norm(call: Call) -> Any:
    value, axes = call.first, range(-len(call["normalized_shape"]), 0)
    return _normalised(call, value, axes, value.data.shape[axes[0] :]) if value.dynamic_axes(axes) else call.run()


@rule("native_group_norm")
def group_norm(call: Call) -> Any:
    value, groups = call.first, call["group"]
    batch, channels, *rest = value.shape
    if value.dynamic_axes([1]):
        raise call.refuse("with a padded number of channels")
    if not value.dynamic_axes(range(2, len(value.shape))):
        return call.run(N=value.data.shape[0])
    split = [sympy.Integer(groups), channels // groups]
    grouped = Padded(value.data.unflatten(1, (groups, -1)), [batch, *split, *rest])
    return _normalised(call, grouped, range(2, len(grouped.shape)), [-1, *[1] * len(rest)])


@rule("_native_batch_norm_legit")
def batch_statistics(call: Call) -> Any:
    """Instance norm lowers to this."""
    if "running_mean" in call.arguments:
        raise call.refuse("with running statistics")
    rank = len(call.first.shape)
    return _normalised(call, call.first, [0, *range(2, rank)], [-1, *[1] * (rank - 2)])


@rule("avg_pool2d", "avg_pool3d")
def average_pool(call: Call) -> torch.Tensor:
    value, sizes = call.first, call.sizes
    axes = value.dynamic_axes(range(-int(operator_name(call.node)[-2]), 0))
    result = call.run(self=sizes.filled(value, 0, axes))
    counts_edges = call["count_include_pad"] and any(call["padding"])
    if not axes or call["divisor_override"] or not (call["ceil_mode"] or (any(call["padding"]) and not counts_edges)):
        return result
    if counts_edges:
        raise call.refuse("with ceil_mode, where its own padding counts")
    # Both are divided by the same wrong count.
    return result / call.run(self=sizes.filled(Padded(torch.ones_like(value.data), value.shape), 0, axes))
