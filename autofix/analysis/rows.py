"""Follows the axis of rows through traced operators, to show that each row of a result comes from that row alone.

The table is an allow-list: an operator that is not in it mixes rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autofix.torch_private import TorchDispatchMode, is_mutating, named_arguments, symbolic, tree_leaves

Arguments = dict[str, Any]
Rule = Callable[[Arguments, str, int, int], bool]
"""Gets an operator's arguments, and the name, axis of rows and rank of one of them."""


@dataclass(frozen=True)
class Rows:
    """Each row takes `width` consecutive places on the one axis whose size is symbolic."""

    width: int = 1
    is_squeezed: bool = False
    """Whether a bare `squeeze` has dropped that axis, which is the first, if there is a single row."""


@dataclass(frozen=True)
class Mixed:
    operator: str


def _anywhere(given: Arguments, name: str, axis: int, rank: int) -> bool:
    return True


def _is_batch(given: Arguments, name: str, axis: int, rank: int) -> bool:
    return axis == 0 and name in ("self", "input", "query", "key", "value", "src", "mask", "attn_mask")


def _beside_dim(given: Arguments, name: str, axis: int, rank: int) -> bool:
    dims = given.get("dim", given.get("dims"))
    return dims not in (None, [], ()) and axis not in [dim % rank for dim in tree_leaves(dims)]


def _in_squeeze(given: Arguments, name: str, axis: int, rank: int) -> bool:
    return given.get("dim") is not None and _beside_dim(given, name, axis, rank)


def _before_last(count: Callable[[Arguments], int]) -> Rule:
    return lambda given, name, axis, rank: name in ("self", "input") and axis < rank - count(given)


def _in_convolution(given: Arguments, name: str, axis: int, rank: int) -> bool:
    def setting(key: str) -> int:
        return int(given[key][(axis - 2) % len(given[key])])

    is_pointwise = axis > 1 and (given["weight"].shape[axis], setting("stride"), setting("padding")) == (1, 1, 0)
    return name == "input" and (axis == 0 or is_pointwise)


def _in_attention(given: Arguments, name: str, axis: int, rank: int) -> bool:
    return axis < rank - 2 or (axis == rank - 2 and name in ("query", "attn_mask") and not given["is_causal"])


def _in_slice(given: Arguments, name: str, axis: int, rank: int) -> bool:
    is_whole = given["start"] in (None, 0) and (given["end"] is None or given["end"] > 2**62) and given["step"] == 1
    return is_whole or _beside_dim(given, name, axis, rank)


def _in_index(given: Arguments, name: str, axis: int, rank: int) -> bool:
    indices = given["indices"]
    if any(each is not None and each.dtype == torch.bool for each in indices):
        return False
    return name == "indices" or axis >= len(indices) or indices[axis] is None


def _in_gather(given: Arguments, name: str, axis: int, rank: int) -> bool:
    """Each row of the index reads the row at its own place, so a fixed table would be read by position."""
    return axis in symbolic_axes(given["self"]) and _beside_dim(given, name, axis, rank)


def _in_product(given: Arguments, name: str, axis: int, rank: int) -> bool:
    first, second = [key for key, value in given.items() if isinstance(value, torch.Tensor)][-2:]
    return (name, axis) not in ((first, rank - 1), (second, max(rank - 2, 0)))


