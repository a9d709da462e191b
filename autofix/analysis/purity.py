"""Reads from source whether code can change anything besides its own variables, through the functions it calls too."""

from __future__ import annotations

import ast
import builtins
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from autofix.analysis.names import Code, bound, own_nodes, parameters, root_name
from autofix.frames import is_model_code
from autofix.source.files import read_source
from autofix.source.locate import function_of
from autofix.torch_private import schema_of

Resolve = Callable[[ast.expr], Any]
"""Gives the object that an expression names, or None."""
_PURE_BUILTINS = (
    "abs all any bool dict divmod enumerate float format int isinstance len list max min range repr reversed round set "
    "slice sorted str sum tuple type zip getattr hasattr"
)
_PURE_METHODS = {"format", "join", "items", "keys", "values", "get", "count", "index", "copy", "strip", "startswith"}
_PURE_IN_NUMPY = (
    "all allclose amax amin any arange argmax argmin argsort argwhere around array array2string array_equal asarray "
    "average bincount clip concatenate count_nonzero cumprod cumsum diag diff dot eye finfo flatnonzero float32 "
    "float64 full histogram int32 int64 isclose isin isscalar linspace max mean median min nanmax nanmean nanmedian "
    "nanmin nanstd nansum ndim nonzero norm ones ones_like percentile prod ptp quantile ravel reshape round shape size "
    "sort squeeze stack std sum trace transpose tril triu unique var where zeros zeros_like"
)
_WRITING_METHODS = ("add", "sort", "put", "resize", "backward", "register_hook")
"""Tensors have these, and they change a set, a list, an array or the tensor's gradient."""
_LOGGING = {"debug", "info", "warn", "warning", "error", "critical", "exception", "log", "isEnabledFor"}
_DRAWS = (
    "normal uniform bernoulli multinomial exponential poisson sample rsample choice permutation gumbel_softmax cauchy "
    "geometric binomial log_normal trunc_normal orthogonal kaiming_normal kaiming_uniform xavier_normal xavier_uniform"
)
MOST_DEPTH = 4
_MAY_SHARE = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "transpose",
    "t", "permute", "movedim", "swapaxes", "expand", "expand_as", "narrow", "select", "diagonal", "unfold", "unbind",
    "split", "chunk", "tensor_split", "detach", "contiguous", "to", "type", "type_as", "float", "half", "double",
    "long",
}  # fmt: skip
_SHARING_ANY_OPERAND = {
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "cartesian_prod", "einsum",
    "sum_to_size", "to_dense", "conj_physical", "unsafe_split", "unsafe_chunk",
}  # fmt: skip
"""These may give a view, although their schemas do not say so."""


def definition(callee: Any) -> tuple[ast.FunctionDef, Resolve] | None:
    """Return the source of a function of the model's, or of a module's `forward`, with the meaning of its names."""
    owner = callee if isinstance(callee, torch.nn.Module) else getattr(callee, "__self__", None)
    function = callee.forward if isinstance(callee, torch.nn.Module) else callee
    function = inspect.unwrap(getattr(function, "__func__", function)) if callable(function) else function
    code = function if inspect.iscode(function) else getattr(function, "__code__", None)
    key = function_of(code) if code and is_model_code(code.co_filename) else None
    if key is None or (source := read_source(code.co_filename)) is None:  # type: ignore[union-attr]
        return None
    node = source.functions[key]
    names = dict.fromkeys([*parameters(node), *bound(node.body)]) | dict.fromkeys(parameters(node)[:1], owner)
    return node, resolver(vars(builtins) | getattr(function, "__globals__", {}) | names)


def around_forward(layer: Any) -> list[Any]:
    """Return the hooks and `__call__` methods, other than torch's, that a call of a layer or its parts runs."""
    parts = layer.modules() if isinstance(layer, torch.nn.Module) else ()
    found = (
        each for x in parts for each in (type(x).__call__, *x._forward_pre_hooks.values(), *x._forward_hooks.values())
    )
    return [each for each in found if not str(getattr(each, "__module__", "")).startswith("torch.")]


def is_followed(callee: Any) -> bool:
    """Tell whether it is a layer, or a function of the model's."""
    return isinstance(callee, torch.nn.Module) or bool(definition(callee))


