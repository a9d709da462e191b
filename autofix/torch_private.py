"""Every use of torch's private interfaces, so that a new torch version breaks one module."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import scan
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.export import dynamic_shapes as shapes_module
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, keystr, tree_flatten, tree_leaves, tree_map_only
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from autofix.deadline import check_time
from autofix.errors import error_chain, first_sentences
from autofix.frames import frame_position, is_model_code

__all__ = [
    "FloorDiv",
    "TorchDispatchMode",
    "TreeSpec",
    "is_fake",
    "keystr",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

RawFrame = tuple[str, int, int | None, int | None, int | None]
"""File name, line, end line, column, end column."""
_TERMS_PER_NODE = 5
"""sympy takes as long over this many terms of a guard as export takes to trace a node."""
_FRAME_LINE = re.compile(r'File "(.+)", line (\d+), in ')


def tensor_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def schema_of(operator: Any) -> Any:
    """Return None for anything but one of torch's operators."""
    return getattr(operator, "_schema", None)


def written_arguments(operator: Any, args: tuple[Any, ...]) -> list[torch.Tensor]:
    parameters = operator._schema.arguments
    return [
        value
        for parameter, value in zip(parameters, args)
        if parameter.alias_info and parameter.alias_info.is_write and isinstance(value, torch.Tensor)
    ]


def is_fx_wrapper(function: Any) -> bool:
    """Tell whether it stands, during an export, for a function that was named to `torch.fx.wrap`."""
    return function.__globals__ is vars(torch.fx._symbolic_trace) and hasattr(function, "__wrapped__")


def is_pytree_node(cls: type) -> bool:
    return cls in pytree.SUPPORTED_NODES


def children_of(value: Any) -> dict[Any, Any] | None:
    """Return the children of a pytree node by key, index or attribute; None for a leaf."""
    if (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))) is None:
        return None
    if node.flatten_with_keys_fn is None:
        return dict(enumerate(node.flatten_fn(value)[0]))
    keyed: Any = node.flatten_with_keys_fn(value)[0]
    return {dataclasses.astuple(key)[0]: child for key, child in keyed}


def tree_flatten_with_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], TreeSpec]:
    """Return each leaf with its path, and the structure. Unlike torch's, this takes a node registered without keys."""

    def walk(path: tuple[Any, ...], value: Any) -> Iterator[tuple[Any, Any]]:
        node = None if is_leaf and is_leaf(value) else pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
        if node is None:
            yield path, value
        elif node.flatten_with_keys_fn:
            for key, child in node.flatten_with_keys_fn(value)[0]:
                yield from walk((*path, key), child)
        else:
            for index, child in enumerate(node.flatten_fn(value)[0]):
                yield from walk((*path, pytree.SequenceKey(index)), child)

    return list(walk((), tree)), tree_flatten(tree, is_leaf)[1]


