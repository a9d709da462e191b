"""Watches a run's operators: which of them look at values, and which may raise on values."""

from __future__ import annotations

import functools
import sys
import traceback
from collections import Counter
from types import CodeType
from typing import Any

import torch

from autofix.frames import is_model_code
from autofix.rebuild.state import memory_of
from autofix.source.locate import function_of
from autofix.torch_private import TorchDispatchMode, tree_leaves, written_arguments

# What these do to a value depends on no value, so agreement on one input of a shape shows agreement on all.
_MOVES = {
    "_unsafe_view", "clone", "copy", "cat", "stack", "flip", "roll", "repeat", "constant_pad_nd", "reflection_pad1d",
    "reflection_pad2d", "replication_pad1d", "replication_pad2d", "fill", "zero", "new_zeros", "new_ones", "new_full",
    "new_empty", "zeros_like", "ones_like", "full_like", "empty_like", "upsample_bicubic2d", "upsample_bilinear2d",
    "upsample_linear1d", "upsample_nearest1d", "upsample_nearest2d", "mean", "sum", "cumsum", "_to_copy",
}  # fmt: skip
_MOVES_BY_TABLE = {"index", "index_select", "index_put", "masked_fill", "add", "mul"}
_LOOKUPS = ("index", "gather", "scatter", "embedding", "take", "one_hot", "nll_loss", "put")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "isin", "bucketize", "searchsorted")
_SCALINGS = ("mul", "div", "floor_divide")
_DIVISIONS = ("floor_divide", "remainder", "fmod")
_FAILING = (
    "bincount", "repeat_interleave", "multinomial", "bernoulli", "poisson", "histc", "histogram", "_histogram",
    "_assert", "_linalg_check", "_linalg_svd", "_linalg_eig", "linalg_eig", "linalg_lstsq", "linalg_pinv",
    "cholesky_inverse", "_ctc_loss", "multi_margin_loss", "multilabel_margin_loss", "max_unpool",
)  # fmt: skip
_SELECTIONS = ("nonzero", "masked_select", "_unique", "unique_")
_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "mode", "select", "median", "nanmedian")
_NEED_ENOUGH = ("topk", "kthvalue", "_local_scalar_dense", "convolution", "max_pool", "avg_pool", "unfold", "_fft")
NEED_ENTRIES = (*_EXTREMES, *_NEED_ENOUGH)


class Arithmetic(TorchDispatchMode):
    """Counts the operators that look at values from inputs or parameters, each with its constants."""

    def __init__(self, held: set[int]) -> None:
        """`held` are the ids of what the module holds."""
        super().__init__()
        self._held, self._tables = held, dict[int, torch.Tensor]()
        self.seen: Counter[Any] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = str(func).split(".")[1].removesuffix("_"), tree_leaves((args, kwargs))
        data = [x for x in operands if isinstance(x, torch.Tensor) and x.numel() and not self._is_table(x)]
        is_move = getattr(func, "is_view", False) or name in _MOVES
        # A factor changes no zero, so inputs may fail to show it.
        factors = [_fingerprint(x) for x in operands if self._is_factor(x)] if name == "mul" and data else []
        is_scaled = name == "mul" and any(type(x) in (int, float) and x != 1 for x in operands)
        by_table = name in _MOVES_BY_TABLE and not is_scaled and not factors
        if data and not is_move and not (by_table and len(data) == 1 and data[0] is args[0]):
            self.seen[name, *(x for x in operands if type(x) in (int, float) and x), *factors] += 1
        result = func(*args, **(kwargs or {}))
        for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if data:
                self._tables.pop(id(tensor), None)
            else:
                self._tables[id(tensor)] = tensor
        return result

    def _is_factor(self, value: Any) -> bool:
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return is_dense and self._is_table(value) and bool((value != 1).any())

    def _is_table(self, tensor: torch.Tensor) -> bool:
        """Tell whether it is made from sizes and stored constants alone."""
        return id(tensor) in self._tables or (id(tensor) in self._held and not isinstance(tensor, torch.nn.Parameter))


def _fingerprint(table: torch.Tensor) -> int:
    return hash(table.to("cpu", torch.complex64).numpy(force=True).tobytes())