def resolver(names: dict[str, Any]) -> Resolve:
    def resolve(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = resolve(node.value)
            is_plain = not isinstance(getattr(type(owner), node.attr, None), property)
            return getattr(owner, node.attr, None) if owner is not None and is_plain else None
        return names.get(node.id) if isinstance(node, ast.Name) else None

    return resolve


def written_in_place(call: ast.Call, resolve: Resolve, depth: int = 0) -> list[ast.expr]:
    """Return the arguments that a call writes to: by `out=`, `inplace=True`, or a function that does so."""
    callee, keywords = resolve(call.func), {each.arg: each.value for each in call.keywords}
    name = ast.unparse(call.func).rpartition(".")[2]
    if "out" in keywords:
        return [keywords["out"]]
    is_torchs = str(getattr(callee, "__module__", "")).startswith("torch") and not inspect.ismethod(callee)
    is_flagged = ast.unparse(keywords.get("inplace", ast.Constant(False))) != "False" or any(
        (each.value if isinstance(each, ast.Constant) else resolve(each)) is not False
        for each in _inplace_arguments(call, callee)
    )
    if is_flagged or _starts_in_place(callee, depth) or (is_torchs and name.endswith("_")):
        return call.args[:1]
    if depth > MOST_DEPTH or (found := definition(callee)) is None:
        return []
    names = parameters(found[0])[isinstance(callee, torch.nn.Module) or inspect.ismethod(callee) :]
    given = dict(zip(names, call.args)) | keywords
    return [given[name] for name in _written_parameters(*found, depth + 1) if name in given]


def _starts_in_place(layer: Any, depth: int) -> bool:
    """Tell whether a layer writes to its input. In a `Sequential`, any before the first new tensor may."""
    if not isinstance(layer, torch.nn.Sequential):
        return getattr(layer, "inplace", False) is True
    call = ast.Call(ast.Name("layer"), [ast.Name("input")], [])
    for each in layer:
        if written_in_place(call, resolver({"layer": each}), depth + 1):
            return True
        if not _hands_on(each):
            break
    return False


def _hands_on(layer: torch.nn.Module) -> bool:
    if isinstance(layer, torch.nn.Sequential):
        return all(map(_hands_on, layer))
    is_dropout = type(layer).__module__ == torch.nn.Dropout.__module__
    return is_dropout or isinstance(layer, torch.nn.Identity | torch.nn.Flatten | torch.nn.Unflatten)


def _inplace_arguments(call: ast.Call, callee: Any) -> list[ast.expr]:
    code = getattr(callee, "__code__", None)
    names = code.co_varnames[inspect.ismethod(callee) : code.co_argcount] if code else ()
    return call.args[names.index("inplace") :][:1] if "inplace" in names else []


def _written_parameters(function: ast.FunctionDef, resolve: Resolve, depth: int) -> Iterator[str]:
    aliases = {name: name for name in parameters(function)}
    for statement in function.body:
        for node in own_nodes(statement):
            for target in _targets(node, resolve, depth):
                if (root := root_name(target)) and root.id in aliases:
                    yield aliases[root.id]
            if isinstance(node, ast.Assign):
                root = viewed(node.value)
                for name in bound(node):
                    if root and root.id in aliases:
                        aliases[name] = aliases[root.id]
                    elif node is statement:
                        aliases.pop(name, None)


def viewed(node: ast.expr) -> ast.Name | None:
    """Return the variable whose memory the expression may share."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), name), [operand, *_]) | ast.Call(ast.Attribute(operand, name)):
            return viewed(operand) if name in _MAY_SHARE or _is_in_place(name) else None
        case ast.Subscript(owner) | ast.Attribute(owner):
            return viewed(owner)
    return node if isinstance(node, ast.Name) else None


def is_new_tensor(node: ast.expr | None, resolve: Resolve, depth: int = 0, may_be_holder: bool = False) -> bool:
    """Tell whether the code shows that nothing else holds the result's memory. A call may hand back what it got.

    With `may_be_holder`, the result may be a list or dict, and a new one can hold old tensors.
    """
    match node:
        case ast.BinOp(_, ast.Add() | ast.Mult() | ast.BitOr()):
            return not may_be_holder
        case ast.BinOp() | ast.Compare() | ast.UnaryOp(ast.USub() | ast.Invert() | ast.Not()):
            return True
        case ast.Subscript(owner) | ast.Attribute(owner):
            return is_new_tensor(owner, resolve, depth, isinstance(node, ast.Subscript))
        case ast.Call(function) if found := definition(resolve(function)):
            results = (each.value for each in own_nodes(found[0].body) if isinstance(each, ast.Return))
            return depth < MOST_DEPTH and all(is_new_tensor(x, found[1], depth + 1, may_be_holder) for x in results)
        case ast.Call(function, [operand, *_]) if isinstance(layer := resolve(function), torch.nn.Module):
            is_operand = _hands_on(layer) or _starts_in_place(layer, depth)
            return not is_operand or is_new_tensor(operand, resolve, depth, may_be_holder)
        case ast.Call(ast.Attribute(owner, name), operands) if name not in _SHARING_ANY_OPERAND:
            is_function = inspect.ismodule(resolve(owner))
            if not is_function and not hasattr(torch.Tensor, name):
                return False  # aten has operators for lists and dicts too, such as `get`
            sources = operands[:1] if is_function else [owner]
            return _allocates(name) or any(is_new_tensor(each, resolve, depth) for each in sources)
    return False


def _allocates(name: str) -> bool:
    """Tell whether torch has an operator of that name, and its schema promises a new tensor."""
    operator = getattr(torch.ops.aten, name, None)
    if not hasattr(operator, "overloads") or name in _MAY_SHARE or "dropout" in name:
        return False
    schemas = (schema_of(getattr(operator, each)) for each in operator.overloads())  # type: ignore[union-attr]
    operands = (each for schema in schemas for each in schema.arguments if str(each.type) == "Tensor")
    return not any(each.alias_info for each in operands if not each.kwarg_only)  # the others are `out`


def _targets(node: ast.AST, resolve: Resolve, depth: int) -> list[ast.expr]:
    match node:
        case ast.Subscript(owner, ctx=ast.Store()) | ast.AugAssign(ast.Name() as owner):
            return [owner]
        case ast.Call(ast.Attribute(owner, method)) if _is_in_place(method) and not inspect.ismodule(resolve(owner)):
            return [owner] if not isinstance(owner, ast.Call) or viewed(owner) else []
        case ast.Call():
            return written_in_place(node, resolve, depth)
    return []


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__")


def is_pointwise(name: str) -> bool:
    """Tell whether torch's operator of that name broadcasts its operands, and computes each entry alone."""
    packet = getattr(torch.ops.aten, name, None)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in (packet.overloads() if packet else ()))