def bound_arguments(module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the inputs by the names that `dynamic_shapes` has for them."""
    return dict(shapes_module._combine_args(module, args, kwargs))


def map_specs(module: torch.nn.Module, args: Any, kwargs: Any, spec: Any, visit: Callable[[int, Any], Any]) -> Any:
    """`spec` with `visit(index of the input leaf, its entry)` applied, matched to the inputs as export does it."""
    leaves, structure = tree_flatten((args, kwargs))
    inputs: Any = bound_arguments(module, *tree_unflatten(range(len(leaves)), structure))
    if spec is None:
        return shapes_module._tree_map_with_path(lambda path, index: visit(index, None), inputs)
    if isinstance(spec, tuple | list):
        inputs = type(spec)(inputs.values())
    return shapes_module._tree_map_with_path(
        lambda path, index, entry: visit(index, entry), inputs, spec, tree_name="inputs"
    )


def check_spec(module: torch.nn.Module, args: Any, kwargs: Any, spec: Any) -> None:
    args, kwargs = tree_map_only(int, shapes_module._IntWrapper, (args, kwargs))  # as export does: they may be dynamic
    shapes_module._check_dynamic_shapes(bound_arguments(module, args, kwargs), spec)


def is_dynamic_hint(entry: Any) -> bool:
    return isinstance(entry, shapes_module._DimHint) and entry.type.name != "STATIC"


def is_auto(entry: Any) -> bool:
    return isinstance(entry, shapes_module._DimHint) and entry.type.name == "AUTO"


class NamedAxis(shapes_module._DimHint):
    """`Dim.DYNAMIC` with a name, which is what `torch.onnx.export` makes of a string."""

    def __init__(self, name: str, least: int | None = None, most: int | None = None) -> None:
        super().__init__(shapes_module._DimHintType.DYNAMIC, least, most)
        self.name = name


def marked_axes(tensor: Any) -> dict[int, Any]:
    """Return what `mark_dynamic` and `maybe_mark_dynamic` say about a tensor, as an entry of `dynamic_shapes`."""
    axes = dict.fromkeys(getattr(tensor, "_dynamo_weak_dynamic_indices", ()), torch.export.Dim.AUTO)
    axes |= dict.fromkeys(getattr(tensor, "_dynamo_dynamic_indices", ()), torch.export.Dim.DYNAMIC)
    for each in getattr(tensor, "_dynamo_dynamic_range", ()):
        axes[each.dim] = torch.export.Dim.DYNAMIC(min=each.min, max=each.max)
    return dict(sorted(axes.items()))


def in_onnx_export() -> Any:
    """Return a context in which `torch.onnx.is_in_onnx_export()` is true."""
    return mock.patch("torch.onnx._internal.exporter._flags._is_onnx_exporting", True)


def converted_axes(model: Any, args: Any, kwargs: Any, axes: Any, inputs: Any, outputs: Any) -> tuple[Any, Any]:
    """Return the `dynamic_shapes` and the positional inputs that `torch.onnx.export` makes of `dynamic_axes`."""
    module = importlib.import_module("torch.onnx._internal.exporter._dynamic_shapes")
    return module.from_dynamic_axes_to_dynamic_shapes(
        model, args, kwargs, dynamic_axes=axes, input_names=inputs, output_names=set(outputs)
    )[:2]


def with_scan(function: Callable[..., Any]) -> Any:
    """Return a context in which patched code calls this function in place of torch's `scan`."""
    return mock.patch("torch._higher_order_ops.scan", function)


def saying_exporting() -> Any:
    """Return a context in which torch answers as it does under export, however its functions were imported."""
    return mock.patch.multiple(torch.compiler, _is_exporting_flag=True, _is_compiling_flag=True)


def linear_form(dim: Any) -> tuple[Any, int, int]:
    """A named dimension as `scale * root + offset`."""
    if not isinstance(dim, shapes_module._DerivedDim):
        return dim, 1, 0
    return dim.root, dim.fn(1) - dim.fn(0), dim.fn(0)


def upper_bound(dim: Any) -> int | None:
    return int(dim.max) if isinstance(dim.max, int | sympy.Integer) and dim.max < 2**62 else None


def symbolic(value: Any) -> sympy.Basic | None:
    """The expression behind a traced size, flag or float."""
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat) else None


def unreplaced(value: Any) -> sympy.Basic | None:
    """The expression as it was made, before later checks let export substitute its symbols."""
    return value.node._expr if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat) else None


def surely_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal, without adding a guard."""
    return symbolic_shapes.statically_known_true(first == second)


def forget_pending_symbols(program: torch.export.ExportedProgram) -> None:
    """Converting to ONNX leaves unbound symbols in the program's shapes, on which the next conversion would fail."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    if mode and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def keyword_only(operator: Any) -> set[str]:
    return {parameter.name for parameter in operator._schema.arguments if parameter.kwarg_only}


