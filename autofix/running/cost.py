"""What a run costs, counted as work and not as time, so that the same seed keeps the same inputs on any machine."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autofix.torch_private import TorchDispatchMode, tree_leaves

ELEMENTS_PER_SECOND, FLOPS_PER_SECOND = 1e9, 5e10
"""Of a nominal processor core."""
FLOPS_PER_WEIGHT_READ = 16
_SIZED_BY_ARGUMENT = {
    "zeros", "ones", "full", "empty", "rand", "randn", "new_zeros", "new_ones", "new_full", "new_empty", "repeat",
    "upsample_nearest1d", "upsample_linear1d",
}  # fmt: skip
_SIZED_BY_NUMBER = {"arange", "linspace", "eye", "constant_pad_nd", "randperm"}
_COPYING = {"cat", "stack", "clone", "_to_copy"}
_READING = {"_local_scalar_dense", "repeat_interleave", "bincount"}
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


class TooCostly(BaseException):
    """Not an Exception, so that a model's own `except` cannot swallow it."""


class Cost(NamedTuple):
    operations: float = 0
    elements: float = 0
    """Of all results together, views apart."""
    flops: float = 0
    largest: float = 0
    """The elements of the largest tensor, which is what decides peak memory."""

    @property
    def seconds(self) -> float:
        """The nominal time of the arithmetic."""
        return self.elements / ELEMENTS_PER_SECOND + self.flops / FLOPS_PER_SECOND

    def exceeds(self, limit: Cost) -> bool:
        return any(own > most for own, most in zip(self, limit))

    def times(self, factor: float, least: Cost) -> Cost:
        return Cost(*(max(factor * own, floor) for own, floor in zip(self, least)))

    def plus(self, other: Cost) -> Cost:
        return Cost(self[0] + other[0], self[1] + other[1], self[2] + other[2], max(self[3], other[3]))


UNLIMITED = Cost(math.inf, math.inf, math.inf, math.inf)


class Meter(TorchDispatchMode):
    """Counts a run's cost, and raises TooCostly before the operator that would take it past the limit."""

    def __init__(self, limit: Cost = UNLIMITED) -> None:
        super().__init__()
        # This runs for every operator of most inputs, and plain numbers are much cheaper to add than a Cost.
        self._operations = self._elements = self._flops = self._largest = 0.0
        self._calls: list[tuple[str, int, float, float]] = []
        self.reads_values = False
        """Whether tensor values may have decided how much work there was."""
        self.reads_numbers = False
        """Whether they may have done so as sizes or counts, and not only by choosing a branch."""
        self._limit = limit

    @property
    def cost(self) -> Cost:
        return Cost(self._operations, self._elements, self._flops, self._largest)

    @property
    def by_operator(self) -> ByOperator:
        """Return the cost of each call, by the name of its operator."""
        found = defaultdict(list)
        for name, operations, elements, flops in self._calls:
            found[name].append(Cost(operations, elements, flops, elements))
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_view, is_pointwise = _kind(func)
        if name in _READING:
            self.reads_values |= name == "_local_scalar_dense"
            self.reads_numbers |= args[0].dtype != torch.bool
        elements, flops = (0, 0) if is_view else (_broadcast(args), 0) if is_pointwise else _foreseen(name, args)
        if self._would_exceed(1, elements, flops):
            raise TooCostly
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and not first.is_nested and not is_view:
            elements = max(elements, first.numel())
        self._count(name, 1, elements, flops)
        if name in _FIRST_FACTOR:
            self._count("reading weights", 0, 0, FLOPS_PER_WEIGHT_READ * args[_FIRST_FACTOR[name] + 1].numel())
        return result

    def _would_exceed(self, operations: int, elements: float, flops: float) -> bool:
        most_operations, most_elements, most_flops, largest = self._limit
        return (
            self._operations + operations > most_operations
            or self._elements + elements > most_elements
            or self._flops + flops > most_flops
            or elements > largest
            or self._largest > largest
        )

    def _count(self, name: str, operations: int, elements: float, flops: float) -> None:
        self._operations += operations
        self._elements += elements
        self._flops += flops
        if elements > self._largest:
            self._largest = elements
        self._calls.append((name, operations, elements, flops))
        if self._would_exceed(0, 0, 0):
            raise TooCostly


@functools.cache
def _kind(operator: Any) -> tuple[str, bool, bool]:
    name = getattr(operator, "__name__", "").partition(".")[0]
    # `lift_fresh` is how the result of `torch.tensor(a_list)` first shows.
    is_view = (getattr(operator, "is_view", False) and name != "lift_fresh") or name == "_unsafe_view"
    return name, is_view, torch.Tag.pointwise in getattr(operator, "tags", ())


