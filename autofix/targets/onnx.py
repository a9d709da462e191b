"""ONNX: converted by `torch.onnx.export`, and run by ONNX Runtime."""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch.export import ExportedProgram

from autofix.targets.base import Deployed, Target, operator_of, with_signature


class Onnx(Target):
    name = "onnx"
    title = "ONNX"
    suffix = ".onnx"
    packages = {name: name for name in ("onnx", "onnxscript", "onnxruntime")}
    keeps_effects = False

    def objection(self, node: torch.fx.Node) -> str | None:
        name = operator_of(node)
        if name in ("remainder", "fmod") and isinstance(getattr(node.args[1], "meta", {}).get("val"), torch.SymInt):
            return "a tensor modulo a dynamic size"
        is_unknown = name in ("searchsorted", "nonzero_static", "map_impl")
        return f"`{name}`" if is_unknown or node.kwargs.get("stable") or node.kwargs.get("output_size") else None

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            converted = torch.onnx.export(exported, verbose=False)
            assert converted is not None
            model = converted.model_proto.SerializeToString()
            session = onnxruntime.InferenceSession(model, options)
        except Exception as error:
            raise self.rejection(error, lowered, exported) from None
        inputs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]

        def run(leaves: list[Any]) -> Any:
            given = [leaf for leaf, spec in zip(leaves, inputs) if type(spec).__name__ != "ConstantArgument"]
            arrays = [leaf.cpu().numpy() if isinstance(leaf, torch.Tensor) else numpy.array(leaf) for leaf in given]
            return session.run(None, {slot.name: x for slot, x in zip(session.get_inputs(), arrays, strict=True)})

        return Deployed(with_signature(exported, run), lambda: model)

    def describe(self) -> str:
        import onnxruntime

        return f"the ONNX model in ONNX Runtime {onnxruntime.__version__} on the CPU"