class _Selections:
    """Follows the sizes that values decide, as that of `x[mask]`. No guard of export covers them."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[torch.Tensor, set[int]]] = {}
        self._masks: dict[int, dict[int, torch.Tensor]] = {}
        """For each of those tensors, what it was selected by. That is kept, so that no id is used twice."""

    def _of(self, value: Any) -> set[int]:
        return self._sizes[id(value)][1] if id(value) in self._sizes else set()

    def see(self, name: str, args: Any, result: Any) -> None:
        is_masked = name == "index" and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        is_source = is_masked or name.startswith(_SELECTIONS)
        if not (is_source or self._sizes):
            return
        given = [x for x in tree_leaves(args) if torch.is_tensor(x) and not x.is_nested]
        decided = set[int]().union(*map(self._of, given))
        settled = {1} | {size for x in given for size in x.shape} - decided
        masks = {key: mask for x in given for key, mask in self._masks.get(id(x), {}).items()}
        if is_source:
            masks |= {id(x): x for x in given[is_masked or name == "masked_select" :]}
        for tensor in (x for x in tree_leaves(result) if torch.is_tensor(x) and (is_source or decided)):
            sizes = {size for size in tensor.shape if size in decided or size not in settled}
            if sizes := sizes or ({*tensor.shape} if is_source else sizes):
                self._sizes[id(tensor)], self._masks[id(tensor)] = (tensor, sizes), masks

    def may_differ(self, operator: Any, args: Any) -> bool:
        """Tell whether the operator pairs a selection with one that another mask made."""
        masks = [{*self._masks[id(x)]} for x in args if id(x) in self._masks]
        if store := self._stored_rows(operator, args):
            masks = [{*self._masks.get(id(x), [id(x)])} for x in store]
        return len(masks) > 1 and bool(store or torch.Tag.pointwise in operator.tags) and masks[0].isdisjoint(masks[1])

    def meets_fixed_rows(self, operator: Any, args: Any) -> bool:
        """Tell whether the operator pairs a selection with a size that no mask decides."""
        if store := self._stored_rows(operator, args):
            return id(store[1]) not in self._masks
        if torch.Tag.pointwise not in operator.tags:
            return False
        others = [x.shape for x in args if torch.is_tensor(x) and not self._of(x)]
        for selected in filter(self._of, args):
            axes = [at for at in range(-selected.dim(), 0) if selected.shape[at] in self._of(selected)]
            # Among axes of one size, it is not known which was selected along.
            if len(axes) == 1 and any(len(shape) >= -axes[0] and shape[axes[0]] != 1 for shape in others):
                return True
        return False

    def _stored_rows(self, operator: Any, args: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return the mask or selected index of a store that needs a row for each place, and those rows."""
        match str(operator).split(".")[1].removesuffix("_"), args:
            case "index_put", (whole, indices, rows, *_):
                taken = sum(x.dim() if x is not None and x.dtype == torch.bool else 1 for x in indices)
                axis = taken - whole.dim() - 1
                places = [x for x in indices if x is not None and rows.dim() >= -axis and rows.shape[axis] != 1]
            case "index_add" | "index_copy", (_, _, index, rows, *_):
                places = [index]
            case _:
                return None
        return next(((x, rows) for x in places if x.dtype == torch.bool or self._of(x)), None)

    def may_run_out(self, name: str, args: Any) -> bool:
        """Tell whether it is a `masked_scatter` whose mask may ask for more entries than the source has."""
        if not name.startswith("masked_scatter"):
            return False
        whole, mask, source = args
        masks = self._masks.get(id(source))
        return memory_of(mask) not in map(memory_of, masks.values()) if masks else source.numel() < whole.numel()

    def may_be_too_few(self, name: str, args: Any) -> bool:
        """Tell whether the operator needs entries along such a size."""
        if not args or not (decided := self._of(args[0])):
            return False
        is_extreme_norm = name == "linalg_vector_norm" and len(args) > 1 and not 0 <= args[1] < torch.inf
        if name not in _EXTREMES and not is_extreme_norm:
            return name.startswith(_NEED_ENOUGH)
        axes = [each for each in tree_leaves(args[1 + is_extreme_norm :][:1]) if each is not None]
        return not any(map(torch.is_tensor, axes)) and (not axes or any(args[0].shape[at] in decided for at in axes))


