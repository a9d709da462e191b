from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autofix.analysis.names import same
from autofix.patterns.forms import mixed_forms, shared_option
from autofix.patterns.integers.digits import (
    is_divided_by,
    is_float_scale,
    may_pass_int64,
    rounded_option,
    rounds_through_float,
    shows_saturation,
)
from autofix.patterns.integers.magnitudes import INT64_BITS, bits
from autofix.patterns.integers.precision import mixed_precision, round_trip
from autofix.patterns.integers.signs import definition, is_never_negative
from autofix.patterns.order import is_repeatable
from autofix.patterns.ragged.runtime import _saturated
from autofix.patterns.ranks import runtime as ranks
from autofix.patterns.sizes import runtime, runtime_arithmetic
from autofix.patterns.sizes.tensor_quotients import integer_quotient
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Pattern
from autofix.rewrite.site import Site, atom

_SYMBOLIC_TYPES = {int: "torch.SymInt", float: "torch.SymFloat"}
_SETTLED = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Add, ast.Sub, ast.Mult)


class PythonNumbers(Pattern):
    """`int`, `float`, `len`, `min`, `max`, `divmod` and `math` on sizes and tensor values get their symbolic forms.

    Python's own versions need a concrete number, which pins a size to the example's or stops export.
    A traced bool in arithmetic becomes a tensor, as in `mask & (step < 8)`, or else 1 or 0.
    `isinstance(size, int)` learns to accept a traced size. A `max` or `min` of sizes that a test reads is computed from
    their distance, if decomposing would otherwise keep only the example's side of it. A `torch.div` of integers
    that is only used as a size stays an integer. `//` of a float from a tensor is computed from the exact remainder.
    What export would settle by algebra, such as the NaN test `v != v` or `0 * v`, is computed with a tensor.
    `type(x)` of a traced tensor gives `Tensor` or `Parameter`, as in eager mode.
    A power of 2 that meets a float at once, as in `0.01 * 2**tries`, is computed in float64, so it may pass int64.

    Why it is right: each form has Python's meaning. `int` truncates towards zero, division stays in float64, and `min`
    and `max` pass over a NaN that does not come first. A float past int64 stays exact, or gives the nearest int64 where
    later code cannot tell. If `min` or `max` makes a float of an integer whose digits matter, or chooses between a
    tensor and a number on the way to an integer that their precision may decide, the verdict is `inconclusive`.
    So it is if the operands differ in shape or dtype, and later code could tell which one was chosen; or if one is a
    tensor that is later written in place, since Python returns that very tensor. The same holds if one function of
    `math` is applied to another's result and then truncated, as in `int(math.exp(math.lgamma(n)))`.
    """

    name = "python-numbers"
    rank = 150
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                longest = int(lengths.max())
                return x[:, :longest].sum(1) / float(len(x))
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x, shift):
                whole, rest = divmod(x.shape[0], 3)
                if isinstance(whole, int):
                    x = x * whole + rest
                return x / math.sqrt(x.shape[0]) + int(shift * 3) + math.log(x.shape[0])
            """,
            "torch.randn(5, 4), torch.tensor(-0.7)",
            "({0: n}, None)",
        ),
        Example(
            """
            def forward(self, x):
                return x / math.sqrt(int(x.shape[1])) * len(self.linear.weight)
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            longest = lengths.max().long().item()
            return x[:, :longest].sum(1) / torch.sym_float(x.shape[0])
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if site.obstacle.is_restated and site.is_innermost:
            yield from _without_extremes(site)
        if site.obstacle.operator == "sym_float":
            yield from _exact_quotients(site)
        if site.obstacle.cause is Cause.DIVERGES and site.is_innermost:
            yield from _computed_as_tensor(site)
            yield from _with_eager_type(site)
        replacements: dict[ast.expr, str] = {}
        quotients: list[ast.Call] = []
        for call in sorted(site.everywhere(ast.Call), key=lambda node: len(ast.dump(node))):
            if code := integer_quotient(site, call, replacements):
                quotients.append(call)
            if code := code or _symbolic_form(site, call, replacements):
                replacements[call] = code
        for test in site.everywhere(ast.Compare):
            replacements |= _widened_type_comparison(site, test)
        replacements |= dict(_flags_in_arithmetic(site, replacements))
        # Python's result is a float if the exponent is negative, so export asks.
        match site.node:
            case ast.BinOp(_, ast.Pow() | ast.LShift()) if site.facts.is_a(site.node, int):
                replacements[site.node] = _power(site, site.node, replacements)
        # A type test that went the wrong way, or a size in a tensor, may be the cause of any blocker after it.
        blocked = [node for node in replacements if replacements[node].startswith(("isinstance", "not isinstance"))]
        blocked += [node for node in quotients if site.facts.varies(node.args[0])]
        blocked += [
            node for node in replacements if site.is_innermost and (node is site.node or site.frame.covers(node))
        ]
        if not blocked:
            return
        edit = site.edit(f"`{ast.unparse(blocked[-1])}` no longer needs a concrete number")
        for node, code in replacements.items():
            edit.replace(node, code)
            if site.calls(node, min, max):
                risks = rounded_option, mixed_precision, mixed_forms, shared_option
                edit.doubts += filter(None, (each(site, node, node.args) for each in risks))
        edit.doubts += filter(None, (round_trip(site, node) for node in site.everywhere(ast.expr)))
        yield edit