def _broadcast(args: Sequence[Any]) -> float:
    shapes = [each.shape[::-1] for each in args if isinstance(each, torch.Tensor) and not each.is_nested]
    if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
        return shapes[0].numel()
    if not shapes or any(a != b and 1 not in (a, b) for a, b in zip(shapes[0], shapes[1])):
        return 0
    return math.prod(max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1))


def _foreseen(name: str, args: Sequence[Any]) -> tuple[float, float]:
    """Return the elements and flops of an operator whose cost can far exceed the size of its inputs."""
    if name in _FIRST_FACTOR:
        left, right = args[_FIRST_FACTOR[name] :][:2]
        return math.prod(left.shape[:-1]) * right.shape[-1], 2 * left.numel() * right.shape[-1]
    if name == "convolution" and args[0].dim() > 2:
        places = args[0].shape[0] * math.prod(args[0].shape[2:])
        return 0, 2 * args[1].numel() * places / (1 if args[6] else math.prod(args[3]) or 1)
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        # The fused kernel never holds the scores, but the decomposed program does.
        scores = math.prod(args[0].shape[:-1]) * args[1].shape[-2]
        return scores, 4 * scores * args[0].shape[-1]
    if name == "_native_multi_head_attention" and not args[0].is_nested:
        scores = math.prod(args[0].shape[:-1]) * args[1].shape[-2] * args[4]
        return scores, 4 * scores * args[3] / args[4] + 8 * args[0].numel() * args[3]
    if name == "_transformer_encoder_layer_fwd" and not args[0].is_nested:
        rows, weights = math.prod(args[0].shape[:-1]), sum(x.numel() for x in args[3:18] if torch.is_tensor(x))
        return rows * args[0].shape[-2] * args[2], 2 * rows * (weights + 2 * args[0].shape[-2] * args[1])
    if name == "mkldnn_rnn_layer":
        return 0, 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
    if name in ("_cdist_forward", "_euclidean_dist"):
        return math.prod(args[0].shape[:-1]) * args[1].shape[-2], 2 * args[0].numel() * args[1].shape[-2]
    if name in _COPYING:  # a view from `expand` costs nothing until it is copied
        return sum(x.numel() for x in tree_leaves(args[0]) if not x.is_nested), 0
    if name in _SIZED_BY_ARGUMENT:
        return max((math.prod(size) for size in args if isinstance(size, list)), default=0), 0
    if name in _SIZED_BY_NUMBER:
        return max((abs(n) for n in tree_leaves(args[:2]) if isinstance(n, int | float)), default=0), 0
    if name in ("repeat_interleave", "bincount") and args[0].numel():
        return float(args[0].double().sum() if name == "repeat_interleave" else args[0].max()), 0
    return 0, 0


ByOperator = Mapping[str, list[Cost]]


class Estimator:
    """Predicts an input's cost from its sizes: the cost of each call of an operator is a power of each size."""

    def __init__(
        self, example: Mapping[str, int], costs: ByOperator, probes: Mapping[str, tuple[int, ByOperator]]
    ) -> None:
        """`probes` hold, for each size, another value of it and the costs of a run in which only that differed."""
        self._example = {name: example[name] for name in probes}
        self._terms: dict[tuple[Cost, ...], Cost] = defaultdict(Cost)
        """The example's cost, split by its powers."""
        for operator, calls in costs.items():
            runs = [(size / example[name], other.get(operator, [])) for name, (size, other) in probes.items()]
            # Calls that a loop or a branch adds cannot be paired, and count as growing at most in proportion.
            is_paired = all(len(other) == len(calls) for _, other in runs)
            for index, cost in enumerate(calls if is_paired else [_total(calls)]):
                powers = tuple(
                    _powers(cost, other[index] if is_paired else _total(other), ratio, 3 if is_paired else 1)
                    for ratio, other in runs
                )
                self._terms[powers] = self._terms[powers].plus(cost)

    def cost(self, sizes: Mapping[str, int]) -> Cost:
        ratios = [max(sizes[name], 1) / size for name, size in self._example.items()]

        def scaled(cost: Cost, powers: tuple[Cost, ...]) -> Cost:
            return Cost(*(part * math.prod(map(pow, ratios, each)) for part, *each in zip(cost, *powers)))

        return _total([scaled(cost, powers) for powers, cost in self._terms.items()])


def _total(costs: list[Cost]) -> Cost:
    return functools.reduce(Cost.plus, costs, Cost())


def _powers(before: Cost, after: Cost, ratio: float, most: int) -> Cost:
    return Cost(*(round(min(max(math.log(b / a, ratio), 0), most), 1) if a and b else 0 for a, b in zip(before, after)))