class Raising(Arithmetic):
    """Finds, among the operators that these lines of a file run, one that may raise on values and one that writes."""

    def __init__(self, held: set[int], path: str, lines: range) -> None:
        super().__init__(held)
        self._path, self._lines, self.found = path, lines, ""
        self._made: dict[int, torch.Tensor] = {}
        self._selections = _Selections()
        self.check = ""
        """An operator that may reject its floats, as an inverse does."""
        self.misfit = ""
        """An operator that needs a selection to have as many rows as a tensor that is none."""
        self.write = ""
        """An operator that changes a tensor from before these lines."""
        self.hidden_write = ""
        """The same, inside a function or layer that the lines call."""
        self.written = set[int]()
        """The memory of all such tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func).split(".")[1]
        if (callees := self._callees()) is None:
            self._selections.see(name, args, result := super().__torch_dispatch__(func, types, args, kwargs))
            return result
        sizes = self._selections
        if sizes.may_be_too_few(name, args) or sizes.may_differ(func, args) or sizes.may_run_out(name, args):
            self.found = name
        if sizes.meets_fixed_rows(func, args):
            self.found = self.misfit = name
        is_rounded = name in ("div", "div_") and bool((kwargs or {}).get("rounding_mode"))
        takes_integers = name.startswith(_LOOKUPS + _DIVISIONS) or (is_rounded and not _is_float(args[0]))
        data = [x for x in tree_leaves(args[takes_integers:]) if torch.is_tensor(x) and not self._is_table(x)]
        integers = [x for x in data if not x.is_floating_point() and x.dtype != torch.bool]
        if integers and takes_integers:
            self.found = name
        if data and (name.startswith(_FAILING) or name in ("binary_cross_entropy", "cholesky")):
            self.found = self.check = name
        if written := {memory_of(x) for x in written_arguments(func, args) if x.numel()} - self._made.keys():
            self.written |= written
            self.write, self.hidden_write = name, name if callees else self.hidden_write
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._selections.see(name, args, result)
        given = {memory_of(x) for x in tree_leaves(args) if torch.is_tensor(x)}
        self._made |= {memory_of(x): x for x in tree_leaves(result) if torch.is_tensor(x) and memory_of(x) not in given}
        return result

    def _callees(self) -> int | None:
        """Count the functions and layers between the lines and this operator. Return None if they do not run it."""
        count = 0
        for frame, line in traceback.walk_stack(sys._getframe()):
            is_own = is_model_code(frame.f_code.co_filename)
            if is_own and line in self._lines and (key := function_of(frame.f_code)) and key.path == self._path:
                return count
            count += is_own or frame.f_code.co_name == "forward"
        return None


class Comparisons(TorchDispatchMode):
    """Collects the dtype in which each pair of tensors with different dtypes is compared, which no result shows."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[tuple[torch.dtype, ...]] = set()
        self.wide_factors = 0
        """How often float16 is scaled by a 0-d tensor of another dtype, which the kernel reads as a float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pair = [each for each in args[:2] if torch.is_tensor(each)]
        name, is_mixed = str(func).split(".")[1].removesuffix("_"), len({each.dtype for each in pair}) > 1
        if is_mixed and name in _COMPARISONS:
            self.dtypes.add((pair[0].dtype, pair[1].dtype, torch.result_type(*pair)))
        elif is_mixed and name in _SCALINGS:
            self.wide_factors += torch.result_type(*pair) == torch.float16 and not pair[1].dim()
        return func(*args, **(kwargs or {}))


class BusyLines(TorchDispatchMode):
    """Collects the file and number of each line that runs an operator, itself or through what it calls."""

    def __init__(self) -> None:
        super().__init__()
        self._places: set[tuple[CodeType, int]] = set()

    @functools.cached_property
    def lines(self) -> set[tuple[str, int]]:
        return {(key.path, line) for code, line in self._places if (key := function_of(code))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(sys._getframe())
        self._places.update((frame.f_code, line) for frame, line in frames if is_model_code(frame.f_code.co_filename))
        return func(*args, **(kwargs or {}))


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if torch.is_tensor(value) else isinstance(value, float)