def _flags_in_arithmetic(site: Site, inner: dict[ast.expr, str]) -> Iterator[tuple[ast.expr, str]]:
    """Yield the blocked operation's Python bool with its new code, as in `mask & (step < 8)` or `count + (v > 0)`."""
    for node in (*site.nearby(ast.BinOp), site.statement) if site.frame.column is None else [site.node]:
        if not isinstance(node, ast.BinOp | ast.AugAssign):
            continue
        left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
        for flag, other in (pair for pair in ((left, right), (right, left)) if site.facts.is_a(pair[0], bool)):
            uses = [
                other,
                *(x for x in site.everywhere(type(other)) if same(x, other) and not site.facts.values(other)),
            ]
            if any(map(site.facts.is_tensor, uses)):
                yield flag, f"torch.scalar_tensor({site.code(flag, inner)}, dtype=torch.bool)"
            elif isinstance(node.op, ast.Add | ast.Sub | ast.Mult) and any(map(site.facts.is_number, uses)):
                yield flag, f"torch.sym_ite({site.code(flag, inner)}, 1, 0)"


def _power(site: Site, node: ast.BinOp, inner: dict[ast.expr, str]) -> str:
    left, exponent = site.code(node.left, inner), site.code(node.right, inner)
    if is_float_scale(site, node):
        return f"{site.helper(runtime_arithmetic._float_scale)}({exponent})"
    is_shift = isinstance(node.op, ast.LShift)
    base = "2" if is_shift else left
    needed = [] if base == "2" and _is_width_of_a_size(site, node.right) else ["stays within int64"]
    # Python itself raises on a negative shift.
    if not is_shift and not is_never_negative(site, node.right, lambda x: definition(site, x)):
        needed.append("has no negative exponent")
    helper = site.helper(runtime._power, assumes=f"`{ast.unparse(node)}` {' and '.join(needed)}" if needed else "")
    return f"({atom(left)} * {helper}(2, {exponent}))" if is_shift else f"{helper}({base}, {exponent})"


def _is_width_of_a_size(site: Site, exponent: ast.expr) -> bool:
    match definition(site, exponent):
        case ast.Call(ast.Attribute(size, "bit_length")):
            return bits(site, size) < INT64_BITS
        case ast.Call(_, [size]) as call if site.calls_helper(call, runtime._bit_length.__name__):
            return bits(site, size) < INT64_BITS
    return False


def _computed_as_tensor(site: Site) -> Iterator[Edit]:
    """Respell what export settles as if a tensor's float could not be NaN, such as `v != v` or `0 * v`."""
    match node := site.node:
        case ast.Compare(left, [op], [right]) | ast.BinOp(left, op, right) if isinstance(op, _SETTLED):
            floats = [x for x in (left, right) if site.facts.is_a(x, float) and not site.facts.is_static(x)]
            if floats and site.facts.is_a(node, bool | float):
                tensor = f"torch.scalar_tensor({site.code(floats[0])}, dtype=torch.float64)"
                edit = site.edit(f"`{ast.unparse(node)}` is computed with a tensor, which may be NaN")
                yield edit.replace(node, f"({site.code(node, {floats[0]: tensor})}).item()")


def _with_eager_type(site: Site) -> Iterator[Edit]:
    match site.node:
        case ast.Call(ast.Name("type"), [subject]) | ast.Attribute(subject, "__class__"):
            if any(value.is_tensor for value in site.facts.values(subject)):
                edit = site.edit(f"`{ast.unparse(site.node)}` gives the class that it does in eager mode")
                yield edit.replace(site.node, f"{site.helper(runtime_arithmetic._eager_type)}({site.code(subject)})")


