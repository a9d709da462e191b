"""Copies of a model on other devices, and running there without ruining the device for the process."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from autofix.inputs.sample import Sample
from autofix.rebuild.modules import copy_module
from autofix.rebuild.state import reachable
from autofix.running.emulation import plain_operators
from autofix.torch_private import TorchDispatchMode, is_fake, named_arguments

CPU = torch.device("cpu")
_CALLERS_DEFAULT = contextvars.ContextVar("default device", default=CPU)


def _tensors(module: nn.Module) -> dict[tuple[str, str, int], torch.Tensor]:
    """Return each tensor by its module, its attribute, and its place in that."""
    found: dict[tuple[str, str, int], torch.Tensor] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        own = {name: value for name, value in vars(part).items() if name not in ("_modules", "_parameters", "_buffers")}
        for name, value in [*own.items(), *part._parameters.items(), *part._buffers.items()]:
            held = (each for each in reachable([value]) if isinstance(each, torch.Tensor))
            found |= {(path, name, index): each for index, each in enumerate(held)}
    return found


@dataclass(frozen=True)
class Placement:
    """Where a model and its inputs go."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    takes_attributes: bool = True
    """Whether to move the tensors that are neither parameters nor buffers, which `Module.to` leaves behind."""
    on_host: frozenset[int] = frozenset()
    """The inputs that stay on the CPU."""
    like: nn.Module | None = None
    """A model on that device. Its parameters are shared, and each other tensor goes where it has its own."""

    def sample(self, sample: Sample) -> Sample:
        return replace(sample, on_host=self.on_host).to(dtype=self.dtype)

    def module(self, module: nn.Module) -> nn.Module:
        """Return a copy. Each tensor goes straight to its place, so no device holds the weights twice."""
        registered = {id(each) for each in (*module.parameters(), *module.buffers())}
        theirs, new = _tensors(self.like) if self.like else {}, dict[int, torch.Tensor]()
        for place, tensor in _tensors(module).items():
            is_registered, other = id(tensor) in registered, theirs.get(place)
            if isinstance(other, nn.Parameter) and self.dtype in (None, other.dtype):
                new[id(tensor)] = other
            elif id(tensor) not in new:
                moves = is_registered or self.takes_attributes
                device = other.device if other is not None else self.device if moves else None
                data = tensor.detach().to(device, self._dtype_of(tensor) if is_registered else None, copy=True)
                is_parameter = isinstance(tensor, nn.Parameter)
                new[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
        return copy_module(module, replaced=new)

    def _dtype_of(self, tensor: torch.Tensor) -> torch.dtype | None:
        # `Module.to` would cast complex tensors too, and drop their imaginary parts.
        wide = torch.complex128 if self.dtype == torch.float64 else None
        return self.dtype if tensor.is_floating_point() else wide if tensor.is_complex() else None


@contextlib.contextmanager
def cpu_by_default() -> Iterator[None]:
    """Make new tensors on the CPU, whatever `torch.set_default_device` says. `callers_default` brings that back."""
    if (default := torch.get_default_device()) == CPU:
        yield
        return
    token = _CALLERS_DEFAULT.set(default)
    try:
        with CPU:
            yield
    finally:
        _CALLERS_DEFAULT.reset(token)


def callers_default(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a model on this device, which may count on the caller's default one."""
    default = _CALLERS_DEFAULT.get()
    return default if CPU not in (default, device) else contextlib.nullcontext()


_ALONG_DIM = (
    "index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill",
    "index_reduce",
)  # fmt: skip


def _indices(name: str, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yield each index tensor of a call, with the least that it may hold and the size that it must stay under."""
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield given["indices"], 0, given["weight"].shape[0]
    elif name in ("take", "put"):
        yield given["index"], -given["self"].numel(), given["self"].numel()
    elif name in _ALONG_DIM:
        size = given["self"].shape[given["dim"]] if given["self"].dim() else 1
        yield given["index"], -size * (name == "index_fill"), size
    elif name in ("index", "index_put", "_index_put_impl", "_unsafe_index"):
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and axis < given["self"].dim():
                yield index, -given["self"].shape[axis], given["self"].shape[axis]
            axis += index.dim() if is_mask else 1


class IndexGuard(TorchDispatchMode):
    """Raises on the host for what would be a device-side assert, after which a process cannot use its GPU."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):
            return func(*[_guarded(each) if callable(each) else each for each in args], **(kwargs or {}))
        name = func.overloadpacket.__name__.rstrip("_")
        if name == "_assert_async" and not is_fake(args[0]) and not args[0]:
            raise RuntimeError(args[1] if len(args) > 1 else "an assertion failed")
        for index, least, size in _indices(name, named_arguments(func, args, kwargs or {})):
            if not is_fake(index) and bool(((index < least) | (index >= size)).any()):
                raise IndexError(f"an index of `{name}` is out of range for a size of {size}")
        return func(*args, **(kwargs or {}))


def _guarded(function: Any) -> Any:
    def run(*args: Any) -> Any:
        with IndexGuard():
            return function(*args)

    return run


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Return the context in which to run a model there."""
    with callers_default(device), plain_operators(), IndexGuard() if device != CPU else contextlib.nullcontext():
        yield
