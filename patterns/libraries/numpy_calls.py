"""The table of numpy's functions and methods, each with its form in torch."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from autofix.analysis.names import argument, read
from autofix.patterns.integers.signs import definition, is_never_negative, reachable_stop
from autofix.patterns.libraries import runtime_numbers as numbers
from autofix.patterns.libraries.numpy_operands import Operands
from autofix.patterns.ragged import runtime as sets
from autofix.patterns.sizes import runtime
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import atom
from autofix.rewrite.toolkit import Value

_RENAMED = {
    "power": "pow", "absolute": "abs", "max": "amax", "min": "amin", "expand_dims": "unsqueeze", "concatenate": "cat",
    "rint": "round", "around": "round", "mod": "remainder", "copy": "clone", "dot": "matmul",
    "repeat": "repeat_interleave", "ascontiguousarray": "contiguous", "take_along_axis": "take_along_dim",
}  # fmt: skip
_ELEMENTWISE = {
    "sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "abs", "sign", "square",
    "floor", "ceil", "round", "pow", "maximum", "minimum", "arctan2", "arctan", "hypot", "remainder", "isnan",
    "isfinite", "isinf", "logical_and", "logical_or", "logical_not",
}  # fmt: skip
_ALIKE = {
    "sum", "mean", "std", "var", "prod", "amax", "amin", "argmax", "argmin", "cumsum", "cumprod", "any", "all",
    "diff", "clip", "where", "stack", "cat", "hstack", "vstack", "unsqueeze", "squeeze", "reshape", "flatten",
    "swapaxes", "moveaxis", "roll", "tile", "outer", "matmul", "einsum", "tril", "triu", "zeros_like", "ones_like",
    "full_like", "nan_to_num", "argsort", "clone", "repeat_interleave", "take_along_dim", "broadcast_to",
    "count_nonzero", "searchsorted", "nansum", "nanmean", "argwhere", "isin", "item", "tolist", "contiguous", "ravel",
    "column_stack",
}  # fmt: skip
_FACTORIES = {"arange", "zeros", "ones", "full", "empty", "eye"}
_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "ddof": "correction",
    "a_min": "min",
    "a_max": "max",
    "k": "diagonal",
}
_WINDOWS = {"hanning": 0.5, "hamming": 0.54}
_SHARED_OPERANDS = {
    **dict.fromkeys(("clip", "where", "swapaxes", "moveaxis", "roll", "repeat_interleave", "take_along_dim"), 3),
    "diff": 5, "nan_to_num": 1, "einsum": math.inf, "reshape": math.inf,
}  # fmt: skip
"""How many leading arguments mean the same to numpy and to torch, where that is not two."""
_STACKING = {"stack", "cat", "hstack", "vstack", "column_stack"}
_FLATTENING = {"cumsum", "cumprod"}
_MOST_STEPS = 2048
"""The roundings of that many float32 additions stay under 1e-4 of the sum."""


@dataclass
class _Call:
    """A numpy call in torch's words, with the array first."""

    node: ast.Call
    name: str
    operands: list[ast.expr]
    codes: list[str]
    options: dict[Any, str]
    dtype: str | None

    @property
    def first(self) -> str:
        return atom(self.codes[0])

    @property
    def rest(self) -> str:
        return ", ".join([*self.codes[1:], *(f"{key}={value}" for key, value in self.options.items())])

    def spelled(self) -> str:
        if hasattr(torch.Tensor, self.name) and self.name not in ("where", *_FACTORIES):
            return f"{self.first}.{self.name}({self.rest})"
        return f"torch.{self.name}({self.codes[0]}{', ' * bool(self.rest)}{self.rest})"


