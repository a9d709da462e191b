"""Every use of torch's private interfaces, so that a new torch version breaks one package."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import detect_fake_mode
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, keystr, tree_flatten, tree_leaves, tree_map_only
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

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


def tensor_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_batched(tensor: torch.Tensor) -> bool:
    """Tell whether it stands for many tensors under `vmap`, also through the wrapper of `grad`."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return functorch.is_batchedtensor(tensor)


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


def symbolic(value: Any) -> sympy.Basic | None:
    """The expression behind a traced size, flag or float."""
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat) else None


def unreplaced(value: Any) -> sympy.Basic | None:
    """The expression as it was made, before later checks let export substitute its symbols."""
    return value.node._expr if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat) else None


def surely_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal, without adding a guard."""
    return symbolic_shapes.statically_known_true(first == second)


def surely_at_least(number: Any, least: int) -> bool:
    """Whether a number is known to be no smaller, without adding a guard."""
    return symbolic_shapes.statically_known_true(number >= least)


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


def python_source(scripted: Any, names: Mapping[str, Any]) -> Any:
    """Return the function that `torch.jit.script` compiled, or the class among `names`, or None."""
    if not isinstance(scripted, torch.jit.RecursiveScriptModule):
        return getattr(scripted, "_torchdynamo_inline", None)
    found = names.get(scripted.original_name)
    return found if getattr(found, "__module__", "?").strip("_") in scripted._c.qualified_name + ".main" else None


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
