"""ONNX: converted by `torch.onnx.export`, and run by ONNX Runtime."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.errors import InputError
from autofix.targets.base import Rejected, Target, all_nodes
from autofix.torch_private import error_chain, tree_leaves, tree_unflatten


class Onnx(Target):
    name = "onnx"
    keeps_effects = False

    def require(self) -> None:
        if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
            raise InputError(f"target onnx needs {missing[0]}: pip install onnx onnxscript onnxruntime")

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Callable[..., Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            converted = torch.onnx.export(exported, verbose=False)
            assert converted is not None
            session = onnxruntime.InferenceSession(converted.model_proto.SerializeToString(), options)
        except Exception as error:
            text = " ".join(map(str, error_chain(error)))
            node = next((node for node in all_nodes(lowered) if f"node %{node.name} " in text), None)
            cause = str(error_chain(error)[-1]).strip().splitlines()[0][:300]
            raise Rejected(node, f"ONNX conversion fails: {cause}") from None
        specs = exported.graph_signature.output_specs
        results = [spec.arg for spec in specs if spec.kind.name == "USER_OUTPUT"]

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = [leaf.cpu().numpy() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            feed = {slot.name: value for slot, value in zip(session.get_inputs(), tensors, strict=True)}
            expected = [each for each in results if getattr(each, "value", 0) is not None]
            outputs = iter(session.run(None, feed)[-len(expected) :])
            flat = [_restored(next(outputs), each) if each in expected else None for each in results]
            return tree_unflatten(flat, exported.call_spec.out_spec)

        return run

    def describe(self) -> str:
        import onnxruntime

        return f"the ONNX model in ONNX Runtime {onnxruntime.__version__} on the CPU"


def _restored(output: Any, spec: Any) -> Any:
    return torch.as_tensor(output) if type(spec).__name__ == "TensorArgument" else output.item()