def _exact_quotients(site: Site) -> Iterator[Edit]:
    """Respell `//` of floats from the data, for which export floors a quotient that is already rounded."""
    new: dict[ast.AST, str] = {}
    for node in sorted(site.everywhere(ast.BinOp), key=lambda node: len(ast.dump(node))):
        if isinstance(node.op, ast.FloorDiv) and site.facts.is_a(node, float) and site.facts.follows_data(node):
            operands = ", ".join(site.code(each, new) for each in (node.left, node.right))
            new[node] = f"{site.helper(runtime_arithmetic._float_quotient)}({operands})"
    if any(map(site.frame.covers, new)):
        yield site.edit(f"`{ast.unparse(next(iter(new)))}` is computed from the exact remainder").replace_all(new)


def _without_extremes(site: Site) -> Iterator[Edit]:
    """Respell `max` and `min` of two sizes ahead of a test, whose guard would keep only the example's side of them."""
    earlier = (call for call in site.everywhere(ast.Call) if call.lineno <= (site.statement.end_lineno or 0))
    calls = [
        call
        for call in earlier
        if site.calls(call, max, min) and len(call.args) == 2 and not call.keywords
        if site.facts.is_a(call, int) and not site.facts.is_static(call)
    ]
    if calls and site.obstacle.cause is Cause.SIZE_GUARD:
        edit = site.edit(f"`{ast.unparse(calls[0])}` is computed from the distance of its operands")
        for call in calls:
            edit.replace(call.func, site.helper(runtime_arithmetic._by_distance))
            edit.insert_at(call.args[0], f"{site.code(call.func)}, ")
        yield edit


def _symbolic_form(site: Site, call: ast.Call, inner: dict[ast.expr, str]) -> str | None:
    facts = site.facts
    match call:
        case ast.Call(ast.Attribute(owner, "bit_length"), []) if facts.is_a(owner, int) and not facts.is_static(owner):
            return f"{site.helper(runtime._bit_length)}({site.code(owner, inner)})"
        case ast.Call(ast.Attribute(owner, "numel"), []) if facts.is_a(owner, torch.Size) and facts.varies(call):
            return f"{site.helper(ranks._count)}({site.code(owner, inner)})"
    if not call.args or call.keywords or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    function, first = site.resolve(call.func), call.args[0]
    codes = [site.code(each, inner) for each in call.args]
    if function is len:
        return f"{atom(codes[0])}.shape[0]" if facts.is_tensor(first) and _length_is_dynamic(site, call) else None
    if function is isinstance:
        may_be_traced = _may_be_size(site, first) or (call is site.node and facts.is_number(first))
        return _widened_type_test(site, call, codes[0]) if facts.values(first) and may_be_traced else None
    # A loop operator traces its counter, even if that took the same values in every run.
    is_blamed = call is site.node and site.obstacle.cause is Cause.DIVERGES
    if not callable(function) or (all(map(facts.is_static, call.args)) and not is_blamed):
        return None
    if not all(facts.is_tensor(each) or facts.is_number(each) for each in call.args):
        return None
    is_math = getattr(function, "__module__", "") == "math"
    if is_math and not site.frame.within(call) and any(isinstance(x, ast.ListComp) for x in site.ancestors(call)):
        return None  # as it is, it can be computed for all iterations at once
    form = next((form for known, form in _FORMS.items() if known is function), _math if is_math else None)
    return form and form(_Call(site, call, function.__name__, codes))


@dataclass(frozen=True)
class _Call:
    site: Site
    node: ast.Call
    name: str
    codes: list[str]

    @property
    def first(self) -> ast.expr:
        return self.node.args[0]

    @property
    def tensor(self) -> str | None:
        """The first argument's code, if it is a tensor."""
        return atom(self.codes[0]) if self.site.facts.is_tensor(self.first) else None

    @property
    def number(self) -> str:
        return f"{self.tensor}.item()" if self.tensor else self.codes[0]


def _int(call: _Call) -> str | None:
    if len(call.codes) > 1:
        return None
    if call.tensor:
        return _whole(call, call.tensor)
    if call.site.facts.is_a(call.first, bool):
        return f"torch.sym_ite({call.number}, 1, 0)"
    # Under export an observed int may be a float in another configuration; sym_int suits both.
    return f"torch.sym_int({call.number})"


def _float(call: _Call) -> str:
    if call.tensor:
        return f"{call.tensor}.double().item()" if call.site.facts.is_integral(call.first) else call.number
    return f"torch.sym_float({call.number})"


def _bool(call: _Call) -> str | None:
    if _is_tested(call.site, call.node) or call.site.facts.is_a(call.first, bool):
        return None
    return f"{call.tensor}.bool().item()" if call.tensor else f"({call.number} != 0)"


def _rounded(call: _Call) -> str | None:
    if not call.tensor or len(call.codes) > 1:
        return None
    if call.site.facts.is_integral(call.first):
        return f"{call.tensor}{'.double().long()' * rounds_through_float(call.site, call.node)}.item()"
    return _whole(call, f"{call.tensor}.{call.name}()")