@contextlib.contextmanager
def with_symbolic_size(example: int) -> Iterator[Any]:
    """Yield a symbolic size. Inside the block tensors are traced, and hold no values."""
    sizes = symbolic_shapes.ShapeEnv()
    symbol = sizes.create_symbol(example, ConstantSource("size"), symbolic_shapes.DimDynamic.DYNAMIC)
    with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True), enable_python_dispatcher():
        yield sizes.create_symintnode(symbol, hint=example)


def trace_again(function: Callable[..., Any], traced: list[torch.Tensor]) -> torch.fx.GraphModule:
    """The graph of a function of an exported program's own traced inputs, with their symbolic sizes."""
    mode = detect_fake_mode(traced)
    assert mode is not None and mode.shape_env is not None
    with mode, mode.shape_env.suppress_guards(), torch.no_grad():
        module = make_fx(function, pre_dispatch=True)(*traced)
    for each in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        each.graph.eliminate_dead_code()
    return module


def static_stand_ins(layouts: Iterable[tuple[list[int], torch.dtype]], device: torch.device) -> list[torch.Tensor]:
    """Return tensors of these shapes and dtypes for `trace_again`. They hold no values."""
    with FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv()):
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]


def guards_of(traced: list[Any]) -> list[sympy.Basic]:
    """Return what export has taken for granted about the sizes of these traced inputs."""
    sizes = getattr(detect_fake_mode(traced), "shape_env", None)
    return [sizes.replace(guard.expr) for guard in sizes.guards] if sizes else []


def upper_end(size: sympy.Basic, ranges: dict[sympy.Symbol, Any]) -> sympy.Expr:
    """Return a bound on an expression by interval arithmetic, given the least and the most of each symbol."""
    return bound_sympy(size, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()}).upper


def scan_operator(body: Callable[..., Any], state: list[Any], rows: list[Any], fixed: tuple[Any, ...]) -> Any:
    """Call `scan` without Dynamo, on a body of flat arguments that closes over nothing."""
    return torch.ops.higher_order.scan(body, state, rows, fixed)


def while_operator(test: Callable[..., Any], body: Callable[..., Any], state: Any, fixed: tuple[Any, ...]) -> Any:
    return torch.ops.higher_order.while_loop(test, body, state, fixed)


