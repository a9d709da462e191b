"""The operators that Torch-TensorRT 2.13 converts, by their names after torch's default decompositions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from autofix.targets.base import operator_of
from autofix.torch_private import named_arguments, tree_leaves

MOST_SORTED = 3840
_CONVERTED = """
    abs acos acosh add asin asinh atan atan2 atanh ceil clamp cos cosh div elu eq erf exp expm1 floor floor_divide fmod
    ge gelu gt hardsigmoid hardtanh isinf isnan le leaky_relu log log10 log2 logical_and logical_not logical_or
    logical_xor lt maximum minimum mul ne neg pow reciprocal relu remainder round rsqrt sigmoid sign sin sinh softplus
    sqrt sub tan tanh trunc where bitwise_and bitwise_or bitwise_xor bitwise_not
    amax amin any argmax argmin cumsum max mean min prod sum _softmax sort topk nonzero
    addmm bmm dot linear matmul mm mv convolution scaled_dot_product_attention _pdist_forward _prelu_kernel
    native_layer_norm native_group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d grid_sampler_2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d pixel_shuffle pixel_unshuffle constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    arange full scalar_tensor cat clone copy _to_copy detach expand flip permute roll select slice split_with_sizes
    squeeze unsqueeze view embedding _embedding_bag index index_put index_select scatter sym_size sym_numel getitem
"""
_LOWERED = """
    alias _unsafe_view lift_fresh_copy empty empty_permuted empty_strided fill full_like repeat slice_scatter var
    select_scatter scatter_add scatter_reduce masked_scatter _log_softmax col2im max_pool2d_with_indices
    max_pool3d_with_indices view_as_complex view_as_real cond
"""
"""Its own passes rewrite these. `cond` needs 2.15, which the report notes."""
_STATIC_ONLY = ("gather", "log1p", "as_strided", "unfold", "diagonal", "_cdist_forward", "rand", "randn", "randperm")
_ON_SIZES = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "eq", "sym_min", "sym_not", "getitem")
_CASTS = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool)
_KNOWN = frozenset([*_CONVERTED.split(), *_LOWERED.split(), *_STATIC_ONLY])


def _value(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, Node) else operand


def _is_dynamic(value: Any) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)


def _sorted(node: Node, given: dict[str, Any]) -> str | None:
    count = given["k"] if "k" in given else given["self"].shape[given["dim"]]
    return (
        "on a dynamic size" if _is_dynamic(count) else f"of over {MOST_SORTED} values" if count > MOST_SORTED else None
    )


def _scattered(node: Node, given: dict[str, Any]) -> str | None:
    """It is unrolled along its axis, which would pin the size."""
    return "along a dynamic axis" if _is_dynamic(given["src"].shape[given["dim"]]) else None


def _pooled(node: Node, given: dict[str, Any]) -> str | None:
    is_dilated = any(each != 1 for each in tree_leaves(given.get("dilation", 1)))
    is_plain = not (given["ceil_mode"] or given.get("divisor_override") or is_dilated)
    return _first_only(node, given) if is_plain else "with ceil_mode, dilation or divisor_override"


def _first_only(node: Node, given: dict[str, Any]) -> str | None:
    has_others = any(operator_of(user) == "getitem" and user.args[1] and user.users for user in node.users)
    return "with its indices" if has_others else None


def _on_flags(node: Node, given: dict[str, Any]) -> str | None:
    return None if _value(node).dtype == torch.bool else "of integers"


def _cast(node: Node, given: dict[str, Any]) -> str | None:
    return None if given["dtype"] in (None, given["self"].dtype, *_CASTS) else f"to {given['dtype']}"


_LIMITS: dict[str, Callable[[Node, dict[str, Any]], str | None]] = {
    **dict.fromkeys(("sort", "topk"), _sorted),
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scattered),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"), _pooled),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"), _on_flags),
    **dict.fromkeys(("max", "min"), _first_only),
    "split_with_sizes": lambda node, given: "by dynamic sizes" if any(map(_is_dynamic, given["split_sizes"])) else None,
    "_to_copy": _cast,
}


def unconverted(node: Node) -> str | None:
    """Return what Torch-TensorRT cannot convert about this operation, if anything."""
    name = operator_of(node)
    if not hasattr(node.target, "overloadpacket"):
        return None if name in (*_ON_SIZES, "cond", "sym_sum") else f"`{name}` of sizes"
    if name not in _KNOWN:
        return f"`{name}`"
    if node.kwargs.get("stable"):
        return f"`{name}` with stable=True"
    given = named_arguments(node.target, *torch.fx.node.map_arg((node.args, node.kwargs), _value))
    limit = _LIMITS[name](node, given) if name in _LIMITS else None
    return limit and f"`{name}` {limit}"


def is_for_static_shapes(node: Node) -> bool:
    """Tell whether the node has dynamic shapes, for which its converter is used only on request."""
    return operator_of(node) in _STATIC_ONLY and any(
        _is_dynamic(_value(each)) for each in (node, *node.all_input_nodes)
    )