def _whole(call: _Call, tensor: str) -> str:
    """Return the tensor's value as an integer. `long()` alone turns a large float into the lowest int64."""
    site = call.site
    if not may_pass_int64(site, call.first, call.node):
        return f"{tensor}.long().item()"
    if shows_saturation(site, call.node):
        return f"torch.sym_int({tensor}.double().item())"
    return f"{site.helper(_saturated)}({tensor}).item()"


def _divmod(call: _Call) -> str | None:
    if not all(is_repeatable(call.site, each) for each in call.node.args):
        return None
    return "({0} // {1}, {0} % {1})".format(*map(atom, call.codes))


def _log(call: _Call) -> str | None:
    if call.tensor or len(call.codes) == 1:
        return _math(call)
    logs = [f"torch.scalar_tensor({code}, dtype=torch.float64).log()" for code in call.codes]
    return f"({logs[0]} / {logs[1]}).item()"


def _math(call: _Call) -> str | None:
    # `math.prod` multiplies a tensor's rows, and gives a tensor.
    if len(call.codes) > 1 or not hasattr(torch, call.name) or call.name == "prod":
        return None
    tensor = f"{call.tensor}.double()" if call.tensor else f"torch.scalar_tensor({call.number}, dtype=torch.float64)"
    return f"{tensor}.{call.name}().item()"


_FORMS: dict[Any, Callable[[_Call], str | None]] = {
    int: _int,
    float: _float,
    bool: _bool,
    divmod: _divmod,
    **dict.fromkeys((min, max), lambda call: _extreme(call) if len(call.codes) > 1 else None),
    **dict.fromkeys((math.ceil, math.floor, math.trunc, round), _rounded),
    math.pow: lambda call: None if call.tensor else f"torch.sym_float({call.number}) ** {atom(call.codes[1])}",
    math.log: _log,
    math.isqrt: lambda call: f"{call.site.helper(runtime_arithmetic._isqrt)}({call.number})",
}


def _length_is_dynamic(site: Site, call: ast.Call) -> bool:
    return site.facts.varies(call) or site.frame.covers(call)


def _may_be_size(site: Site, node: ast.expr) -> bool:
    return site.facts.varies(node, lambda value: value.plain if value.is_number else None)


def _is_tested(site: Site, node: ast.expr) -> bool:
    return getattr(site.parents[node], "test", None) is node


def _widened_type_test(site: Site, call: ast.Call, subject: str) -> str | None:
    kinds = call.args[1]
    listed = kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]
    named = {
        site.resolve(node) for each in listed for node in ast.walk(each) if isinstance(node, ast.Name | ast.Attribute)
    }
    added = [name for kind, name in _SYMBOLIC_TYPES.items() if kind in named]
    if not added or torch.SymInt in named:
        return None
    return f"isinstance({subject}, ({', '.join([*map(site.code, listed), *added])}))"


def _widened_type_comparison(site: Site, test: ast.Compare) -> dict[ast.expr, str]:
    """`type(size) is int`."""
    match test:
        case ast.Compare(ast.Call(_, [subject]) as call, [op], [kind]) if (
            site.calls(call, type) and site.resolve(kind) is int
        ):
            if _may_be_size(site, subject) and not any(value.type is bool for value in site.facts.values(subject)):
                negation = "not " * isinstance(op, ast.IsNot | ast.NotEq)
                return {test: f"{negation}isinstance({site.code(subject)}, (int, torch.SymInt))"}
    return {}


def _extreme(call: _Call) -> str:
    site, facts, codes, name = call.site, call.site.facts, call.codes, call.name
    tensors = [facts.is_tensor(each) for each in call.node.args]
    is_finite = all(
        facts.is_integral(each) or (facts.is_number(each) and not facts.follows_data(each)) for each in call.node.args
    )
    is_positive = name == "max" and any(facts.is_static(x) and (facts.constant(x) or 0) > 0 for x in call.node.args)
    stays_tensor = not all(tensors) and not is_positive and is_divided_by(site, call.node)
    if not is_finite or (any(tensors) and (stays_tensor or not all(map(facts.is_integral, call.node.args)))):
        return f"{site.helper(runtime._extreme)}({name}, {', '.join(codes)})"
    function = f"torch.{name}imum" if all(tensors) else f"torch.sym_{name}"
    if not all(tensors):
        codes = [f"{atom(code)}.item()" if is_tensor else code for code, is_tensor in zip(codes, tensors)]
    code = codes[0]
    for other in codes[1:]:
        code = f"{function}({code}, {other})"
    return code