def reference_decompositions(operators: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """Return torch's definitions of these operators by others, where it has one that export does not use."""
    table = importlib.import_module("torch._decomp").decomposition_table
    return {operator: table[operator] for operator in operators if operator in table}


def private_device_type() -> str:
    """Return the name of the device type that a package outside torch has registered, if any."""
    name = torch._C._get_privateuse1_backend_name()
    return name if hasattr(torch, name) else ""


def compile_package(program: torch.export.ExportedProgram, path: str) -> None:
    importlib.import_module("torch._inductor").aoti_compile_and_package(program, package_path=path)


def load_package(path: str) -> Any:
    return importlib.import_module("torch._inductor").aoti_load_package(path)


def many_recompiles() -> Any:
    """A context in which torch.compile may specialise on every size that the fuzzer draws."""
    return importlib.import_module("torch._dynamo").config.patch(recompile_limit=256)


def forget_control_flow() -> None:
    """Drop what Dynamo compiled for control-flow operators; trying those versions adds guards to a new export."""
    # Dynamo keeps modules by name, and a job's files may have been imported anew.
    importlib.import_module("torch._dynamo.symbolic_convert")._import_module.cache_clear()
    for function in (torch.cond, torch.while_loop, scan):
        for code in inspect.unwrap(function).__code__.co_consts:
            if isinstance(code, CodeType) and code.co_name.endswith(("_op_wrapper", "_flattened_scan")):
                importlib.import_module("torch._dynamo").reset_code(code)
        scope = inspect.unwrap(function).__globals__
        for name in [name for name in scope if name.startswith("__import_") and not name.startswith("__import_torch")]:
            del scope[name]


@contextlib.contextmanager
def leaving_vmap() -> Iterator[None]:
    """A graph enters and leaves `vmap` in two nodes, so an error between them would leave the process inside."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def python_source(scripted: Any, names: Mapping[str, Any]) -> Any:
    """Return the function that `torch.jit.script` compiled, or the class among `names`, or None."""
    if not isinstance(scripted, torch.jit.RecursiveScriptModule):
        return getattr(scripted, "_torchdynamo_inline", None)
    found = names.get(scripted.original_name)
    return found if getattr(found, "__module__", "?").strip("_") in scripted._c.qualified_name + ".main" else None


def keeping_validation() -> Any:
    """Return a context after which distributions validate as before. Dynamo turns that off when it first runs."""
    base = torch.distributions.Distribution
    return mock.patch.object(base, "_validate_args", base._validate_args)


def listing_operators_once() -> Any:
    """Return a context in which decomposing does not look up every operator again for each namespace.

    That is a tenth of a small repair. An operator that is registered meanwhile is looked up by whoever calls it.
    """
    utils, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
    return mock.patch.object(utils, name, functools.cache(getattr(utils, name, print)), create=True)


def named_backend(name: str) -> Callable[..., Any]:
    return importlib.import_module("torch._dynamo").lookup_backend(name)


def tag_new_nodes(tag: int) -> None:
    """During an export, mark the nodes made since the last call. The mark survives decomposition."""
    mode = get_proxy_mode()
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        if tag_of(node) is not None:
            break
        node.meta["custom"] = {**node.meta.get("custom", {}), "autofix": tag}


def tag_of(node: torch.fx.Node) -> int | None:
    return node.meta.get("custom", {}).get("autofix")


def is_known_contiguous(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor) and is_contiguous_or_false(traced)


def is_unbacked(symbol: sympy.Basic) -> bool:
    return bool(re.fullmatch(r"(u|zuf)\d+", str(symbol)))


@dataclass(frozen=True)
class Guard:
    """A condition on input sizes that export took for granted, and the stack at that moment."""

    expression: sympy.Basic
    stack: list[RawFrame]


class ExportWatch:
    """Collects what export's own errors leave out: guards with their stacks, and the input behind each symbol."""

    def __init__(self) -> None:
        self.checkpoint: Callable[[], None] = lambda: None
        """Called after each guard and each traced operation. It may raise to end the export."""
        self.remainders: dict[RawFrame, set[sympy.Basic]] = defaultdict(set)
        """Where the model's code took `%` of a traced size, with that size's symbols."""
        self.guards: list[Guard] = []
        self.inner_guards: list[Guard] = []
        """Those on other symbols, such as the ones that a branch or loop body is traced with."""
        self.assertions: dict[str, list[RawFrame]] = {}
        """Where export left a condition on unbacked sizes for the program to check, by the condition's text."""
        self.unbacked: dict[str, list[RawFrame]] = {}
        """Where each unbacked size was made."""
        self.undecided: list[list[RawFrame]] = []
        """Where export could not decide a condition. If it went on, the model caught the error."""
        self.undecided_symbols: set[sympy.Basic] = set()
        """The symbols of the last such condition. The error itself has the example's sizes in their place."""
        self.axes: dict[sympy.Basic, tuple[int, int]] = {}
        """Symbol to input leaf and axis."""
        self.work = 0
        """How much has been traced: one for each node, and one for every few terms of a guard."""
        self._environment: Any = None

    def note_inputs(self, leaves: list[Any]) -> None:
        for index, leaf in enumerate(leaves):
            for axis, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]):
                if isinstance(size, torch.SymInt) and isinstance(size.node._expr, sympy.Symbol):
                    self.axes.setdefault(size.node._expr, (index, axis))
                    self._environment = size.node.shape_env

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        log_guard = symbolic_shapes.ShapeEnv._log_guard
        # The frames outside this block belong to whoever called autofix, and are never to be patched.
        depth = len(traceback.extract_stack()) - 2

        def record(environment: Any, prefix: str, guard: sympy.Basic, forcing_spec: bool) -> None:
            # In another environment the same names mean other sizes.
            is_own = self._environment in (None, environment)
            if "suppressed" not in prefix and not any(map(is_unbacked, guard.free_symbols)):
                (self.guards if is_own else self.inner_guards).append(
                    Guard(guard, _live_stack(sys._getframe(1), depth, below_replayed=True))
                )
            elif "runtime_assert" in prefix and isinstance(guard, sympy.Eq):
                self.assertions.setdefault(str(guard), _live_stack(sys._getframe(1), depth))
            self.work += 1 + sum(1 for _ in sympy.preorder_traversal(guard)) // _TERMS_PER_NODE
            log_guard(environment, prefix, guard, forcing_spec)
            self.checkpoint()

        modulo = torch.SymInt.__mod__

        def record_remainder(size: torch.SymInt, divisor: Any) -> torch.SymInt:
            if is_model_code((caller := sys._getframe(1)).f_code.co_filename):
                self.remainders[_raw_frame(caller)] |= size.node.expr.free_symbols
            return modulo(size, divisor)

        make_error = symbolic_shapes.ShapeEnv._make_data_dependent_error

        def record_undecided(environment: Any, hinted: Any, condition: Any, **kwargs: Any) -> Any:
            self.undecided.append(_live_stack(sys._getframe(1), depth))
            self.undecided_symbols = condition.free_symbols if environment is self._environment else set()
            return make_error(environment, hinted, condition, **kwargs)

        create = symbolic_shapes.ShapeEnv.create_unbacked_symint

        def record_unbacked(environment: Any, *args: Any, **kwargs: Any) -> Any:
            size = create(environment, *args, **kwargs)
            self.unbacked.setdefault(str(size), _live_stack(sys._getframe(1), depth))
            return size

        def node_stack() -> traceback.StackSummary:
            """Export would read every frame, and keep only those named `forward`. A node may come from any function."""
            check_time()
            self.work += 1
            self.checkpoint()
            frames = list(traceback.walk_stack(sys._getframe()))[::-1][depth:]
            own = [(frame.f_code, line) for frame, line in frames if is_model_code(frame.f_code.co_filename)]
            return traceback.StackSummary(traceback.FrameSummary(x.co_filename, line, x.co_name) for x, line in own)

        captured = SimpleNamespace(extract=lambda: SimpleNamespace(summary=node_stack))
        with (
            leaving_vmap(),
            # Dynamo switches this off for the whole process, which would hide it from later exports.
            mock.patch.object(
                torch.distributions.Distribution, "_validate_args", torch.distributions.Distribution._validate_args
            ),
            mock.patch.object(symbolic_shapes.ShapeEnv, "_log_guard", record),
            mock.patch.object(symbolic_shapes.ShapeEnv, "_make_data_dependent_error", record_undecided),
            mock.patch.object(symbolic_shapes.ShapeEnv, "create_unbacked_symint", record_unbacked),
            mock.patch.object(torch.SymInt, "__mod__", record_remainder),
            mock.patch.object(torch.fx.proxy, "CapturedTraceback", captured),
            mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, x: x, create=True),
        ):
            yield


