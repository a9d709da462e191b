"""Runs a module on one input: from fresh state, with a fixed seed, and within limits."""

from __future__ import annotations

import contextlib
import dis
import functools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autofix.inputs.sample import Sample
from autofix.rebuild.state import Snapshot, reachable
from autofix.source.files import is_model_code
from autofix.torch_private import TorchDispatchMode, tree_leaves, tree_map_only, written_arguments

_SIZED_BY_ARGUMENT = {
    "zeros",
    "ones",
    "full",
    "empty",
    "rand",
    "randn",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "repeat",
    "upsample_nearest1d",
    "upsample_linear1d",
}
_SIZED_BY_NUMBER = {"arange", "linspace", "eye", "constant_pad_nd", "randperm"}


class TooCostly(BaseException):
    """Not an Exception, so that a model's own `except` cannot swallow it."""


@dataclass(frozen=True)
class Cost:
    operations: float
    elements: float


class Meter(TorchDispatchMode):
    """Counts work rather than time, so that the same seed always keeps the same inputs."""

    def __init__(self, limit: Cost) -> None:
        super().__init__()
        self.operations = self.elements = 0
        self.reads_values = False
        """Whether tensor values may have decided how much work there was."""
        self._limit = limit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        self.reads_values |= func is torch.ops.aten._local_scalar_dense.default
        if self.operations > self._limit.operations or _requested(func, args) > self._limit.elements:
            raise TooCostly
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_nested:
            self.elements += result.numel()
            if self.elements > self._limit.elements:
                raise TooCostly
        return result


def _requested(operator: Any, args: Any) -> float:
    """About how many elements an operator will allocate, where its arguments rather than its inputs decide."""
    name = getattr(operator, "__name__", "").partition(".")[0]
    if name in _SIZED_BY_ARGUMENT:
        return max((math.prod(size) for size in args if isinstance(size, list)), default=0)
    if name in _SIZED_BY_NUMBER:
        return max((abs(n) for n in tree_leaves(args[:2]) if isinstance(n, int | float)), default=0)
    if name in ("repeat_interleave", "bincount") and args[0].numel():
        return float(args[0].double().sum() if name == "repeat_interleave" else args[0].max())
    return 0


class ParameterGuard(TorchDispatchMode):
    """Undoes in-place writes to parameters, which copies of a module share with the original."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._by_storage = {parameter.untyped_storage().data_ptr(): parameter for parameter in module.parameters()}
        self._saved: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_arguments(func, args) if hasattr(func, "overloadpacket") else ():
            parameter = self._by_storage.get(tensor.untyped_storage().data_ptr())
            if parameter is not None and parameter not in self._saved:
                self._saved[parameter] = parameter.detach().clone()
        return func(*args, **(kwargs or {}))

    def undo(self) -> list[torch.Tensor]:
        for parameter, saved in self._saved.items():
            parameter.data.copy_(saved)
        return list(self._saved)


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeoutError in code that runs too long. Only the main thread can be interrupted."""
    usable = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if seconds is None or not usable or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def expire(number: int, frame: Any) -> None:
        raise TimeoutError(f"still running after {seconds:.0f} s")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@dataclass
class Outcome:
    result: Any = None
    inputs: Sample | None = None
    """The inputs as the call left them."""
    error: BaseException | None = None
    cost: Cost = Cost(0, 0)
    """If it was metered."""

    def rejection(self) -> tuple[str, int] | None:
        """The file and line, if the model's own `raise`, `assert` or `torch._check` ended the call."""
        entry = self.error.__traceback__ if isinstance(self.error, Exception) else None
        place, deliberate = None, False
        while entry:
            code = entry.tb_frame.f_code
            if is_model_code(code.co_filename):
                place = code.co_filename, entry.tb_lineno
                raises = code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"] and entry.tb_next is None
                deliberate = raises or bool(
                    entry.tb_next and entry.tb_next.tb_frame.f_code.co_name.startswith("_check")
                )
            entry = entry.tb_next
        return place if deliberate else None


class Runner:
    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        seconds: float | None,
        written_parameters: bool = False,
    ) -> None:
        self.function, self.device, self._seconds = function, device, seconds
        self._snapshot = Snapshot(function, written_parameters) if isinstance(function, nn.Module) else None
        self.changed: list[Any] = []
        """The state that the last call changed, before it was put back."""

    @functools.cached_property
    def held(self) -> set[int]:
        """The ids of what the function holds."""
        return set(map(id, reachable(self.function)))

    def __call__(self, sample: Sample, around: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        inputs = sample.to(self.device).fresh()
        try:
            with self.fresh_state(), torch.no_grad():
                with time_limit(self._seconds), around or contextlib.nullcontext():
                    result = self.function(*inputs.args, **inputs.kwargs)
                # The result may be a buffer, which the next call would write to.
                return Outcome(self._detached(result), inputs)
        except (Exception, TooCostly) as error:
            return Outcome(error=error)

    def _detached(self, result: Any) -> Any:
        writes = self._snapshot is not None and self._snapshot.has_written_tensors()
        return tree_map_only(torch.Tensor, torch.clone, result) if writes else result

    @contextlib.contextmanager
    def fresh_state(self, seed: int = 0) -> Iterator[None]:
        on_cuda = self.device.type == "cuda"
        with torch.random.fork_rng(devices=[self.device] if on_cuda else []):
            torch.default_generator.manual_seed(seed)
            if on_cuda:
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(seed)
            try:
                yield
            finally:
                self.changed = self._snapshot.restore() if self._snapshot else []
