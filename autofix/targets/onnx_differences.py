"""Tells where the ONNX model would differ from torch's program, on values too rare to count on drawing."""

from __future__ import annotations

import math
from typing import Any

import numpy
import sympy
import torch

from autofix.targets.base import is_from_data, operands_of, operator_of, value_of
from autofix.torch_private import named_arguments, schema_of, surely_at_least, surely_equal, symbolic, tree_leaves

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
_TAKE_VALUES = ("add", "sub", "rsub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge", "scalar_tensor", "clamp")
_NEED_ENTRIES = ("mean", "var", "std", "var_mean", "std_mean", "any")
_MEAN = 1
"""How the operator of a loss says `reduction="mean"`."""


def _ignored_option(node: torch.fx.Node) -> str | None:
    """Return what the converter leaves out of this node without a word."""
    name = operator_of(node).rstrip("_")
    if name not in _HAVE_OPTIONS or not schema_of(node.target):
        return None
    given = {key: value_of(each) for key, each in named_arguments(node.target, node.args, dict(node.kwargs)).items()}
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


def other_meaning(node: torch.fx.Node) -> str | None:
    """Return how the converted node would differ from torch's, on values too rare for the fuzzer to be relied on."""
    name = operator_of(node)
    if option := _ignored_option(node):
        return f"the ONNX converter drops {option}"
    if name in _ROUNDINGS and (_is_inexact(node.args[0]) or _scales_doubles(node.args[0])):
        return "ONNX computes Python floats in float32, which may round to another integer"
    if name in ("log2", "log10") and _is_cut_to_an_integer(node):
        return f"in ONNX, `{name}` of a power of its base may fall just beside the whole number"
    if name in ("log", "cumsum") and value_of(node).dtype == torch.float32 and _is_cut_to_an_integer(node):
        return f"ONNX Runtime rounds `{name}` more coarsely than torch, which may give another integer"
    if name in ("atan2", "arctan2"):
        return "in ONNX, `atan2` of zero and a negative number has the wrong sign"
    if name in (*_COMPARISONS, "floordiv", "mod") and _decides_in_float32(node):
        return "ONNX computes Python floats in float32, which may fall on the other side of a bound"
    floors = name.rstrip("_") in ("floor_divide", "remainder") or node.kwargs.get("rounding_mode") == "floor"
    if floors and _may_be_fraction(node.args[1]):
        return "ONNX floors the rounded quotient, so that `2.0 // 0.1` is 20 and not 19"
    return None


def _is_cut_to_an_integer(node: torch.fx.Node) -> bool:
    """Tell whether the result is rounded up or down, directly or after plain arithmetic."""
    found = {node}
    for each in (pending := [node]):
        for user in each.users.keys() - found:
            name, dtype = operator_of(user).rstrip("_"), getattr(value_of(user), "dtype", torch.float32)
            if name in _CUTS or (name in _CASTS and not dtype.is_floating_point):
                return True
            found.add(user)
            pending += [user] * (name in _PASSING or name in _CASTS)
    return False


def _scales_doubles(operand: Any) -> bool:
    """Tell whether it is a float64 tensor computed with a Python float that float32 may not hold."""
    if getattr(value_of(operand), "dtype", None) != torch.float64:
        return False
    return any(_is_inexact(x) or (isinstance(x, float) and float(numpy.float32(x)) != x) for x in operand.args)


def _may_be_fraction(operand: Any) -> bool:
    """Tell whether it is a float whose small multiples float32 may not hold."""
    if isinstance(value := value_of(operand), torch.Tensor):
        return value.is_floating_point()
    return isinstance(value, torch.SymFloat) or (isinstance(value, float) and not (value * 256).is_integer())


def _decides_in_float32(node: torch.fx.Node) -> bool:
    """Tell whether the node takes a traced Python float, and float32 may not hold one of its operands."""
    is_check = all(operator_of(user).startswith("_assert") for user in node.users)
    if is_check or not any(isinstance(value_of(each), torch.SymFloat) for each in node.args):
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


def rare_difference(node: torch.fx.Node) -> str | None:
    """Return how the node may differ, where only the data or the sizes tell whether it ever does."""
    if _may_divide_negative(node):
        return "ONNX rounds a negative quotient of Python integers towards zero"
    if _may_reduce_nothing(node) and not all(_handles_nothing(x, value_of(node.args[0])) for x in node.users):
        got, want = (True, False) if operator_of(node) == "any" else (0, "NaN")
        return f"ONNX Runtime gives {got} for `{operator_of(node)}` of an empty tensor, and torch {want}"
    return None


def _may_reduce_nothing(node: torch.fx.Node) -> bool:
    """Tell whether it is an average or an `any` along a size that the data decides, and that may be 0."""
    if not (schema := schema_of(node.target)) or not isinstance(value_of(next(iter(node.args), None)), torch.Tensor):
        return False
    is_loss = any(each.name == "reduction" for each in schema.arguments)
    if not is_loss and operator_of(node) not in _NEED_ENTRIES:
        return False
    given, shape = named_arguments(node.target, node.args, dict(node.kwargs)), value_of(node.args[0]).shape
    if is_loss and given["reduction"] != _MEAN:
        return False
    axes = [axis for axis in tree_leaves(given.get("dim")) if axis is not None]
    sizes = [shape[axis] for axis in axes] if axes and shape else shape
    return any(is_from_data(size) and not surely_at_least(size, 1) for size in sizes)


def _handles_nothing(user: torch.fx.Node, input: torch.Tensor) -> bool:
    """Tell whether it joins a reduction's result with a flag that tells whether the input has entries."""
    flags = [flag for each in user.args for flag in operands_of(each, "scalar_tensor")]
    tests = [test for flag in flags if (test := operands_of(flag, "gt"))]
    is_tested = any(bound == 0 and surely_equal(value_of(count), input.numel()) for count, bound in tests)
    return is_tested and operator_of(user) in ("where", "logical_and")


def _may_divide_negative(node: torch.fx.Node) -> bool:
    """Tell whether it is `//` of integers that may differ in sign."""
    operands = operands_of(node, "floordiv")
    if not operands or not isinstance(value_of(node), torch.SymInt):
        return False
    if (difference := operands_of(operands[0], "sub")) and operands_of(difference[1], "mod") == (
        difference[0],
        operands[1],
    ):
        return False  # nothing is left to round
    unsure = [each for each in map(value_of, operands) if not surely_at_least(each, 0)]
    if not unsure or not any(is_from_data(value_of(each)) for each in operands):
        return bool(unsure) and _becomes_a_value(node)
    # A bare value that only becomes a size is a length, with which the original fails below zero.
    terms = (term for each in unsure for term in sympy.Add.make_args(symbolic(each) or sympy.Integer(-1)))
    return any(term.could_extract_minus_sign() for term in terms) or _becomes_a_value(node)


def _becomes_a_value(number: torch.fx.Node) -> bool:
    for user in number.users:
        if isinstance(value_of(user), torch.SymInt | torch.SymFloat):
            if _becomes_a_value(user):
                return True
        elif user.op == "output" or (isinstance(value_of(user), torch.Tensor) and operator_of(user) in _TAKE_VALUES):
            return True
    return False
