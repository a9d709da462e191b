"""The code that a patch holds for a model's state, and the lines that drive the exported file."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from autofix.source.helpers import used_helpers
from autofix.source.layout import block, call_code
from autofix.streaming import runtime
from autofix.streaming.layout import Layout
from autofix.targets.names import identifier

STATEFUL_MODULE = "stateful_model"


@dataclass(frozen=True)
class StateCode:
    layout: Layout
    is_inside: bool
    has_hooks: bool

    def module(self) -> str:
        """Return the file that defines `stateful(model, args, kwargs)`."""
        layout, source = self.layout, inspect.getsource(runtime)
        options = {"calls": layout.calls, **layout.options} | ({"inside": True} if self.is_inside else {})
        own = [repr(layout.paths), *(f"{name}={value!r}" for name, value in options.items())]
        arguments = ["model", "args", "kwargs or {}", *(each.replace("'", '"') for each in own)]
        what = "keeps its state under export" if self.is_inside else "takes and returns `state`"
        summary = f'"""Return a twin of the model that {what}, its first state, and a state to export with."""'
        entry = block("def stateful(model, args, kwargs=None)", summary, call_code("return _with_state", arguments, 4))
        functions = {name: each for name, each in vars(runtime).items() if inspect.isfunction(each)}
        needs = {*layout.options, *["phases"] * (layout.phases > 1), *["hooks"] * self.has_hooks}
        templates = {name: inspect.getsource(each) for name, each in functions.items()}
        helpers = used_helpers(templates, ast.parse(entry), frozenset(needs))
        imports = source[source.index("import contextlib") : source.index("\nfrom autofix")]
        return "\n\n".join([f'"""A model\'s state as tensors."""\n\n{imports}', *helpers.values(), entry + "\n"])


def driver(target: str, initial: Mapping[str, torch.Tensor]) -> str:
    """Return the few lines that run the exported file over a stream."""
    if target != "onnx":
        state = "".join(f'    "{key}": {_filled("torch", key, x)},\n' for key, x in initial.items())
        return f"state = {{\n{state}}}\nfor inputs in stream:\n    outputs, state = program(*inputs, state=state)"
    state = "".join(f'    "{identifier(f"state.{key}")}": {_filled("numpy", key, x)},\n' for key, x in initial.items())
    return (
        f"state = {{\n{state}}}\n"
        "for inputs in stream:\n"
        "    outputs = session.run(None, inputs | state)\n"
        "    state = dict(zip(state, outputs[len(outputs) - len(state) :]))"
    )


def _filled(library: str, key: str, tensor: torch.Tensor) -> str:
    """Return code for a tensor that holds one value. Any other is the model's own data, and is only named."""
    value = tensor.flatten()[0].item() if tensor.numel() else 0
    if not (tensor == value).all() or abs(value) == torch.inf:
        return f'initial_state["{key}"]' + ".numpy()" * (library == "numpy")
    dtype = re.sub(r"^torch", library, str(tensor.dtype)) + "_" * (library == "numpy" and tensor.dtype == torch.bool)
    return f"{library}.full({tuple(tensor.shape)}, {value}, dtype={dtype})"
