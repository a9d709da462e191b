"""Changes torch's settings for the length of a block, and clears what a trace leaves behind."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops import scan
from torch._higher_order_ops import utils as operator_utils


def in_onnx_export() -> Any:
    """Return a context in which `torch.onnx.is_in_onnx_export()` is true."""
    return mock.patch("torch.onnx._internal.exporter._flags._is_onnx_exporting", True)


def with_scan(function: Callable[..., Any]) -> Any:
    """Return a context in which patched code calls this function in place of torch's `scan`."""
    return mock.patch("torch._higher_order_ops.scan", function)


@contextlib.contextmanager
def without_compiling(cond: Callable[..., Any], while_loop: Callable[..., Any]) -> Iterator[None]:
    """Call these in place of compiling an operator in eager mode, however its function was imported."""
    before = getattr(operator_utils, "_hop_compile_and_call", print)

    def call(wrapper: Callable[..., Any], args: Any, *others: Any, **options: Any) -> Any:
        if wrapper.__name__ == "_while_loop_op_wrapper":
            return tuple(while_loop(*args[:3]))
        return cond(*args) if wrapper.__name__ == "_cond_op_wrapper" else before(wrapper, args, *others, **options)

    vars(operator_utils)["_hop_compile_and_call"] = call
    try:
        yield
    finally:
        vars(operator_utils)["_hop_compile_and_call"] = before


def saying_exporting() -> Any:
    """Return a context in which torch answers as it does under export, however its functions were imported."""
    return mock.patch.multiple(torch.compiler, _is_exporting_flag=True, _is_compiling_flag=True)


def forget_pending_symbols(program: torch.export.ExportedProgram) -> None:
    """Converting to ONNX leaves unbound symbols in the program's shapes, on which the next conversion would fail."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    if mode and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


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


def keeping_torch_function() -> Any:
    """Return a context that undoes what a failed trace of a loop leaves: `__torch_function__` off for the thread."""
    return torch._C._EnableTorchFunction()


def keeping_validation() -> Any:
    """Return a context after which distributions validate as before. Dynamo turns that off when it first runs."""
    base = torch.distributions.Distribution
    return mock.patch.object(base, "_validate_args", base._validate_args)


class _Unchecked:
    def __class_getitem__(cls, parameters: Any) -> Any:
        return cls


@contextlib.contextmanager
def listing_operators_once() -> Iterator[None]:
    """Return a context in which decomposing does not look up every operator again for each namespace.

    That is a tenth of a small repair. An operator that is registered meanwhile is looked up by whoever calls it.
    """
    utils, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
    with (
        mock.patch.object(utils, name, functools.cache(getattr(utils, name, print)), create=True),
        # Each of the thousands of kernels that it registers evaluates an annotation, for another twentieth.
        mock.patch.object(torch._ops, "Callable", _Unchecked, create=True),
    ):
        yield