_ELEMENTWISE = (
    "alias detach clone _to_copy copy fill zero masked_fill where expand zeros_like ones_like full_like empty_like "
    "gelu hardtanh hardswish hardsigmoid leaky_relu elu celu softplus mish silu log_sigmoid_forward threshold "
    "_prelu_kernel floor_divide rsub polar complex view_as_real"
)
_RULES: list[tuple[str, Rule]] = [
    (f"{_ELEMENTWISE} permute transpose t unsqueeze", _anywhere),
    (
        "sum mean prod amax amin max min argmax argmin any all std var var_mean std_mean logsumexp linalg_vector_norm "
        "_softmax _log_softmax _safe_softmax cumsum cumprod sort topk flip roll select split split_with_sizes unbind "
        "cat glu _fft_r2c _fft_c2c _fft_c2r",
        _beside_dim,
    ),
    (
        "native_group_norm _native_multi_head_attention _transformer_encoder_layer_fwd upsample_nearest1d "
        "upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d im2col",
        _is_batch,
    ),
    ("mm bmm addmm baddbmm mv", _in_product),
    ("convolution", _in_convolution),
    ("_scaled_dot_product_flash_attention_for_cpu", _in_attention),
    ("gather", _in_gather),
    ("slice", _in_slice),
    ("squeeze", _in_squeeze),
    ("index", _in_index),
    ("stack", _anywhere),
    ("embedding", lambda given, name, axis, rank: name == "indices"),
    ("isin", lambda given, name, axis, rank: name == "elements"),
    ("index_select", lambda given, name, axis, rank: name == "index" or _beside_dim(given, name, axis, rank)),
    ("unfold", lambda given, name, axis, rank: axis != given["dimension"] % rank),
    ("repeat", lambda given, name, axis, rank: given["repeats"][axis - rank] == 1),
    (
        "native_batch_norm _native_batch_norm_legit",
        lambda given, name, axis, rank: name == "input" and axis != 1 and not given["training"],
    ),
    ("_native_batch_norm_legit_no_training", lambda given, name, axis, rank: name == "input" and axis != 1),
    ("native_layer_norm", _before_last(lambda given: len(given["normalized_shape"]))),
    ("constant_pad_nd", lambda given, name, axis, rank: not any(given["pad"][2 * (rank - 1 - axis) :][:2])),
    (
        "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d",
        _before_last(lambda given: len(given["padding"]) // 2),
    ),
    (
        "avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d tril triu",
        _before_last(lambda given: 2),
    ),
    ("pixel_shuffle pixel_unshuffle avg_pool3d max_pool3d_with_indices", _before_last(lambda given: 3)),
]
_TABLE = {name: rule for names, rule in _RULES for name in names.split()}
_RESHAPING = ("view", "_unsafe_view", "_reshape_alias")
_FILLING = ("zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty")


def symbolic_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if _is_symbolic(size)]


def _is_symbolic(value: Any) -> bool:
    return bool(getattr(symbolic(value), "free_symbols", None))