class Calls(Operands):
    """The part of the translation that concerns calls."""

    def _call(self, node: ast.Call, name: str, operands: list[ast.expr]) -> str:
        self._promote(node, _RENAMED.get(name, name), operands)
        options = {_KEYWORDS.get(each.arg or "", each.arg): self._code(each.value) for each in node.keywords}
        dtype = self._dtype(node) if self.is_numpy(node) else None
        call = _Call(node, _RENAMED.get(name, name), operands, [self._code(each) for each in operands], options, dtype)
        given = [*operands[1:], *(each.value for each in node.keywords if each.arg == "axis")]
        if name != "reshape" and any(x.type is tuple and not x.length for y in given for x in self._facts.values(y)):
            raise Decline(f"for an empty tuple of axes `{ast.unparse(node.func)}` takes none, and torch takes all")
        form = _FORMS.get(name) or _FORMS.get(call.name)
        if (code := form and form(self, call)) is None:
            raise Decline(f"`{ast.unparse(node.func)}` has no entry in the table of torch equivalents")
        is_scalar = self._facts.is_a(node, numpy.generic) and not code.startswith("torch.sym_")
        return f"{atom(code)}.item()" if is_scalar else code

    def _converted(self, call: _Call) -> str | None:
        if "ndmin" in call.options:
            return None
        source = call.operands[0]
        code = self._tensor(source, call.dtype)
        copies = call.name in ("astype", "array") and call.options.get("copy") not in ("False", "None")
        is_same = (self._is_array(source) or self._facts.is_tensor(source)) and code == call.codes[0]
        return f"{atom(code)}.clone()" if copies and is_same else code

    def _flat_copy(self, call: _Call) -> str:
        return f"{call.spelled()}.clone()"

    def _copied(self, call: _Call) -> str:
        # An array's own `copy` is in row order, and so `ravel` and `reshape` give views of it.
        if (self._facts.rank(call.node) or 0) > 1 and not self._is_numpys(call.node.func):
            call.options["memory_format"] = "torch.contiguous_format"
        return self._alike(call)

    def _linspace(self, call: _Call) -> str | None:
        count, endpoint = argument(call.node, 2, "num"), argument(call.node, 3, "endpoint") or ast.Constant(True)
        if not count or not isinstance(endpoint, ast.Constant):
            return None
        steps, has_end = atom(self._code(count)), endpoint.value
        gaps = f"torch.sym_max({steps} - 1, 1)" if has_end else steps
        first, last = map(atom, call.codes[:2])
        # In numpy's order of operations, since the result is often truncated.
        places = f"torch.arange({steps}, dtype=torch.float64)"
        values = f"{places} * (torch.scalar_tensor({last} - {first}, dtype=torch.float64) / {gaps}) + {first}"
        if has_end:
            values = f"torch.where({places} == {gaps}, {last}, {values})"
        return f"({values}){'.floor()' * ('int' in str(call.dtype))}.to({call.dtype})"

    def _window(self, call: _Call) -> str:
        size, level = call.codes[0], _WINDOWS[call.name]
        if not is_never_negative(self._site, call.operands[0], lambda x: definition(self._site, x)):
            size = f"torch.sym_max({size}, 0)"  # numpy's window is then empty
        angle = f"2 * torch.pi * torch.arange({size}, dtype=torch.float64) / torch.sym_max({call.first} - 1, 1)"
        return f"torch.where(torch.scalar_tensor({size}) == 1, 1, {level} - {1 - level:.2f} * ({angle}).cos())"

    def _elementwise(self, call: _Call) -> str:
        # A size stays symbolic this way. A value may be infinite or NaN, which only a tensor can round.
        is_size = self._facts.is_number(call.operands[0]) and not self._facts.follows_data(call.operands[0])
        if call.name in ("ceil", "floor") and is_size:
            rounded = f"{call.first} // 1" if call.name == "floor" else f"-(-{call.first} // 1)"
            return f"torch.sym_float({rounded})"
        call.codes = [self._operand(each, None if call.dtype == "torch.bool" else call.dtype) for each in call.operands]
        if call.name == "remainder" and "int" in str(call.dtype) and not self._is_safe_divisor(call.operands[1]):
            return f"{self._site.helper(numbers._whole_remainder)}({call.codes[0]}, {call.rest})"
        if call.name == "sign" and "float" in str(call.dtype):
            return f"{self._site.helper(numbers._sign)}({call.codes[0]})"
        return call.spelled()

    def _transposed(self, call: _Call) -> str:
        axes = ", ".join(call.codes[1:]) or call.options.get("axes")
        axes = axes or ", ".join(map(str, reversed(range(self._facts.rank(call.node) or 0))))
        return f"{call.first}.permute({axes})"

    def _made(self, call: _Call) -> str | None:
        kept = {"full": 2, "arange": 3, "eye": 2}.get(call.name, 1)
        if any(self._facts.is_number(each) for each in call.operands[kept:]):  # only a dtype or an order may be dropped
            return None
        if call.name == "full" and self._facts.is_number(call.operands[0]):
            call.codes[0] = f"({call.codes[0]},)"
        call.codes = call.codes[:kept]
        call.options["dtype"] = str(call.dtype)
        return call.spelled()

    def _range(self, call: _Call) -> str | None:
        site, facts, ends = self._site, self._facts, call.operands[:2]
        given = argument(call.node, 2, "step")
        if not ends or call.options.keys() - {"step", "dtype"}:
            return None
        parts = [*[ast.Constant(0)] * (2 - len(ends)), *ends, given or ast.Constant(1)]
        start, stop, step = (self._number(each) for each in parts)
        if not all(facts.is_integral(each) or facts.is_a(each, numpy.integer) for each in parts):
            return f"{site.helper(numbers._float_range)}({start}, {stop}, {step}, {call.dtype})"
        call.codes[len(ends) - 1] = reachable_stop(site, parts, [start, stop, step])
        return self._made(call)

    def _number(self, node: ast.expr) -> str:
        if isinstance(node, ast.Constant):
            return repr(node.value)
        return self._code(node) if self._facts.is_number(node) else f"{atom(self._code(node))}.item()"

    def _meshgrid(self, call: _Call) -> str:
        call.options.setdefault("indexing", '"xy"')
        return f"tuple([axis.clone() for axis in {call.spelled()}])"

    def _flipped(self, call: _Call) -> str:
        self._require_no_write_through(call.node)
        axis = call.options.get("dim", call.codes[1] if len(call.codes) > 1 else None)
        axes = ", ".join(map(str, range(self._facts.rank(call.node) or 1))) if axis is None else axis
        return f"{call.first}.flip(({axes},))"

    def reversed_slice(self, node: ast.Subscript) -> str:
        """`a[::-1]` along some axes, with the others left whole."""
        parts = [ast.unparse(each) for each in getattr(node.slice, "elts", [node.slice])]
        if not {*parts} <= {":", "::-1", "..."}:
            raise Decline("torch has no slice with a negative step")
        self._require_no_write_through(node)
        axes = [at - len(parts) * ("..." in parts[:at]) for at, part in enumerate(parts) if part == "::-1"]
        return f"{atom(self._code(node.value))}.flip({', '.join(map(str, axes))})"

    def _dot(self, call: _Call) -> str | None:
        # `matmul` takes leading axes for a batch, and `dot` keeps those of both operands.
        if len(call.operands) != 2 or (self._facts.rank(call.operands[1]) or 0) <= 2:
            return self._alike(call)
        return None if call.options else f"torch.tensordot({', '.join(call.codes)}, ([-1], [-2]))"

    def _quantile(self, call: _Call) -> str | None:
        if len(call.operands) < 2 or not call.options.keys() <= {"dim", "keepdim"}:
            return None
        call.codes[1] = self._tensor(call.operands[1], "torch.float64") + " / 100" * (call.name == "percentile")
        shares = [each for value in self._facts.values(call.operands[1]) for each in value.items or [value]]
        if call.name == "quantile" and shares and all(each.type is int for each in shares):
            call.options["midpoint"] = "True"  # for 0 and 1 as integers, numpy takes the value and no neighbour
        return f"{self._site.helper(numbers._quantile)}({call.first}.double(), {call.rest}).to({call.dtype})"

    def _median(self, call: _Call) -> str:
        # numpy's median averages the two middle values. torch's takes the lower, and its midpoint of infinities is NaN.
        axis = call.options.get("dim", call.codes[1] if len(call.codes) > 1 else None)
        values = self._tensor(call.operands[0], call.dtype)
        values = f"{self._site.helper(numbers._or_nan)}({values}{f', {axis}' if axis else ''})"
        operands = [values, "torch.scalar_tensor(0.5, dtype=torch.float64)", call.rest, "midpoint=True"]
        return f"{self._site.helper(numbers._quantile)}({', '.join(filter(None, operands))})"

    def _norm(self, call: _Call) -> str:
        has_order = argument(call.node, 1, "ord") is not None
        return f"{self._site.helper(numbers._norm) if has_order else 'torch.linalg.norm'}({call.codes[0]}, {call.rest})"

    def _unique(self, call: _Call) -> str | None:
        if call.rest:
            flags = {each.arg for each in call.node.keywords if ast.unparse(each.value) in ("True", "False")}
            is_known = len(call.codes) == 1 and call.options.keys() <= flags & {"return_inverse", "return_counts"}
            return call.spelled() if is_known and self._holds_ids(call.operands[0]) else None
        is_float = "float" in str(call.dtype)
        return f"{self._site.helper(runtime._unique)}({call.codes[0]})" if is_float else f"{call.first}.unique()"

    def _holds_ids(self, node: ast.expr) -> bool:
        return self._is_array(node) and self._facts.rank(node) == 1 and self._dtype(node).startswith("torch.int")

    def _of_sets(self, call: _Call) -> str | None:
        if len(call.operands) != 2 or call.options or not all(map(self._holds_ids, call.operands)):
            return None
        helper = {"setdiff1d": sets._without, "intersect1d": sets._in_both, "union1d": sets._in_either}[call.name]
        return f"{self._site.helper(helper)}({call.first}.unique(), {call.rest}).to({call.dtype})"

    def _digitized(self, call: _Call) -> str | None:
        if len(call.operands) < 2 or call.options.keys() - {"right"} or not self._is_array(call.operands[0]):
            return None
        if not self._is_array(call.operands[1]):
            call.codes[1] = f"{self._site.helper(numbers._as_array)}({call.codes[1]})"
        return f"{self._site.helper(numbers._digitized)}({call.codes[0]}, {call.rest})"

    def _running_extreme(self, call: _Call) -> str | None:
        if len(call.codes) > 2 or call.options.keys() - {"dim"} or not self._is_array(call.operands[0]):
            return None
        return f"{call.first}.{call.name}({call.rest or 0}).values"

    def _prepended(self, call: _Call) -> str | None:
        if len(call.operands) != 3 or call.options or call.codes[1] != "0" or self._facts.rank(call.operands[0]) != 1:
            return None
        item, dtype = call.operands[2], str(call.dtype)
        is_held = "float" in dtype or (self._facts.is_a(item, int) and self._fits(item, dtype))
        if not (self._facts.is_number(item) and is_held):
            return None
        return f"torch.cat([{self._tensor(item, dtype)}[None], {call.codes[0]}])"

    def _deleted(self, call: _Call) -> str | None:
        if len(call.operands) < 2 or call.options.keys() - {"dim"} or not self._is_array(call.operands[0]):
            return None
        if not self._facts.is_a(places := call.operands[1], int | numpy.integer) and not self._holds_ids(places):
            return None
        call.codes[1] = self._tensor(places, "torch.int64")
        return f"{self._site.helper(numbers._deleted)}({call.codes[0]}, {call.rest})"

    def _appended(self, call: _Call) -> str | None:
        if len(call.operands) < 2:
            return None
        axis = call.options.get("dim", call.codes[2] if len(call.codes) > 2 else "None")
        if not axis.lstrip("-").isdigit() and axis != "None":
            return None
        parts = [atom(self._tensor(x, call.dtype)) + ".flatten()" * (axis == "None") for x in call.operands[:2]]
        return f"torch.cat([{', '.join(parts)}]{f', {axis}' * (axis != 'None')})"

    def _padded(self, call: _Call) -> str | None:
        mode, fill = argument(call.node, 2, "mode"), argument(call.node, 3, "constant_values")
        is_known = not mode or self._facts.constant(mode) in ("constant", "edge", "reflect", "symmetric", "wrap")
        if not is_known or len(call.codes) < 2 or call.options.keys() - {"mode", "constant_values"}:
            return None
        if self._is_array(call.operands[1]) or (fill and not self._facts.is_number(fill)):
            return None
        if (
            fill
            and "float" not in str(call.dtype)
            and not (self._facts.is_a(fill, int) and self._fits(fill, str(call.dtype)))
        ):
            return None
        return f"{self._site.helper(numbers._padded)}({self._tensor(call.operands[0], call.dtype)}, {call.rest})"

    def _counted(self, call: _Call) -> str | None:
        if len(call.codes) > 1 or call.options.keys() - {"minlength"}:
            return None
        return f"{atom(self._tensor(call.operands[0], 'torch.int64'))}.bincount({call.rest})"

    def _convolved(self, call: _Call) -> str | None:
        mode = argument(call.node, 2, "mode")
        is_known = not mode or self._facts.constant(mode) in ("full", "same", "valid")
        if not is_known or len(call.codes) < 2 or call.dtype not in ("torch.float32", "torch.float64", "torch.int64"):
            return None
        call.codes[:2] = [self._tensor(each, call.dtype) for each in call.operands[:2]]
        return f"{self._site.helper(numbers._convolved)}({call.codes[0]}, {call.rest})"

    def _interpolated(self, call: _Call) -> str | None:
        if len(call.operands) != 3 or call.options or call.dtype != "torch.float64":
            return None
        knots = call.operands[1]  # if they are written out, any run checks them
        assumed = f"`{ast.unparse(knots)}` never falls" * bool(read(knots))
        helper = self._site.helper(numbers._interpolated, assumes=assumed)
        return f"{helper}({', '.join(self._tensor(each, call.dtype) for each in call.operands)})"

    def _alike(self, call: _Call) -> str:
        name, codes, options = call.name, call.codes, call.options
        if len(codes) > _SHARED_OPERANDS.get(name, 2):
            raise Decline(f"torch reads the last argument of `{ast.unparse(call.node)}` otherwise; pass it by keyword")
        is_listed = name in _STACKING and self._facts.always(call.operands[0], _holds_arrays)
        if not (is_listed or isinstance(call.operands[0], ast.List | ast.Tuple) or name in ("where", "einsum")):
            widened = call.dtype if name in ("mean", "std", "var", "prod", "sum", "clip") else None
            is_bytes = name in ("any", "all") and self._facts.dtype(call.operands[0]) == numpy.uint8
            # Of bytes, torch's `any` and `all` give bytes, and `~` of those is never 0.
            codes[0] = self._operand(call.operands[0], "torch.bool" if is_bytes else widened)
        # torch would wrap a number into a narrow array's dtype, and numpy does not.
        is_wrapping = name in ("clip", "isin", "searchsorted") and self._may_not_fit(call)
        if is_wrapping:
            wide = (self._tensor(x, "torch.int64") if self._is_array(x) else self._code(x) for x in call.operands)
            codes[:] = wide
        if name in ("std", "var"):
            options.setdefault("correction", "0")
        if name in _FLATTENING and len(codes) == 1 and "dim" not in options:
            call.codes = [f"{call.first}.flatten()", "0"]
        # numpy sums pairwise only along the last axis.
        axis = options.get("dim", codes[1] if len(codes) > 1 else "-1")
        is_running = name in _FLATTENING or (name in ("sum", "mean", "std", "var") and axis != "-1")
        is_running &= name in _FLATTENING or axis != str((self._facts.rank(call.operands[0]) or 0) - 1)
        if is_running and call.dtype in ("torch.float32", "torch.float16") and self._may_be_long(call.operands[0]):
            self.doubts.append(
                f"numpy rounds `{name}` at each step and torch does not, so the two drift apart over a long axis; "
                f"compute it in float64, or declare sizes of at most {_MOST_STEPS}"
            )
        if name == "cumprod" and call.dtype == "torch.float32":
            call.codes[0] = (
                f"{self._site.helper(numbers._sticking)}({call.codes[0]}, {options.get('dim') or call.codes[1]})"
            )
        if name == "argsort" and options.get("kind", "").strip("\"'") in ("stable", "mergesort"):
            options["stable"] = "True"
            del options["kind"]
        if name == "roll" and "dim" in options:
            options["dims"] = options.pop("dim")
        if name == "searchsorted" and self._is_array(call.operands[0]) and "float" in self._dtype(call.operands[0]):
            return f"{self._site.helper(numbers._sorted_places)}({codes[0]}, {call.rest})"
        is_widened = name == "einsum" and "int" in str(call.dtype) and call.dtype != "torch.int64"
        is_widened |= is_wrapping and name == "clip"
        return f"{call.spelled()}.to({call.dtype})" if is_widened else call.spelled()  # numpy's sum wraps around

    def _may_not_fit(self, call: _Call) -> bool:
        given = [*call.operands, *(each.value for each in call.node.keywords)]
        whole = [each for each in given if self._facts.is_a(each, int | numpy.integer)]
        dtypes = {self._dtype(each) for each in given if self._is_array(each)}
        is_narrow = all("int" in each for each in dtypes) and not any(self._facts.is_a(x, float) for x in given)
        return is_narrow and not all(self._fits(x, dtype) for x in whole for dtype in dtypes - {"torch.int64"})

    def _may_be_long(self, node: ast.expr) -> bool:
        highs = [high for _, high in self._site.dimension_names.values()]
        return self._facts.varies(node) and any(high is None or high > _MOST_STEPS for high in highs)