def is_draw(node: ast.AST) -> bool:
    """Tell whether it may be a call that draws random numbers, in torch, numpy or Python."""
    return isinstance(node, ast.Call) and names_a_draw(ast.unparse(node.func).rpartition(".")[2])


def names_a_draw(name: str) -> bool:
    return name.startswith("rand") or name.removesuffix("_") in _DRAWS.split()


def is_output(call: ast.Call, resolve: Resolve) -> bool:
    """Tell whether the call prints, warns or logs."""
    if any(resolve(call.func) is each for each in (print, warnings.warn, logging.getLogger)):
        return True
    if not isinstance(call.func, ast.Attribute):
        return False
    owner = resolve(call.func.value)
    is_new = isinstance(call.func.value, ast.Call) and resolve(call.func.value.func) is logging.getLogger
    is_logger = is_new or isinstance(owner, logging.Logger | logging.LoggerAdapter)
    return is_logger or (owner is logging and call.func.attr in _LOGGING)


def first_effect(
    code: Code, resolve: Resolve, is_harmless: Callable[[ast.AST], bool], depth: int = 0
) -> ast.AST | None:
    """Return the first piece of the code that is not known to leave everything as it is, output apart."""
    for node in own_nodes(code):
        if is_harmless(node):
            continue
        if isinstance(node, ast.Raise | ast.Assert | ast.AugAssign | ast.Global | ast.Nonlocal | ast.Delete):
            return node
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return node
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(resolve(node), Iterator):  # reading uses it up
            return node
        if isinstance(node, ast.Call) and not _is_pure(node, resolve, is_harmless, depth):
            return node
    return None


def _is_pure(call: ast.Call, resolve: Resolve, is_harmless: Callable[[ast.AST], bool], depth: int) -> bool:
    callee, name = resolve(call.func), ast.unparse(call.func).rpartition(".")[2]
    if is_output(call, resolve):
        return True
    if _is_in_place(name) or written_in_place(call, resolve):
        return False
    for hook in around_forward(callee):
        found = definition(hook)
        if not found or depth >= MOST_DEPTH or first_effect(found[0].body, found[1], is_harmless, depth + 1):
            return False
    if found := definition(callee):
        return depth < MOST_DEPTH and not first_effect(found[0].body, found[1], is_harmless, depth + 1)
    if is_draw(call):
        return False
    if callee is None or isinstance(getattr(callee, "__self__", None), torch.Tensor | str | dict):
        is_tensors = hasattr(torch.Tensor, name) and name not in _WRITING_METHODS
        # `self` is unknown if it stands only in f-strings. Its `clip` or `norm` is not a tensor's.
        is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) != "self"
        return is_method and (is_tensors or name in _PURE_METHODS)
    if any(callee is getattr(builtins, each) for each in _PURE_BUILTINS.split()):
        return True
    package = str(getattr(callee, "__module__", "")).partition(".")[0]
    if package == "numpy":
        return _only_reads_arrays(call, callee)
    is_setting = name.startswith(("set", "manual_seed", "seed", "_check", "_assert")) or "rand" in name
    return package in ("torch", "math", "time") and not is_setting and not isinstance(callee, torch.nn.Sequential)


def _only_reads_arrays(call: ast.Call, callee: Any) -> bool:
    """numpy does not mark the functions that write to an argument, and takes `out` by position too."""
    if isinstance(callee, numpy.ufunc):
        return len(call.args) <= callee.nin
    names = getattr(getattr(inspect.unwrap(callee), "__code__", None), "co_varnames", ())
    given = {*names[: len(call.args)], *(each.arg for each in call.keywords)}
    return getattr(callee, "__name__", None) in _PURE_IN_NUMPY.split() and given.isdisjoint(("out", "overwrite_input"))