def _raw_frame(frame: FrameType) -> RawFrame:
    if not is_model_code(frame.f_code.co_filename):  # most frames are torch's, and columns are slow to find
        return frame.f_code.co_filename, frame.f_lineno, None, None, None
    line, end_line, column, end_column = frame_position(frame.f_code, frame.f_lasti)
    return frame.f_code.co_filename, line or frame.f_lineno, end_line, column, end_column


def _live_stack(frame: FrameType | None, skip: int, below_replayed: bool = False) -> list[RawFrame]:
    """With `below_replayed`, an operator that is being decomposed counts as called from the line that it came from."""
    stack: list[RawFrame] = []
    while frame is not None:
        stack.append(_raw_frame(frame))
        frame = frame.f_back
    replayed = parse_stack(torch.fx.traceback.get_current_meta().get("stack_trace") or "")
    live, traced = stack[::-1][skip:], raw_frames(TracingContext.extract_stack())
    is_decomposing = below_replayed and not any(is_model_code(each[0]) for each in live)
    return [*replayed, *traced, *live] if is_decomposing and replayed else [*live, *replayed, *traced]


def raw_frames(summaries: Any) -> list[RawFrame]:
    return [(frame.filename, frame.lineno, frame.end_lineno, frame.colno, frame.end_colno) for frame in summaries]


