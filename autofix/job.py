"""What the caller asked for, checked."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.torch_private import private_device_type, tree_leaves

if TYPE_CHECKING:
    from autofix.targets.base import Target

SIZES = ("exact", "padded", "static")
STATES = ("inside", "explicit", "reset")


@dataclass(frozen=True)
class Job:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    strict: bool = False
    target: str = "export"
    sizes: str = "exact"
    max_sizes: Mapping[str, int] | None = None
    inputs: Any = None
    outputs: Any = None
    device: str | torch.device | None = None
    rtol: float | None = None
    atol: float | None = None
    examples: int | None = None
    seed: int = 0
    timeout: float | None = None
    select: Collection[str] | None = None
    ignore: Collection[str] | None = None
    allow_inconclusive: bool = False
    state: str = "inside"
    backend: Target | None = None
    """The target with the settings of a script's own call."""
    as_written: bool = False
    """Whether to export the text of the patched files, in place of private clones."""
    exports_with_grad: bool = True
    takes_state: bool = False
    """Whether the module is a twin, whose last keyword is the state of the model."""
    origin: Job | None = None
    """The job on an accelerator of which this one is the copy on the CPU."""
    buckets: tuple[int, ...] = ()
    """With static sizes: several maxima for one dimension, each of which gets a program of its own."""
    bucketed: str = ""
    """The name of that dimension. By default it is the one with the largest maximum."""

    def __post_init__(self) -> None:
        check_module(self.module)
        if not isinstance(self.args, tuple):
            raise InputError(f"args must be a tuple of positional inputs, not {type(self.args).__name__}")
        if not isinstance(self.kwargs, dict):
            raise InputError(f"kwargs must be a dict of keyword inputs, not {type(self.kwargs).__name__}")
        if self.sizes not in SIZES:
            raise InputError(f"sizes must be one of {', '.join(SIZES)}, not {self.sizes!r}")
        if self.state not in STATES:
            raise InputError(f"state must be one of {', '.join(STATES)}, not {self.state!r}")
        if self.max_sizes and self.sizes == "exact" and self.state != "explicit":
            raise InputError('max_sizes applies only with sizes="padded" or "static", or with state="explicit"')
        if self.state == "explicit" and (self.sizes == "static" or self.strict):
            raise InputError('state="explicit" works neither with sizes="static" nor with strict=True')
        if self.buckets and self.sizes != "static":
            raise InputError("--buckets applies only with --sizes static")
        if not all(isinstance(size, int) and size > 0 for size in (self.max_sizes or {}).values()):
            raise InputError(f"each of max_sizes must be a whole number of at least 1, not {self.max_sizes!r}")
        if self.examples is not None and (not isinstance(self.examples, int) or self.examples < 1):
            raise InputError(f"examples must be a whole number of at least 1, not {self.examples!r}")
        for name in ("rtol", "atol", "timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < float("inf")):
                raise InputError(f"{name} must be a finite number that is not negative, not {value!r}")
        if any(tensor.is_meta for tensor in self._tensors()):
            raise InputError("the model or its inputs are on the meta device; fuzzing needs real weights and values")
        if self.device is not None:
            _check_device(self.device)

    def _tensors(self) -> list[torch.Tensor]:
        inputs = [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]
        return [*self.module.parameters(), *self.module.buffers(), *inputs]

    @property
    def home(self) -> torch.device:
        """The device that the model is on."""
        devices = (tensor.device for tensor in self._tensors())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def check_module(module: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("a TorchScript module has no Python source to repair; pass the module that it was made from")
    if not isinstance(module, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")


def _check_device(name: str | torch.device) -> None:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"{name!r} is not a device; use cpu, cuda or cuda:N") from None
    if device.type not in ("cpu", "cuda", private_device_type()):
        raise InputError(f"device {name!r} is not supported; use cpu, cuda or cuda:N")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device {str(name)!r} was asked for, but torch {torch.__version__} finds no CUDA device here")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {str(name)!r} was asked for, but there are {torch.cuda.device_count()} CUDA devices")
