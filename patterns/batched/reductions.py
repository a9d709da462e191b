"""Reduces each iteration's rows of a packed tensor."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace

from autofix.analysis.names import argument
from autofix.patterns.batched import runtime
from autofix.patterns.batched.program import Batched, Level, Program, moved
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

_NAMES = ("sum", "mean", "amax", "amin", "max", "min", "softmax", "log_softmax", "logsumexp", "var", "std")
_SOFT = ("softmax", "log_softmax")
_OPTIONS = {"input", "dim", "axis", "keepdim", "keepdims", "unbiased", "correction"}


@dataclass(frozen=True)
class Reduction:
    name: str
    operand: ast.expr
    axes: tuple[int, ...]
    keeps_axes: bool = False
    correction: str = "1"


def reduction_of(site: Site, node: ast.expr, evaluate: Callable[[ast.expr], Batched]) -> Reduction | None:
    match node:
        case ast.Attribute(inner, "values") | ast.Subscript(inner, ast.Constant(0)):
            call = site.operation(inner, "max", "min")
        case ast.Call(_, arguments, keywords) if (name := getattr(site.resolve(node.func), "__name__", "")) in _SOFT:
            is_torchs = getattr(site.resolve(node.func), "__module__", "").startswith("torch")
            call = ast.Call(ast.Name(name), arguments, keywords) if is_torchs else None
        case _:
            call = site.operation(node, *_NAMES) if site.facts.is_tensor(node) else None
    if call is None or not call.args or not (rank := site.facts.rank(call.args[0])):
        return None
    name, dim = ast.unparse(call.func), argument(call, 1, "dim", "axis")
    is_spread, keep = name in ("var", "std"), argument(call, 2, "keepdim", "keepdims")
    if {each.arg for each in call.keywords} - _OPTIONS or len(call.args) > (2 if is_spread or name in _SOFT else 3):
        return None
    try:
        axes = range(rank) if dim is None else ast.literal_eval(dim)
        keeps_axes = keep is not None and ast.literal_eval(keep)
    except ValueError:
        return None
    if isinstance(axes, bool) or (name in _SOFT and dim is None):
        return None
    unbiased, given = argument(call, 9, "unbiased"), argument(call, 9, "correction")
    correction = "1"
    if option := unbiased or given:
        if (value := evaluate(option)).level is not Level.SAME:
            return None
        correction = f"int({value.code})" if unbiased else value.code
    axes = tuple(axis % rank for axis in ([axes] if isinstance(axes, int) else axes))
    name = {"max": "amax", "min": "amin"}.get(name, name)
    return Reduction(name, call.args[0], axes, keeps_axes, correction)


def reduced(program: Program, reduction: Reduction, packed: Batched) -> Batched:
    site, name = program.site, reduction.name
    if not site.facts.always(reduction.operand, lambda value: value.dtype.is_floating_point):
        raise Decline(f"`{name}` over the rows takes something other than floats")
    others, rows = [axis for axis in reduction.axes if axis != packed.axis], packed.code
    if others and name in (*_SOFT, "var", "std"):
        raise Decline(f"`{name}` runs over the rows and another axis")
    rows = f"{atom(rows)}.{name}({tuple(others)}, keepdim=True)" if others else rows
    rows = moved(f"-{atom(rows)}" if name == "amin" else rows, packed.axis, 0)
    segments = f"{packed.segments.owners}, {packed.segments.lengths}"
    if name == "softmax":
        code = f"{site.helper(runtime._segment_softmax, 'amax')}({rows}, {segments})"
        return replace(packed, code=program.bind(moved(code, 0, packed.axis), "weights"))
    if name == "log_softmax":
        code = f"{site.helper(runtime._segment_log_softmax, 'amax')}({rows}, {segments})"
        return packed.segments.holding(program.bind(code, "log_weights"), packed.axis)
    if name == "logsumexp":
        code = f"{site.helper(runtime._segment_logsumexp, 'amax')}({rows}, {segments})"
    elif name in ("var", "std"):
        code = f"{site.helper(runtime._segment_variance, 'mean', 'amax')}({rows}, {segments}, {reduction.correction})"
        code += ".sqrt()" if name == "std" else ""
    else:
        kind = "amax" if name == "amin" else name
        code = f'{"-" if name == "amin" else ""}{site.helper(runtime._per_segment, kind)}("{kind}", {rows}, {segments})'
    code = program.bind(code, f"{name}_of_each")
    if reduction.keeps_axes:
        return Batched(f"{atom(code)}.unsqueeze({packed.axis + 1})", Level.EACH)
    gone = tuple(axis + (axis < packed.axis) for axis in others)
    return Batched(f"{atom(code)}.squeeze({gone})" if gone else code, Level.EACH)
