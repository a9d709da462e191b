"""Calls of `torch.onnx.export`, which are verified by making that very call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from autofix import torch_private
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import dims_by_axis, leaf_names, plain_spec, with_axis_names
from autofix.objects.registry import outermost
from autofix.scripts.calls import ExportCall, Lend
from autofix.scripts.tracers import TracerCall
from autofix.source.layout import call_code
from autofix.targets.base import Deployed, Exported, Target, tensor_outputs
from autofix.targets.names import tensor_names
from autofix.targets.onnx import Onnx, run_session, session_for
from autofix.torch_private.contexts import in_onnx_export
from autofix.torch_private.specs import converted_axes, map_specs

_CONVERTING = ("input_names", "output_names", "opset_version", "custom_translation_table", "optimize")


@dataclass(eq=False)
class OnnxCall(ExportCall):
    real: Callable[..., Any] = print
    file: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    """As the script gave them."""
    derive: Callable[[ExportedProgram], ExportedProgram] = field(default=lambda program: program)
    """If the call was given a program: what the script did to it after exporting it."""

    given_as: type = tuple
    """The type of `args`, which may be a lone input."""
    ends_in_keywords: bool = False

    parameters = ("model", "args")

    def __post_init__(self) -> None:
        self.target = "onnx"
        self._input_names = list(self.options.get("input_names") or ())
        self._has_axes = self.dynamic_shapes is None and bool(self.options.get("dynamic_axes"))
        if isinstance(self.model, nn.Module) and (self._has_axes or isinstance(self, TracerCall)):
            self._read_axes()

    @property
    def input_names(self) -> list[str]:
        return self._input_names

    def _inputs(self) -> list[int]:
        """Return the leaves that become inputs of the file, in the order of the model's signature."""
        example, order = Sample(self.args, self.kwargs), list(inspect.signature(self.model.forward).parameters)
        places = example.with_leaves(list(range(len(example.leaves))))
        keywords = sorted(self.kwargs, key=lambda name: order.index(name) if name in order else len(order))
        ordered = torch_private.tree_leaves((places.args, [places.kwargs[name] for name in keywords]))
        kinds = torch.Tensor | int | float if isinstance(self, TracerCall) else torch.Tensor
        return [index for index in ordered if isinstance(example.leaves[index], kinds)]

    def _read_axes(self) -> None:
        example, inputs = Sample(self.args, self.kwargs), self._inputs()
        own = leaf_names(self.model, example)
        names = {index: own[index] for index in inputs} | dict(zip(inputs, self._input_names))
        outputs = self.options.get("output_names") or ()
        given = {name: axes for name, axes in (self.options.get("dynamic_axes") or {}).items() if name not in outputs}
        if not self._input_names and not given.keys() <= {*names.values()}:
            names = dict(zip(inputs, given))  # torch goes by their order
        axes = {index: given.get(name) or {} for index, name in names.items()}

        def entry(index: int, _: Any) -> Any:
            listed = axes.get(index, {})
            return (dict(listed) if isinstance(listed, dict) else dict.fromkeys(listed, Dim.DYNAMIC)) or None

        if any(axes.values()):
            self.dynamic_shapes = map_specs(self.model, self.args, self.kwargs, None, entry)
        # With `dynamic_shapes`, inputs keep the order of the call, and only tensors are inputs.
        tensors = [index for index in sorted(inputs) if isinstance(example.leaves[index], torch.Tensor)]
        if self._input_names and tensors != inputs:
            self._input_names = [names[index] for index in tensors]

    def needs_new_spec(self) -> bool:
        if not self._has_axes:
            return False
        if self._input_names != list(self.options.get("input_names") or ()):
            return True
        outputs, example = self.options.get("output_names") or (), Sample(self.args, self.kwargs)
        try:
            with warnings.catch_warnings(action="ignore"):
                spec, args = converted_axes(
                    self.model, self.args, self.kwargs, self.options["dynamic_axes"], self._input_names, outputs
                )
            theirs = dims_by_axis(self.model, Sample(args, {}), plain_spec(self.model, args, {}, spec))
        except (InputError, ValueError):
            return True
        ours = dims_by_axis(self.model, example, plain_spec(self.model, self.args, self.kwargs, self.dynamic_shapes))
        return theirs.keys() != ours.keys() or leaf_names(self.model, Sample(args, {})) != leaf_names(
            self.model, example
        )

    def example_code(self, args: str) -> tuple[str, str | None]:
        args = args if self.given_as is tuple else f"tuple({args})" if self.given_as is list else f"({args},)"
        return (f"{args}[:-1]", f"{args}[-1]") if self.ends_in_keywords else (args, None)

    def spelled(self, model: Any, example: Sample, spec: Any) -> Any:
        if spec and isinstance(model, nn.Module) and outermost((example.args, example.kwargs)):
            # The exporter would take an object's `[None, None]` for the axes of one tensor.
            static: list[Any] = [{} if torch.is_tensor(leaf) else None for leaf in example.leaves]
            spec = map_specs(model, example.args, example.kwargs, spec, lambda i, x: x or static[i])
        return with_axis_names(spec)

    def _names(self, program: ExportedProgram) -> dict[str, list[str]]:
        return tensor_names(program, self._input_names, self.options.get("output_names") or ())

    def keyword_changes(self, has_new_spec: bool, program: Any) -> dict[str, str | None]:
        changes: dict[str, str | None] = {"dynamic_axes": None} if has_new_spec else {}
        for keyword, names in ({"input_names": self._input_names} | self._names(program)).items():
            if names != list(self.options.get(keyword) or ()):
                changes[keyword] = call_code("", [json.dumps(name) for name in names], 20, "[]")
        return changes

    def backend(self, takes_grown: bool) -> Target:
        return _AsCalled(self, None if takes_grown else Sample(self.args, self.kwargs).fresh())

    def convert(self, model: Any, example: Sample, spec: Any, program: ExportedProgram | None = None) -> Any:
        """Make the call. With the model's `program`, the results are named as the patched call will name them."""
        options = {name: self.options[name] for name in _CONVERTING if name in self.options}
        args = example.args if example.kwargs else (*example.args, {})  # a last dict would pass for the keywords
        options |= {"input_names": self._input_names or None, "dynamic_shapes": self.spelled(model, example, spec)}
        options |= self._names(program) if program else {}
        return self.real(model, args, kwargs=example.kwargs, dynamo=True, verbose=False, **options)

    @property
    def saving(self) -> dict[str, bool]:
        return {
            "include_initializers": self.options.get("export_params", True),
            "keep_initializers_as_inputs": self.options.get("keep_initializers_as_inputs", False),
        }

    def returned(self, fixed: nn.Module, program: Any, deployed: Deployed | None, lend: Lend) -> Any:
        converted = deployed.product if deployed else self.convert(program, Sample((), {}), None)
        if isinstance(self.file, str | os.PathLike):
            lend(self.file)
            converted.save(self.file, external_data=self.options.get("external_data", True), **self.saving)
        elif self.file is not None:
            self.file.write(converted.model_proto.SerializeToString())
        return converted