class RowTracker(TorchDispatchMode):
    """Runs on traced tensors in which only the count of rows is symbolic."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, Any]] = {}
        self.overwritten_by = ""
        """An operator that wrote mixed rows in place, where other views may see them."""
        self.has_squeezed = False

    def mark(self, tensor: torch.Tensor, kind: Any) -> None:
        self._known[id(tensor)] = tensor, kind

    def kind_of(self, tensor: Any) -> Any:
        """Return None for a tensor that is the same for every row and every count of rows."""
        return self._known.get(id(tensor), (None, None))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim":
            return result
        given, name = named_arguments(func, args, kwargs or {}), func.overloadpacket.__name__.removesuffix("_")
        operands = [(key, x) for key, value in given.items() for x in tree_leaves(value) if self.kind_of(x)]
        if name == "_local_scalar_dense" and operands:
            self.overwritten_by = "item"
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if kind := self._result_kind(func, name, given, operands, tensor):
                self.mark(tensor, kind)
            if isinstance(kind, Mixed) and is_mutating(func):
                self.overwritten_by = kind.operator
        return result

    def _result_kind(
        self, func: Any, name: str, given: Arguments, operands: list[tuple[str, torch.Tensor]], result: torch.Tensor
    ) -> Any:
        if name in _FILLING:
            return (
                Rows()
                if symbolic_axes(result) and not _is_symbolic(given.get("fill_value"))
                else self._counts(given, name)
            )
        mixed = (kind for _, x in operands if isinstance(kind := self.kind_of(x), Mixed))
        if found := next(mixed, None) or self._counts(given, name):
            return found
        if not operands and symbolic_axes(result):
            return Rows()  # a constant, expanded to the rows
        if not operands:
            # Each piece had a draw of its own, which all would now share.
            draws = torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p") != 0
            return Mixed(name) if draws else None
        return self.follow(func, name, given, operands, result) or Mixed(name)

    def _counts(self, given: Arguments, name: str) -> Mixed | None:
        """Return Mixed if the count of rows is used as a number, and not just in a shape."""
        numbers = (x for key, value in given.items() if key not in ("size", "stride", "N") for x in tree_leaves(value))
        return Mixed(name) if any(map(_is_symbolic, numbers)) else None

    def follow(
        self, func: Any, name: str, given: Arguments, operands: list[tuple[str, torch.Tensor]], result: torch.Tensor
    ) -> Any:
        kinds, axes = [self.kind_of(x) for _, x in operands], symbolic_axes(result)
        if len(axes) != 1 or not all(isinstance(each, Rows) and each.width == kinds[0].width for each in kinds):
            return None
        kind = Rows(kinds[0].width)
        if name in _RESHAPING:
            source = operands[0][1]
            if kinds[0].is_squeezed and source.dim() > 1:
                return None  # a layer may be merging its leading axes
            behind = kind.width * math.prod(source.shape[symbolic_axes(source)[0] + 1 :])
            width, rest = divmod(int(behind), int(math.prod(result.shape[axes[0] + 1 :])))
            # In `view(2, -1, 2)` of four columns, the first half of the rows is one entry of the leading axis.
            size: Any = symbolic(result.shape[axes[0]])
            is_whole = width and not rest and (size / (min(size.free_symbols, key=str) * width)).is_Integer
            return Rows(width) if is_whole else None
        is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
        rule = _TABLE.get(name) or (_anywhere if is_pointwise else None)
        axis, rank = symbolic_axes(operands[0][1])[0], operands[0][1].dim()
        # `squeeze` also drops the axis of a single row. If no other is left, the scalar broadcasts as that row would.
        if name == "squeeze" and result.dim() == 1 and not _in_squeeze(given, "self", axis, rank):
            rule, kind, self.has_squeezed = _anywhere, Rows(kind.width, is_squeezed=True), True
        elif any(each.is_squeezed for each in kinds):
            # Without that axis, only an operator that counts from the last one means the same.
            is_behind = name == "unsqueeze" and given["dim"] in (-1, result.dim() - 1)
            if not (is_pointwise or is_behind or name in _ELEMENTWISE.split()):
                return None
            is_restored = any(x.dim() == result.dim() and not self.kind_of(x).is_squeezed for _, x in operands)
            kind = Rows(kind.width, is_squeezed=not is_restored)
        if name in ("max", "min") and is_pointwise:
            rule = _anywhere
        if rule is None or not all(rule(given, key, symbolic_axes(x)[0], x.dim()) for key, x in operands):
            return None
        size = symbolic(result.shape[axes[0]])
        return kind if all(symbolic(x.shape[symbolic_axes(x)[0]]) == size for _, x in operands) else None

    def why_mixed(self, result: Any, axis: int, count: Any) -> str | None:
        """Return None if the result holds the rows, in their order, along this axis."""
        kind = self.kind_of(result)
        if operator := self.overwritten_by or (kind.operator if isinstance(kind, Mixed) else ""):
            return f"`{operator}` is not known to treat each row alone"
        if isinstance(kind, Rows) and kind.is_squeezed and result.dim() > 1:
            return "`squeeze` drops the axis of a single row, and another takes its place"
        is_in_order = isinstance(kind, Rows) and symbolic(result.shape[axis]) == symbolic(count * kind.width)
        return None if is_in_order else "the result's rows do not follow the input's"


class ConvolutionTracker(RowTracker):
    """Takes a convolution along the rows for row-wise if it keeps their count, and lets no other convolution pass."""

    def _result_kind(
        self, func: Any, name: str, given: Arguments, operands: list[tuple[str, torch.Tensor]], result: torch.Tensor
    ) -> Any:
        if name != "convolution":
            return super()._result_kind(func, name, given, operands, result)
        is_along_rows = [(key, symbolic_axes(x), self.kind_of(x)) for key, x in operands] == [("input", [2], Rows())]
        if is_along_rows and result.dim() == 3 and not given["transposed"]:
            reach = given["dilation"][0] * (given["weight"].shape[2] - 1)
            if given["stride"][0] == 1 and reach == 2 * given["padding"][0]:
                return Rows()
        mixed = (kind.operator for _, x in operands if isinstance(kind := self.kind_of(x), Mixed))
        self.overwritten_by = self.overwritten_by or next(mixed, name)
        return Mixed(name)
