"""Takes over the export calls of a running script, and stops it once no further one can follow."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol
from unittest import mock

import torch
from torch import nn
from torch.export import ExportedProgram

from autofix.scripts.calls import CompileCall, ExportCall, Lend, Place, as_module, tensorrt_call
from autofix.scripts.onnx_calls import onnx_call
from autofix.scripts.remainder import Remainder, running_call, script_frames
from autofix.scripts.tracers import JitTraceCall
from autofix.source.locate import extent


class Stop(BaseException):
    """Ends the script. It passes any `except Exception` on its way."""


class Handler(Protocol):
    def handle(self, call: ExportCall) -> Callable[[Lend], Any] | None:
        """Deal with the call. Return a function that gives the script its result, or None to stop the script."""

    def derive(self, program: ExportedProgram, change: Callable[[ExportedProgram], ExportedProgram]) -> ExportedProgram:
        """Return `change(program)`, and remember where it came from."""


class Hooks:
    def __init__(self, handler: Handler, lend: Lend, root: Path, own_files: Callable[[], list[Path]]) -> None:
        self._handler, self._lend, self._root, self._own_files = handler, lend, root, own_files
        self.last: ExportCall | None = None
        self.error: Exception | None = None
        """The handler's own, which the script must not get to catch."""
        self.has_stopped = self._is_busy = False
        self._uncalled: set[Any] = set()
        """The compiled models that have not run yet."""
        self._process, self._tracer = os.getpid(), sys.gettrace()

    @contextlib.contextmanager
    def installed(self, outermost: FrameType, uses_tensorrt: bool) -> Iterator[None]:
        self._outermost = outermost
        with contextlib.ExitStack() as stack:

            def hook(owner: Any, name: str, function: Callable[..., Any]) -> None:
                stack.enter_context(mock.patch.object(owner, name, self._hook(getattr(owner, name), function)))

            # Importing it takes seconds, and it must see torch's own functions while it does.
            if uses_tensorrt and importlib.util.find_spec("torch_tensorrt"):
                tensorrt = importlib.import_module("torch_tensorrt")
                hook(tensorrt, "compile", self._tensorrt)
                hook(tensorrt.dynamo, "compile", self._tensorrt)
            hook(torch.export, "export", self._export)
            hook(torch.onnx, "export", lambda real, *args, **kwargs: self._handled(onnx_call(real, *args, **kwargs)))
            hook(torch.jit, "trace", self._trace)
            hook(torch, "compile", self._compile)
            hook(ExportedProgram, "run_decompositions", self._decompose)
            for owner in (torch.export, torch.jit, torch.jit.ScriptModule, torch.onnx.ONNXProgram):
                hook(owner, "save", self._save)
            stack.callback(sys.settrace, self._tracer)
            stack.callback(setattr, self, "_is_busy", True)  # for hooks that the script has imported by name
            yield

    def _hook(self, real: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            is_own = self._is_busy or os.getpid() != self._process
            return real(*args, **kwargs) if is_own else function(real, *args, **kwargs)

        return hooked

    def _export(
        self,
        real: Any,
        mod: Any,
        args: Any,
        kwargs: Any = None,
        *,
        dynamic_shapes: Any = None,
        strict: bool = False,
        **_: Any,
    ) -> Any:
        return self._handled(ExportCall(mod, args, kwargs or {}, dynamic_shapes, strict))

    def _tensorrt(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        program = kwargs.pop("exported_program", args[0] if args else None)
        if isinstance(program, ExportedProgram):
            return self._handled(CompileCall(program, (), {}, target="tensorrt"))
        return self._handled(tensorrt_call(*args, **kwargs))

    def _trace(self, real: Any, func: Any, example_inputs: Any = None, *rest: Any, **options: Any) -> Any:
        module = as_module(func)
        if module is None or isinstance(module, torch.jit.ScriptModule) or rest:
            return real(func, example_inputs, *rest, **options)
        kwargs = options.pop("example_kwarg_inputs", None) or {}
        args = (
            () if kwargs else tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        )
        # A traced module takes any size at which its operators work.
        return self._handled(
            JitTraceCall(module, args, kwargs, "infer", real=real, options=options, given_as=type(example_inputs))
        )

    def _compile(self, real: Any, model: Any = None, **options: Any) -> Any:
        """Return a stand-in whose first call is the job. It runs the module in eager mode."""
        if (module := as_module(model)) is None:
            return real(model, **options)
        target = "tensorrt" if "tensorrt" in str(options.get("backend")) else "compile"
        has_run = False

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            if has_run:
                self._uncalled.clear()  # the script is into its main loop, which may never call the others
                return model(*args, **kwargs)
            has_run = True
            self._uncalled.discard(run)
            for name in ("forward", "_compiled_call_impl"):
                if vars(module).get(name) is run:
                    del vars(module)[name]
            self._handled(
                CompileCall(module, args, kwargs, "infer" if options.get("dynamic") else None, target=target), True
            )
            return model(*args, **kwargs)

        self._uncalled.add(run)
        if model is not module:
            return run
        compiled: nn.Module = real(module, backend="eager")
        compiled.forward = run
        return compiled

    def _decompose(self, real: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> ExportedProgram:
        return self._handler.derive(program, lambda each: real(each, *args, **kwargs))

    def _save(self, real: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
        self._lend(args[0] if args else kwargs.get("f", kwargs.get("destination")))
        return real(saved, *args, **kwargs)

    def _handled(self, call: ExportCall, is_first_run: bool = False) -> Any:
        if self.has_stopped:
            self._stop()
        frames = list(script_frames(sys._getframe(), self._outermost))
        if frames and (node := running_call(frames[0])):
            call.place = Place(frames[0].f_code.co_filename, node.lineno, extent(node)[1])
        self.last, self._is_busy = call, True
        sys.settrace(self._tracer)
        try:
            result = self._handler.handle(call)
            remainder = Remainder(self._root, self._own_files(), [] if is_first_run else frames)
            if result is None or not (self._uncalled or remainder.may_export(frames)):
                self._stop()
            returned = result(self._lend)
        except Exception as error:
            self.error = error
            self._stop()
        finally:
            self._is_busy = False
        self._stop_when_done(remainder, frames)
        return returned

    def _stop_when_done(self, remainder: Remainder, frames: list[FrameType]) -> None:
        """Look again at each line of these frames, since a loop's last export looks like its first."""
        known: dict[Any, bool] = {}

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line" and not self._uncalled:
                stack = list(script_frames(frame, self._outermost))
                place = tuple((each.f_code, each.f_lasti) for each in stack)
                if not (known.get(place) or known.setdefault(place, remainder.may_export(stack, starts_line=True))):
                    self._stop()
            return trace

        for frame in frames:
            frame.f_trace = trace
        sys.settrace(self._tracer or (lambda *_: None))

    def _stop(self) -> NoReturn:
        self.has_stopped = True
        sys.settrace(self._tracer)
        raise Stop
