"""ONNX: converted by `torch.onnx.export`, and run by ONNX Runtime."""

from __future__ import annotations

import functools
import math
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
from autofix.targets.base import REPEATS, Deployed, Rejected, Target, all_nodes, operator_of, with_signature
from autofix.targets.names import tensor_names
from autofix.torch_private import forget_pending_symbols, named_arguments, schema_of, surely_equal

_STACK = "pkg.torch.onnx.stack_trace"
_HAVE_OPTIONS = (
    "copy", "angle", "signbit", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "avg_pool2d", "avg_pool3d",
    "cross_entropy_loss", "scatter_reduce",
)  # fmt: skip
_ROUNDINGS = ("trunc", "floor", "ceil", "round", "sym_int")
_CUTS = ("trunc", "floor", "ceil", "sym_int", "floor_divide", "floordiv")
_CASTS = ("to", "_to_copy", "type_as")
_PASSING = (
    "add", "sub", "rsub", "mul", "div", "truediv", "neg", "abs", "clamp", "clamp_min", "clamp_max", "clip", "where",
    "min", "max", "amin", "amax", "minimum", "maximum", "sym_min", "sym_max", "item", "scalar_tensor", "clone",
    "getitem", "select", "slice", "view", "reshape", "squeeze", "unsqueeze", "detach", "nan_to_num", "masked_fill",
)  # fmt: skip
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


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

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        return self.converted(
            lambda: torch.onnx.export(exported, verbose=False, **tensor_names(exported)), exported, lowered
        )

    def converted(
        self, convert: Callable[[], Any], exported: ExportedProgram, lowered: ExportedProgram, **saving: Any
    ) -> Deployed:
        """Load what `convert` makes of the program. `saving` are options of `ONNXProgram.save`."""
        for node in all_nodes(exported):
            if reason := _other_meaning(node):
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


def _ignored_option(node: torch.fx.Node) -> str | None:
    """Return what the converter leaves out of this node without a word."""
    name = operator_of(node).rstrip("_")
    if name not in _HAVE_OPTIONS or not schema_of(node.target):
        return None
    given = {key: _value(each) for key, each in named_arguments(node.target, node.args, dict(node.kwargs)).items()}
    if name == "copy":
        pairs = zip(given["self"].shape[::-1], given["src"].shape[::-1])
        is_spread = any(surely_equal(source, 1) and not surely_equal(size, 1) for size, source in pairs)
        return "the broadcast of `copy_`" if is_spread or given["src"].dim() < given["self"].dim() else None
    if name == "angle":
        return "the sign of `angle` on the negative axis" if given["self"].is_complex() else None
    if name == "signbit":
        return "the sign of -0.0" if given["self"].is_floating_point() else None
    if name.startswith("adaptive"):
        pairs = zip(given["self"].shape[::-1], given["output_size"][::-1])
        is_dynamic = any(isinstance(size, torch.SymInt) and not surely_equal(count, 1) for size, count in pairs)
        return "the dynamic windows of adaptive pooling" if is_dynamic else None
    options = [key for key in ("divisor_override", "label_smoothing") if given.get(key)]
    return "the mean of `scatter_reduce`" if given.get("reduce") == "mean" else f"`{options[0]}`" if options else None


def _other_meaning(node: torch.fx.Node) -> str | None:
    """Return how the converted node would differ from torch's, on values too rare for the fuzzer to be relied on."""
    name = operator_of(node)
    if option := _ignored_option(node):
        return f"the ONNX converter drops {option}"
    if name in _ROUNDINGS and (_is_inexact(node.args[0]) or _scales_doubles(node.args[0])):
        return "ONNX computes Python floats in float32, which may round to another integer"
    if name in ("log2", "log10") and _is_cut_to_an_integer(node):
        return f"in ONNX, `{name}` of a power of its base may fall just beside the whole number"
    if name in ("log", "cumsum") and _value(node).dtype == torch.float32 and _is_cut_to_an_integer(node):
        return f"ONNX Runtime rounds `{name}` more coarsely than torch, which may give another integer"
    if name in ("atan2", "arctan2"):
        return "in ONNX, `atan2` of zero and a negative number has the wrong sign"
    if name in (*_COMPARISONS, "floordiv", "mod") and _decides_in_float32(node):
        return "ONNX computes Python floats in float32, which may fall on the other side of a bound"
    floors = name.rstrip("_") in ("floor_divide", "remainder") or node.kwargs.get("rounding_mode") == "floor"
    if floors and _may_be_fraction(node.args[1]):
        return "ONNX floors the rounded quotient, so that `2.0 // 0.1` is 20 and not 19"
    return None


def _value(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, torch.fx.Node) else operand


def _is_cut_to_an_integer(node: torch.fx.Node) -> bool:
    """Tell whether the result is rounded up or down, directly or after plain arithmetic."""
    found = {node}
    for each in (pending := [node]):
        for user in each.users.keys() - found:
            name, dtype = operator_of(user).rstrip("_"), getattr(_value(user), "dtype", torch.float32)
            if name in _CUTS or (name in _CASTS and not dtype.is_floating_point):
                return True
            found.add(user)
            pending += [user] * (name in _PASSING or name in _CASTS)
    return False


def _scales_doubles(operand: Any) -> bool:
    """Tell whether it is a float64 tensor computed with a Python float that float32 may not hold."""
    if getattr(_value(operand), "dtype", None) != torch.float64:
        return False
    return any(_is_inexact(x) or (isinstance(x, float) and float(numpy.float32(x)) != x) for x in operand.args)


def _may_be_fraction(operand: Any) -> bool:
    """Tell whether it is a float whose small multiples float32 may not hold."""
    if isinstance(value := _value(operand), torch.Tensor):
        return value.is_floating_point()
    return isinstance(value, torch.SymFloat) or (isinstance(value, float) and not (value * 256).is_integer())


def _decides_in_float32(node: torch.fx.Node) -> bool:
    """Tell whether the node takes a traced Python float, and float32 may not hold one of its operands."""
    is_check = all(operator_of(user).startswith("_assert") for user in node.users)
    if is_check or not any(isinstance(_value(each), torch.SymFloat) for each in node.args):
        return False
    constants = [each for each in node.args if isinstance(each, float) and math.isfinite(each)]
    return any(map(_is_inexact, node.args)) or any(map(_may_be_fraction, constants))


def _is_inexact(value: Any, is_last: bool = True) -> bool:
    """Tell whether float32 could move a Python float past an integer. It cannot move one quotient of sizes."""
    if not isinstance(value, torch.fx.Node) or not isinstance(value.meta.get("val"), torch.SymFloat):
        return False
    name, operands = operator_of(value), [each for each in value.args if isinstance(each, torch.fx.Node)]
    if name == "item":
        return not is_last or operands[0].meta["val"].dtype == torch.float64
    is_exact = name in ("sym_float", "add", "sub", "mul", "neg") or (name == "truediv" and is_last)
    is_exact &= all((each * 256).is_integer() for each in value.args if isinstance(each, float))
    return not is_exact or any(_is_inexact(each, False) for each in operands)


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