def _holds_arrays(value: Value) -> bool:
    return value.type in (list, tuple) and all(item.type is numpy.ndarray for item in value.items)


_FORMS: dict[str, Callable[[Calls, _Call], str | None]] = {
    **dict.fromkeys(_ALIKE, Calls._alike),
    **dict.fromkeys(_ELEMENTWISE, Calls._elementwise),
    **dict.fromkeys(_FACTORIES, Calls._made),
    **dict.fromkeys(_WINDOWS, Calls._window),
    **dict.fromkeys(("astype", "array", "asarray", "float32", "float64", "int32", "int64"), Calls._converted),
    **dict.fromkeys(("quantile", "percentile"), Calls._quantile),
    **dict.fromkeys(("setdiff1d", "intersect1d", "union1d"), Calls._of_sets),
    **dict.fromkeys(("cummax", "cummin"), Calls._running_extreme),
    "digitize": Calls._digitized,
    "insert": Calls._prepended,
    "delete": Calls._deleted,
    "arange": Calls._range,
    "flatten": Calls._flat_copy,
    "copy": Calls._copied,
    "linspace": Calls._linspace,
    "transpose": Calls._transposed,
    "meshgrid": Calls._meshgrid,
    "dot": Calls._dot,
    "flip": Calls._flipped,
    "median": Calls._median,
    "unique": Calls._unique,
    "norm": Calls._norm,
    "append": Calls._appended,
    "pad": Calls._padded,
    "bincount": Calls._counted,
    "convolve": Calls._convolved,
    "interp": Calls._interpolated,
    "sort": lambda _, call: f"{call.first}.sort({call.rest}).values",
    "ptp": lambda calls, call: f"{calls._site.helper(numbers._peak_to_peak)}({call.codes[0]}, {call.rest})",
    "flatnonzero": lambda _, call: f"{call.first}.flatten().nonzero()[:, 0]",
    "nonzero": lambda _, call: f"{call.first}.nonzero(as_tuple=True)",
}
"""By numpy's name, or else by torch's. A form returns None for arguments that it does not know."""
