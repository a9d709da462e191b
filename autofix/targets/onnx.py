"""ONNX: converted by `torch.onnx.export`, and run by ONNX Runtime."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.export import ExportedProgram

from autofix import scratch
from autofix.deadline import cancelled_by, check_time
from autofix.errors import error_chain
from autofix.targets import onnx_differences
from autofix.targets.base import REPEATS, Deployed, Rejected, Target, all_nodes, operator_of, with_signature
from autofix.targets.names import tensor_names
from autofix.torch_private.contexts import forget_pending_symbols

_STACK = "pkg.torch.onnx.stack_trace"


class Onnx(Target):
    name = "onnx"
    title = "ONNX"
    suffix = ".onnx"
    packages = {name: name for name in ("onnx", "onnxscript", "onnxruntime")}
    keeps_effects = keeps_checks = keeps_state = False
    dislikes = (REPEATS,)  # its form compares each result with each count
    runs_on_cpu = True

    def objection(self, node: torch.fx.Node) -> str | None:
        name = operator_of(node)
        if name in ("remainder", "fmod") and isinstance(getattr(node.args[1], "meta", {}).get("val"), torch.SymInt):
            return "a tensor modulo a dynamic size"
        is_unknown = name in ("searchsorted", "nonzero_static", "map_impl")
        return f"`{name}`" if is_unknown or node.kwargs.get("stable") or node.kwargs.get("output_size") else None

    def difference(self, node: torch.fx.Node, raises: bool) -> str | None:
        name = operator_of(node)
        if raises:
            is_division = name in ("floor_divide", "remainder") and isinstance(node.args[1], torch.fx.Node)
            return "ONNX Runtime refuses an integer divisor of zero even for an empty tensor" if is_division else None
        if name == "scaled_dot_product_attention" and node.args[3:4] not in ((), (None,)):
            return "in ONNX, attention gives NaN for a row that has nothing to attend to"
        return "ONNX Runtime's `sigmoid` loses the digits of small results" if name == "sigmoid" else None

    def rare_difference(self, node: torch.fx.Node) -> str | None:
        return onnx_differences.rare_difference(node)

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        return self.converted(
            lambda: torch.onnx.export(exported, verbose=False, **tensor_names(exported)), exported, lowered
        )

    def converted(
        self, convert: Callable[[], Any], exported: ExportedProgram, lowered: ExportedProgram, **saving: Any
    ) -> Deployed:
        """Load what `convert` makes of the program. `saving` are options of `ONNXProgram.save`."""
        for node in all_nodes(exported):
            if reason := onnx_differences.other_meaning(node):
                raise Rejected(node, reason)
        stacks: dict[str, str] = {}
        try:
            converted = convert()
            stacks = {node.name: node.metadata_props.get(_STACK, "") for node in converted.model.graph.all_nodes()}
            session = session_for(functools.partial(_save, converted))
        except Exception as error:
            rejected = self.rejection(error, lowered, exported)
            reason = re.sub(r"Load model from \S+ failed:", "", str(rejected))
            if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", reason):
                reason = f"ONNX has no converter for `{missing[1]}`" + " on complex tensors" * ("complex" in reason)
            raise Rejected(_node_behind(error, stacks, exported) or rejected.node, reason) from None
        finally:
            forget_pending_symbols(exported)
        inputs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]

        def run(leaves: list[Any]) -> Any:
            given = [leaf for leaf, spec in zip(leaves, inputs) if type(spec).__name__ != "ConstantArgument"]
            return run_session(session, dict(zip((slot.name for slot in session.get_inputs()), given, strict=True)))

        return Deployed(with_signature(exported, run), functools.partial(_save, converted, **saving), converted)

    def describe(self) -> str:
        import onnxruntime

        return f"the ONNX model in ONNX Runtime {onnxruntime.__version__} on the CPU"


def _node_behind(error: Exception, stacks: dict[str, str], exported: ExportedProgram) -> torch.fx.Node | None:
    """Return the node that the converter failed on, or one from the same line as the node that the runtime names."""
    frames = (frame for link in error_chain(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    held = [each for frame in frames if isinstance(each := frame.f_locals.get("node"), torch.fx.Node)]
    named = [stacks[name] for name in re.findall(r"node_\w+", str(error)) if stacks.get(name)]
    alike = (node for node in all_nodes(exported) if node.meta.get("stack_trace") in named)
    return next((node for node in held[::-1] if node.meta.get("stack_trace")), None) or next(alike, None)


def _save(converted: Any, path: Path, **options: bool) -> None:
    """torch puts the weights in a second file if one cannot hold them."""
    for graph in (converted.model.graph, *converted.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.pop(_STACK, None)
    converted.save(path, external_data=False, **options)


def session_for(save: Callable[[Path], Any]) -> Any:
    """Return an ONNX Runtime session for the model that `save` writes."""
    with scratch.folder() as folder:
        save(path := folder / "model.onnx")
        return session_of(path)


def session_of(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # it would keep the memory of the largest input
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, inputs: Mapping[str, Any]) -> Any:
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    arrays = {name: x.cpu().numpy() if isinstance(x, torch.Tensor) else numpy.array(x) for name, x in inputs.items()}
    try:
        with cancelled_by(functools.partial(setattr, options, "terminate", True)):
            return session.run(None, arrays, options)
    finally:
        check_time()