def parse_stack(text: str) -> list[RawFrame]:
    return [(filename, int(line), None, None, None) for filename, line in _FRAME_LINE.findall(text)]


def error_stack(error: BaseException) -> list[RawFrame]:
    """The Python stack, continued into the code that Dynamo was tracing or the graph node being replayed."""
    stack = raw_frames(traceback.extract_tb(error.__traceback__))
    traced = [raw_frames(getattr(link, "real_stack", None) or []) for link in error_chain(error)]
    return [*stack, *(max(traced, key=len) or parse_stack(str(error).partition("Original traceback")[2]))]


def undecided_condition(error: BaseException, symbols: Iterable[sympy.Basic] = ()) -> sympy.Basic | None:
    """What export could not decide because it depends on tensor values."""
    # Dynamo's check of its own guards leaves only the text.
    if found := re.search(
        r"Guard fail reason: .*? data-dependent expression ([\w\s+*<>=(),-]+?) \(unhinted", str(error)
    ):
        return sympy.sympify(found[1], locals={str(symbol): symbol for symbol in symbols})
    for link in error_chain(error):
        if isinstance(link, symbolic_shapes.GuardOnDataDependentSymNode):
            return link.cond
    return None


class Cause(enum.Enum):
    """Why the model is blocked, in more detail than the `Kind` that a report shows."""

    NEEDS_BOOL = enum.auto()
    """Python tests a condition that depends on tensor values."""
    NEEDS_LENGTH = enum.auto()
    """Python counts or iterates over a tensor whose size is unbacked."""
    NEEDS_NUMBER = enum.auto()
    """Python needs any other int or float that depends on tensor values."""
    OPERATOR_GUARD = enum.auto()
    """An operator asks a question about a size, backed or unbacked."""
    SIZE_GUARD = enum.auto()
    """The model's own code pins or tests a dynamic size."""
    EFFECT = enum.auto()
    """A branch or loop body writes to something outside itself, or a call leaves state that export drops."""
    ALIASING = enum.auto()
    """Two inputs or outputs of a branch or loop body share memory."""
    CARRIED_METADATA = enum.auto()
    """An iteration may change the shape, dtype or strides of a carried value."""
    STORED_CONSTANT = enum.auto()
    """The graph of a branch or loop body holds a constant tensor, which cannot be decomposed."""
    FAKE_CALL = enum.auto()
    """An operator fails on Dynamo's fake tensors, as `.item()` of a view may in a loop body."""
    PENDING_UNBACKED = enum.auto()
    """An operator makes an unbacked size that none of its results has."""
    UNTRACED = enum.auto()
    """The model makes a tensor without an operator that export sees, as `.data` and autograd do."""
    CAUGHT_CALL = enum.auto()
    """The model catches an error that a submodule's call raised, and export loses track of which module runs."""
    REJECTED = enum.auto()
    """The target, or the padding pass, does not take an operator."""
    DIVERGES = enum.auto()
    """The program exports, and differs from the original on a valid input."""
    EXPORT_BRANCH = enum.auto()
    """It differs because the model asks whether it is being exported, and then computes something else."""
    UNKNOWN = enum.auto()

    @property
    def is_illegal_inside(self) -> bool:
        """Tell whether the same code would trace outside a branch or loop."""
        return self in (Cause.ALIASING, Cause.CARRIED_METADATA, Cause.STORED_CONSTANT, Cause.PENDING_UNBACKED)