class _AsCalled(Onnx):
    needs_lowered = False

    def __init__(self, call: OnnxCall, example: Sample | None) -> None:
        self._call, self._example = call, example
        self.keeps_size_one = isinstance(call.model, nn.Module)

    def exporting(self) -> contextlib.AbstractContextManager[Any]:
        return in_onnx_export() if self.keeps_size_one else contextlib.nullcontext()

    def deploy(self, exported: Exported) -> Deployed:
        call = self._call

        def convert() -> Any:
            if not isinstance(call.model, nn.Module):
                return call.convert(call.derive(exported.program), Sample((), {}), call.dynamic_shapes)
            # Its own export has other settings than a plain one, and narrows `dynamic_shapes` where that fails.
            own = self._example if self._example and self._example.structure == exported.example.structure else None
            with exported.for_export() as module:
                return call.convert(module, (own or exported.example).fresh(), exported.spec, exported.program)

        deployed = self.converted(convert, exported.program, exported.lowered, **call.saving)
        asked, made = call.options.get("opset_version"), deployed.product.model.opset_imports[""]
        note = f"the file has opset {made}: torch could not convert it to opset {asked}, which {call.place} asks for"
        return deployed if asked in (None, made) else replace(deployed, notes=(note,))


@dataclass(eq=False)
class LegacyOnnxCall(OnnxCall, TracerCall):
    """A call with `dynamo=False`."""

    title = "the TorchScript ONNX exporter"
    remedy = "the export call uses dynamo=True, which freezes nothing"

    def keyword_changes(self, has_new_spec: bool, program: Any) -> dict[str, str | None]:
        return super().keyword_changes(has_new_spec, program) | {"dynamo": "True"}

    def _export(self, model: nn.Module, file: Any, **changes: Any) -> None:
        example = Sample(self.args, self.kwargs).fresh()
        args = example.args if example.kwargs else (*example.args, {})
        self.real(model, args, file, kwargs=example.kwargs or None, **self.options | changes)

    def traced(self, model: nn.Module, like: Any) -> Deployed:
        inputs, given = self._inputs(), list(self.options.get("input_names") or ())
        # The exporter drops the inputs that it does not use, so each needs a name.
        names = [*given, *(f"input {index}" for index in inputs[len(given) :])]
        session = session_for(functools.partial(self._export, model, input_names=names, export_params=True))

        def run(*args: Any, **kwargs: Any) -> Any:
            leaves = dict(zip(names, (Sample(args, kwargs).leaves[index] for index in inputs)))
            return tensor_outputs(run_session(session, {x.name: leaves[x.name] for x in session.get_inputs()}), like)

        def save(path: Path) -> None:
            self._export(model, path, verbose=False)

        return Deployed(run, save)

    def call_itself(self, lend: Lend) -> None:
        lend(self.file)
        self._export(self.model, self.file)


def onnx_call(
    real: Callable[..., Any], model: Any, args: Any = (), f: Any = None, *, kwargs: Any = None, **options: Any
) -> OnnxCall:
    if hasattr(model, "example_arguments") and isinstance(args, tuple) and not args and not kwargs:
        args, kwargs = model.example_arguments()  # an ExportableModule
        own = {name: getattr(model, name)() for name in ("input_names", "output_names", "dynamic_shapes")}
        options = own | {name: value for name, value in options.items() if value is not None}
    is_legacy = not options.get("dynamo", True) and not isinstance(model, ExportedProgram)
    given_as = tuple if isinstance(args, tuple) else list if isinstance(args, list) and not is_legacy else object
    args = (args,) if given_as is object else tuple(args)
    if ends_in_keywords := bool(not kwargs and args and isinstance(args[-1], dict)):
        args, kwargs = args[:-1], args[-1]
    kind = LegacyOnnxCall if is_legacy else OnnxCall
    return kind(
        model,
        args,
        dict(kwargs or {}),
        options.get("dynamic_shapes"),
        real=real,
        file=f,
        options=options,
        given_as=given_as,
        ends_in_keywords=ends_in_keywords,
    )
