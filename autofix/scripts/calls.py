"""What each kind of export call asks for, and what it gives back to the script."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from autofix.inputs.sample import Sample
from autofix.source.render import display_path
from autofix.targets.base import Deployed, Target
from autofix.torch_private import tree_leaves

Lend = Callable[[Any], None]
"""Announces a file that the script is about to write."""


@dataclass(frozen=True)
class Place:
    """A call in the user's code. Its end tells it from the calls around it."""

    path: str
    line: int
    end: tuple[int, int]

    def __str__(self) -> str:
        return f"{display_path(self.path)}:{self.line}"


def _autocasts() -> dict[str, torch.dtype]:
    return {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}


@dataclass(eq=False)
class ExportCall:
    """A call of `torch.export.export`, and the base of the other kinds."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None
    strict: bool = False
    target: str = "export"
    place: Place | None = None
    """None for the job of a factory function."""
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    autocasts: dict[str, torch.dtype] = field(default_factory=_autocasts)

    parameters: ClassVar[tuple[str, ...]] = ("mod", "args")
    """The names under which the call takes the model and the example. Empty if it takes no `dynamic_shapes`."""

    @property
    def input_names(self) -> list[str]:
        """Return the names that the call gives the first tensors among the inputs."""
        return []

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `autofix.repair` that the call settles."""
        names = ("args", "kwargs", "dynamic_shapes", "strict", "target")
        return {"mod": self.model, **{name: getattr(self, name) for name in names}}

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    def backend(self, takes_grown: bool) -> Target | None:
        """Return the target with this call's own settings, if it has any."""
        return None

    def spelled(self, model: Any, example: Sample, spec: Any) -> Any:
        """Return `dynamic_shapes` as this call takes it."""
        return spec

    def example_code(self, args: str) -> tuple[str, str | None]:
        """Return code for the tuple of positional inputs, and for the keywords if the call's `args` holds those too."""
        return args, None

    def keyword_changes(self, has_new_spec: bool, program: Any) -> dict[str, str | None]:
        """Return the code for each keyword that the call needs besides, or None for one that it is to lose."""
        return {}

    def needs_new_spec(self) -> bool:
        """Tell whether torch would make other axes dynamic than the script names."""
        return False

    def returned(self, fixed: nn.Module, program: Any, deployed: Deployed | None, lend: Lend) -> Any:
        """Do what the call would have done. `deployed` is None unless it was made with the call's own settings."""
        return program


@dataclass(eq=False)
class CompileCall(ExportCall):
    """The first call of a module from `torch.compile`, or a call of `torch_tensorrt.compile`."""

    parameters = ()

    def returned(self, fixed: nn.Module, program: Any, deployed: Deployed | None, lend: Lend) -> Any:
        return fixed


def tensorrt_call(
    module: Any,
    ir: str = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    **options: Any,
) -> CompileCall:
    given = inputs if inputs is not None else arg_inputs or ()
    device = next((each.device for each in module.parameters()), None) if isinstance(module, nn.Module) else None

    def split(each: Any) -> tuple[Any, ...]:
        if isinstance(each, list | tuple):
            return tuple(type(each)(part) for part in zip(*map(split, each))) if each else (each, each)
        if isinstance(each, dict):
            examples, specs = split(list(each.values()))
            return dict(zip(each, examples)), dict(zip(each, specs))
        example, spec = example_and_spec(each)
        return example.to(device) if isinstance(example, torch.Tensor) else example, spec

    args, specs = split(tuple(given) if isinstance(given, list | tuple) else (given,))
    kwargs, keyword_specs = split(dict(kwarg_inputs or {}))
    spec = (*specs, *keyword_specs.values())
    is_dynamic = any(dim is not None for dim in tree_leaves(spec))
    return CompileCall(module, args, kwargs, spec if is_dynamic else None, bool(options.get("strict")), "tensorrt")


def example_and_spec(given: Any) -> tuple[Any, dict[int, Any] | None]:
    """Read a tensor, or a `torch_tensorrt.Input` with one shape or a range of them."""
    if not hasattr(given, "example_tensor"):
        return given, None
    own = getattr(given, "torch_tensor", None)  # `example_tensor` makes integers all zeros
    if not isinstance(given.shape, dict):
        return own if own is not None else given.example_tensor(), None
    names, spec = getattr(given, "shared_dims", None) or {}, {}
    for axis, (low, high) in enumerate(zip(given.shape["min_shape"], given.shape["max_shape"])):
        if low != high:
            named = torch.export.Dim(names[axis], min=low, max=high) if axis in names else None
            spec[axis] = named or torch.export.Dim.DYNAMIC(min=low, max=high)
    return own if own is not None else given.example_tensor("opt_shape"), spec or None


def as_module(function: Any) -> nn.Module | None:
    """Return the module itself, or the one whose `forward` this is."""
    is_method = inspect.ismethod(function) and function.__name__ in ("forward", "_call_impl")
    module = function.__self__ if is_method else function
    return module if isinstance(module, nn.Module) else None