_PHRASES = (
    ("same metadata", Cause.CARRIED_METADATA),
    ("Pending unbacked", Cause.PENDING_UNBACKED),
    ("FunctionalTensor", Cause.STORED_CONSTANT),
    ("input mutation", Cause.EFFECT),
    ("side effect", Cause.EFFECT),
    ("aliasing", Cause.ALIASING),
    ("found a fake tensor in the exported program constant", Cause.UNTRACED),
    ("elem.device.type must be 'meta'", Cause.UNTRACED),
    ("Unexpected key _export_root", Cause.CAUGHT_CALL),
    ("fake tensor", Cause.FAKE_CALL),
)
"""torch raises these as the same few classes, so only the text tells them apart. The first match counts."""


def cause_of(error: BaseException) -> Cause:
    """Classify an error of `torch.export.export` or `run_decompositions`."""
    chain, stack = error_chain(error), error_stack(error)
    if any(isinstance(link, symbolic_shapes.ConstraintViolationError) for link in chain):
        return Cause.SIZE_GUARD
    if (condition := undecided_condition(error)) is not None:
        if any(frame.name == "__iter__" for frame in traceback.extract_tb(error.__traceback__)):
            return Cause.NEEDS_LENGTH
        # `bool(tensor)` and `int(tensor)` pass through export's modes too, but reach no operator.
        if any(frame[0].endswith(("_ops.py", "fake_tensor.py")) for frame in _below_model(stack)):
            return Cause.OPERATOR_GUARD
        if isinstance(condition, sympy.Rel | sympy.logic.boolalg.BooleanFunction | sympy.logic.boolalg.BooleanAtom):
            return Cause.NEEDS_BOOL
        return Cause.NEEDS_LENGTH if re.search(r"Size-like symbols: u\d", str(error)) else Cause.NEEDS_NUMBER
    if any("data-dependent" in str(getattr(link, "gb_type", "")).lower() for link in chain):
        return Cause.NEEDS_BOOL
    text = ".".join(_key_lines(error))[:400]
    return next((cause for phrase, cause in _PHRASES if phrase in text), Cause.UNKNOWN)


def _key_lines(error: BaseException) -> list[str]:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("This higher order operator"):
        lines = lines[1:]
    explanation = [line.removeprefix("Explanation:") for line in lines if line.startswith("Explanation:")]
    return lines[:1] + explanation[:1]


def summary(error: BaseException) -> str:
    """Return the class of an error and the sentences of its text that say what happened."""
    text = ".".join(_key_lines(error))
    # Dynamo quotes the operator's own error.
    if inner := re.search(r"\): got \w+\(['\"](.*?)(\\n|['\"]\)$)", str(error), re.MULTILINE):
        text = inner[1]
    elif text.startswith("The following operation failed"):  # TorchScript puts it last
        text = str(error).strip().splitlines()[-1].partition("Error: ")[2] or text
    return f"{type(error).__name__}: {first_sentences(text)}"


def is_python_test(stack: list[RawFrame]) -> bool:
    """Tell whether the model's code asked for the value, and not an operator that it called."""
    below = _below_model(stack)
    modes = ("_ops.py", "non_strict_utils.py", "proxy_tensor.py", "fake_tensor.py")
    return len(below) < len(stack) and not any(frame[0].endswith(modes) for frame in below)


def _below_model(stack: list[RawFrame]) -> list[RawFrame]:
    last = max((index for index, frame in enumerate(stack) if is_model_code(frame[0])), default=-1)
    return stack[last + 1 :]
