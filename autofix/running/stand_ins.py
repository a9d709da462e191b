"""Replays the results of large submodules that no fix touches, so that the code around them is cheap to run."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autofix.running.compare import flatten
from autofix.running.cost import Cost, Meter, TooCostly
from autofix.running.float64 import widened
from autofix.torch_private import tree_leaves, tree_map_only

FEWEST_PARAMETERS = 4096
STORED_ELEMENTS = 3e7


def untouched(original: nn.Module, rebuilt: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of the outermost large submodules that run the same code in both."""
    for (name, before), after in zip(original.named_children(), rebuilt.children()):
        is_same = all(
            type(a) is type(b) and "forward" not in vars(b) for a, b in zip(before.modules(), after.modules())
        )
        if not is_same or isinstance(before, nn.ModuleList | nn.ModuleDict):
            yield from untouched(before, after, f"{prefix}{name}.")
        elif sum(parameter.numel() for parameter in before.parameters()) >= FEWEST_PARAMETERS:
            yield prefix + name


class Replay:
    """Each submodule runs once for each shape of its arguments. Later calls get that result, whatever their values."""

    def __init__(self, most_shapes: int) -> None:
        self._most_shapes = most_shapes
        self.real_runs: Counter[str] = Counter()
        self._results: dict[Any, Any] = {}
        self._stored, self.seconds = 0, 0.0
        self.arguments: list[Any] = []
        """The tensors of each call, which must be compared since the results do not depend on them."""

    @contextlib.contextmanager
    def metering(self, limit: Cost) -> Iterator[Meter]:
        """Yield a meter for one run, and add its time to `seconds` unless it was spent on results to replay."""
        runs = self.real_runs.total()
        yield (meter := Meter(limit))
        self.seconds += meter.cost.seconds * (self.real_runs.total() == runs)
        self.arguments.clear()

    def install(self, module: nn.Module, names: list[str]) -> nn.Module:
        for name in names:
            part = module.get_submodule(name)
            part.forward = self._replaying(name, part.forward)  # type: ignore[method-assign]
        return module

    def _replaying(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves = tree_leaves((args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            self.arguments.append([tensor.clone() for tensor in tensors])
            key = name, *kwargs, *map(_form, leaves)
            if key not in self._results:
                if self._stored > STORED_ELEMENTS or self.real_runs[name] >= self._most_shapes:
                    raise TooCostly
                self.real_runs[name] += 1
                self._results[key] = real(*args, **kwargs)
                self._stored += sum(x.numel() for x in flatten(self._results[key]).values() if torch.is_tensor(x))
            result = tree_map_only(torch.Tensor, torch.clone, self._results[key])
            is_precise = any(tensor.dtype == torch.float64 for tensor in tensors)
            return tree_map_only(torch.Tensor, widened, result) if is_precise else result

        return forward


def _form(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.is_floating_point()
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf)
