"""The operators that some back end lacks, each with the form that takes its place."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import linalg, special
from torch.nn import functional

from autofix.analysis.names import argument
from autofix.patterns.backends import runtime
from autofix.patterns.backends import runtime_layers as layers
from autofix.patterns.backends import runtime_linalg as systems
from autofix.patterns.backends import runtime_order as order
from autofix.patterns.backends import runtime_pointwise as pointwise
from autofix.patterns.backends import runtime_spectra as spectra
from autofix.patterns.operators import runtime as operators
from autofix.rewrite.site import Site

_PAIRS = "compares each value with each entry"


@dataclass(frozen=True)
class Row:
    """A call of one of the `callees`, or of the tensor's method with the same name, becomes a call of the `form`."""

    callees: tuple[Any, ...]
    form: Callable[..., Any]
    needs_it: Callable[[Site, ast.Call], Any] = lambda site, call: True
    """Takes the call with its tensor first."""
    takes_callee: bool = False
    """Whether the form serves several operators, and is given the one to stand for."""
    cost: str = ""
    """What makes the form slower, if it can take more than twice as long."""

    def code(self, site: Site, callee: Any, call: ast.Call, inner: Mapping[ast.AST, str]) -> str:
        operands = [site.code(each, inner) for each in call.args]
        operands += [
            f"{each.arg}=" * bool(each.arg) + "**" * (not each.arg) + site.code(each.value, inner)
            for each in call.keywords
        ]
        if self.takes_callee:
            name = callee.__name__
            operands.insert(
                0, f"torch.{name}" if getattr(torch, name, None) is callee else f"torch.nn.functional.{name}"
            )
        form = site.helper(self.form)
        if ast.unparse(call.func).endswith("_"):
            form, operands = site.helper(layers._in_place), [form, *operands]
        return f"{form}({', '.join(operands)})"


def _given(position: int, name: str, holds: Callable[[Site, Any], Any] = lambda *_: True) -> Callable[..., Any]:
    return lambda site, call: (node := argument(call, position, name)) is not None and holds(site, node)


def _is_real(site: Site, call: ast.Call) -> bool:
    return not any(
        value.is_tensor and value.dtype.is_complex for each in call.args for value in site.facts.values(each)
    )


def _is_blocked(site: Site, call: ast.Call) -> bool:
    return site.obstacle.operator == ast.unparse(call.func)


def _has_float32_result(site: Site, call: ast.Call) -> bool:
    is_counting = ast.unparse(call.func) == "cumsum" and site.facts.is_integral(call.args[0])
    return not is_counting and not argument(call, 99, "dtype") and site.facts.dtype(call.args[0]) != torch.float64


def _is_rejected_sort(site: Site, call: ast.Call) -> bool:
    return "sort" in site.obstacle.operator or argument(call, 99, "stable") is not None


_has_dynamic_groups = _given(6, "groups", lambda site, node: not site.facts.is_static(node))

ROWS = (
    Row((torch.searchsorted,), runtime._searchsorted, cost=_PAIRS),
    Row((torch.bucketize,), runtime._bucketize, cost=_PAIRS),
    Row((torch.argsort,), runtime._stable_argsort, _is_rejected_sort, cost=_PAIRS),
    Row((torch.sort,), runtime._stable_sort, _is_rejected_sort, cost=_PAIRS),
    Row(
        (torch.repeat_interleave,),
        runtime._repeat_each,
        _given(1, "repeats", lambda site, node: site.facts.is_tensor(node)),
        cost=_PAIRS,
    ),
    Row((torch.masked_select,), runtime._masked_select),
    Row((torch.cdist,), operators._cdist),
    Row((torch.pdist,), runtime._pdist),
    Row((torch.kthvalue,), order._kthvalue, cost="sorts"),
    Row((torch.median, torch.nanmedian), order._median, takes_callee=True, cost="sorts"),
    Row((torch.mode,), order._mode, lambda site, call: site.facts.is_integral(call.args[0]), cost=_PAIRS),
    Row((torch.cumprod,), order._cumprod, _is_real, cost="takes several passes"),
    Row((torch.cummax, torch.cummin), order._running_extreme, takes_callee=True, cost="takes several passes"),
    Row((torch.unique_consecutive,), order._unique_consecutive, lambda site, call: not argument(call, 3, "dim")),
    Row((torch.bincount,), order._bincount),
    Row((linalg.inv, torch.inverse), systems._inverse, _is_real),
    Row((linalg.solve,), systems._solve, _is_real),
    Row((linalg.slogdet, torch.slogdet), systems._slogdet, _is_real),
    Row((linalg.cholesky,), systems._cholesky, _is_real),
    Row((linalg.solve_triangular,), systems._solve_triangular, _is_real),
    Row((torch.cholesky_solve,), systems._cholesky_solve, _is_real),
    Row((torch.cholesky_inverse,), systems._cholesky_inverse, _is_real),
    Row((torch.roll,), operators._roll, lambda site, call: site.obstacle.operator == "roll" and _is_real(site, call)),
    Row((torch.fft.fftshift,), spectra._fftshift, lambda site, call: site.obstacle.operator == "roll"),
    Row((torch.fft.ifftshift,), spectra._ifftshift, lambda site, call: site.obstacle.operator == "roll"),
    Row((torch.istft,), spectra._istft),
    Row(
        (torch.conv1d, torch.conv2d, torch.conv3d),
        layers._grouped_conv,
        _has_dynamic_groups,
        True,
        "copies its windows",
    ),
    Row(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        layers._grouped_deconv,
        _has_dynamic_groups,
        takes_callee=True,
        cost="copies its windows",
    ),
    Row(
        (functional.avg_pool2d, functional.avg_pool3d),
        layers._average_pool,
        lambda site, call: argument(call, 6, "divisor_override") and not argument(call, 4, "ceil_mode"),
        takes_callee=True,
    ),
    Row((functional.cross_entropy,), layers._cross_entropy, _given(99, "label_smoothing")),
    Row((torch.scatter_reduce, torch.Tensor.scatter_reduce_), layers._scatter_reduce),
    Row((torch.index_reduce, torch.Tensor.index_reduce_), layers._index_reduce),
    Row((torch.sigmoid, special.expit), pointwise._sigmoid, lambda site, call: site.obstacle.operator == "sigmoid"),
    Row((torch.log2, torch.log10), pointwise._logarithm, _is_blocked, takes_callee=True),
    Row(
        (torch.log, torch.cumsum),
        pointwise._through_float64,
        lambda site, call: _is_blocked(site, call) and _has_float32_result(site, call),
        takes_callee=True,
    ),
    Row((torch.hypot,), pointwise._hypot),
    Row((torch.signbit,), pointwise._signbit),
    Row((torch.copysign,), pointwise._copysign),
    Row((torch.fmax, torch.fmin), pointwise._extreme_number, takes_callee=True),
    Row((torch.lgamma, special.gammaln), pointwise._lgamma),
    Row((torch.digamma, special.digamma, special.psi), pointwise._digamma),
)


def rows_for(site: Site, node: ast.Call) -> Iterator[tuple[Row, Any, ast.Call]]:
    """Yield the row that this call needs, if any, with the callee and the call with its tensor first."""
    called = site.resolve(node.func)
    for row in ROWS:
        for callee in row.callees:
            name = callee.__name__
            call = ast.Call(ast.Name(name), node.args, node.keywords) if called is callee else None
            call = call or (site.operation(node, name) if hasattr(torch.Tensor, name) else None)
            if call and call.args and row.needs_it(site, call):
                yield row, callee, call
                return
