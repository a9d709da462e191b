"""Stops the user's script where it exports or compiles its model, and takes the job from that call."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn

from autofix.errors import InputError
from autofix.source.locate import frame_position


class Captured(BaseException):
    """Passes any `except Exception` around the call."""

    def __init__(self, arguments: dict[str, Any], call: tuple[str, int, int] | None = None) -> None:
        self.arguments, self.call = arguments, call


@contextlib.contextmanager
def capturing(uses_tensorrt: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Importing it takes seconds, and it must see torch's own functions while it does.
        if uses_tensorrt and importlib.util.find_spec("torch_tensorrt"):
            stack.enter_context(mock.patch("torch_tensorrt.compile", _compile_tensorrt))
        stack.enter_context(mock.patch.object(torch.export, "export", _export))
        stack.enter_context(mock.patch("torch.onnx.export", _export_onnx))
        stack.enter_context(mock.patch.object(torch, "compile", _Compile(torch.compile)))
        yield


def _stop_at_caller(**arguments: Any) -> NoReturn:
    caller = sys._getframe(2)
    _, line, _, column = frame_position(caller.f_code, caller.f_lasti)
    raise Captured(arguments, (caller.f_code.co_filename, line or 0, column or 0))


def _export(
    mod: Any, args: Any, kwargs: Any = None, *, dynamic_shapes: Any = None, strict: bool = False, **_: Any
) -> None:
    _stop_at_caller(mod=mod, args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, strict=strict)


def _export_onnx(
    model: Any, args: Any = (), f: Any = None, *, kwargs: Any = None, dynamic_shapes: Any = None, **others: Any
) -> None:
    if others.get("dynamic_axes") and dynamic_shapes is None:
        raise InputError("torch.onnx.export was given dynamic_axes; give it dynamic_shapes instead")
    args = args if isinstance(args, tuple) else (args,)
    _stop_at_caller(mod=model, args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, target="onnx")


def _compile_tensorrt(
    module: Any, ir: str = "default", inputs: Any = None, arg_inputs: Any = None, kwarg_inputs: Any = None, **_: Any
) -> None:
    given = inputs if inputs is not None else arg_inputs or ()
    args = [_example_and_spec(each) for each in (given if isinstance(given, list | tuple) else [given])]
    kwargs = {name: _example_and_spec(each) for name, each in (kwarg_inputs or {}).items()}
    specs = tuple(spec for _, spec in (*args, *kwargs.values()))
    device = next((each.device for each in module.parameters()), None) if isinstance(module, nn.Module) else None

    def placed(example: Any) -> Any:
        return example.to(device) if isinstance(example, torch.Tensor) else example

    arguments = {
        "args": tuple(placed(x) for x, _ in args),
        "kwargs": {name: placed(x) for name, (x, _) in kwargs.items()},
    }
    raise Captured({"mod": module, **arguments, "dynamic_shapes": specs if any(specs) else None, "target": "tensorrt"})


def _example_and_spec(given: Any) -> tuple[Any, dict[int, Any] | None]:
    """For a tensor, or for a `torch_tensorrt.Input` with one shape or a range of them."""
    if not hasattr(given, "example_tensor"):
        return given, None
    if not isinstance(given.shape, dict):
        return given.example_tensor(), None
    ranges = enumerate(zip(given.shape["min_shape"], given.shape["max_shape"]))
    spec = {axis: torch.export.Dim.DYNAMIC(min=low, max=high) for axis, (low, high) in ranges if low != high}
    return given.example_tensor("opt_shape"), spec or None


class _Compile:
    """`torch.compile`, whose result stops the script at its first call if it is a module or a module's method."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __call__(self, model: Any = None, **options: Any) -> Any:
        is_method = getattr(model, "__name__", "") in ("forward", "_call_impl")
        module = getattr(model, "__self__", None) if is_method else model
        if not isinstance(module, nn.Module):
            return self._real(model, **options)

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            for name in ("forward", "_compiled_call_impl"):
                if vars(module).get(name) is stop:
                    del vars(module)[name]
            target = "tensorrt" if "tensorrt" in str(options.get("backend")) else "compile"
            spec = "infer" if options.get("dynamic") else None
            raise Captured({"mod": module, "args": args, "kwargs": kwargs, "dynamic_shapes": spec, "target": target})

        if is_method:
            return stop
        compiled = self._real(module, backend="eager")
        compiled.forward = stop
        return compiled
