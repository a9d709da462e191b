"""Evaluates a call on a loop's numbers for all iterations at once."""

from __future__ import annotations

import ast
import math
from typing import TYPE_CHECKING

import torch

from autofix.analysis.names import bound
from autofix.patterns.integers.digits import rounds_through_float
from autofix.patterns.integers.functions import is_integer_arithmetic
from autofix.patterns.integers.precision import round_trip
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

if TYPE_CHECKING:
    from autofix.patterns.ragged.vectorise import Vectoriser

_ELEMENTWISE = {
    "long", "int", "float", "double", "abs", "ceil", "floor", "round", "clamp", "clamp_min", "clamp_max", "to", "cpu",
    "detach", "clone", "div", "remainder",
}  # fmt: skip
_PAIRING = ("div", "remainder", "clamp", "clamp_min", "clamp_max")
_OPERAND_NAMES = ("input", "other", "min", "max")
_ROUNDINGS = (math.ceil, math.floor, math.trunc, round)


def is_cut_short(site: Site, node: ast.expr) -> bool:
    """Tell whether it is, or is in, a generator that `any` or `all` may leave before its end."""
    for items in (each for each in site.ancestors(node) if isinstance(each, ast.GeneratorExp)):
        names = bound(parent.targets) if isinstance(parent := site.parents[items], ast.Assign) else []
        uses = [items, *(use for name in names for use in site.reads_of(name))]
        if any(site.calls(site.parents[use], any, all) for use in uses):
            return True
    return False


class NumberCalls:
    def __init__(self, site: Site, numbers: Vectoriser) -> None:
        self._site, self._facts, self._numbers = site, site.facts, numbers

    def code(self, call: ast.Call) -> str:
        site, facts = self._site, self._facts
        paired = self._paired_operands(call)
        operands = [paired.get(each) or self._numbers.code(each) for each in call.args]
        keywords = [f"{each.arg}={paired.get(each.value) or self._numbers.code(each.value)}" for each in call.keywords]
        if isinstance(call.func, ast.Attribute) and self._numbers.is_vector(call.func):
            owner, method = call.func.value, call.func.attr
            if method == "item":
                cast = "long" if facts.is_integral(owner) else "double"
                return (
                    self._numbers.code(owner)
                    if facts.dtype(owner) == torch.long
                    else f"{atom(self._numbers.code(owner))}.{cast}()"
                )
            if method in _ELEMENTWISE:
                return (
                    f"{atom(paired.get(owner) or self._numbers.code(owner))}.{method}({', '.join(operands + keywords)})"
                )
        function = site.resolve(call.func)
        first = atom(operands[0]) if operands else ""
        if len(operands) == 1 and not keywords:
            if function in (int, *_ROUNDINGS) and self._numbers.is_flag(call.args[0]):
                return f"({first} * 1)"
            if function is int:
                is_long = facts.dtype(call.args[0]) == torch.long or facts.is_a(call.args[0], int)
                return (
                    operands[0]
                    if is_long and self._numbers.is_whole(call.args[0])
                    else self._numbers.integers.whole(call, first)
                )
            if function in (float, abs):
                return f"{first}.{'double' if function is float else 'abs'}()"
            if rounds_through_float(site, call):
                return f"{first}.double().long()"
            if function in _ROUNDINGS:
                is_whole = self._numbers.is_whole(call.args[0])
                return operands[0] if is_whole else self._numbers.integers.whole(call, f"{first}.{function.__name__}()")
            if getattr(function, "__module__", "") == "math" and hasattr(torch.Tensor, function.__name__):
                if reason := round_trip(site, call):
                    raise Decline(reason)
                return f"{first}.double().{function.__name__}()"
        if function in (min, max) and len(operands) > 1 and not keywords:
            self._numbers.require_digits(call, call.args)
            return self._extreme(call.args, function is min)
        is_torchs = getattr(function, "__name__", "") in _ELEMENTWISE and not hasattr(function, "__code__")
        is_arithmetic = is_torchs or is_integer_arithmetic(facts.resolve(call.func))
        if (
            is_arithmetic
            and not self._numbers.is_vector(call.func)
            and (facts.is_number(call) or facts.rank(call) == 0)
        ):
            if not is_torchs and not self._numbers.integers.suits_tensors(call, is_cut_short(site, call)):
                raise Decline(f"on a tensor, `{ast.unparse(call)}` may pass int64, or divide by 0 where it was skipped")
            return f"{site.code(call.func)}({', '.join(operands + keywords)})"
        raise Decline(f"`{ast.unparse(call)}` is not arithmetic on one number in each iteration")

    def _paired_operands(self, call: ast.Call) -> dict[ast.expr, str]:
        """Return the operands of `div`, `clamp` or their kin, promoted and guarded as those of an operator are."""
        name = getattr(call.func, "attr", "")
        is_method = isinstance(call.func, ast.Attribute) and self._numbers.is_vector(call.func)
        if name not in _PAIRING or not (is_method or self._site.calls(call, getattr(torch, name))):
            return {}
        options = {each.arg: each.value for each in call.keywords}
        given = [call.func.value] * is_method + [*call.args, *(options[x] for x in _OPERAND_NAMES if x in options)]  # type: ignore[attr-defined]
        nodes = [each for each in given if ast.unparse(each) != "None"]
        is_rounded = name == "remainder" or ast.unparse(options.get("rounding_mode", ast.Constant(None))) != "None"
        codes = self._numbers.promoted(*nodes, divides=name == "div" and not is_rounded)
        if is_rounded and not any(map(self._numbers.is_float, nodes)):
            codes[-1] = self._numbers.guarded(nodes[-1], code=codes[-1])
        return dict(zip(nodes, codes))

    def _extreme(self, operands: list[ast.expr], is_min: bool) -> str:
        codes = dict(zip(operands, self._numbers.promoted(*operands, chooses=True)))
        if not all(map(self._numbers.is_whole, operands)) and not all(
            isinstance(each, ast.Constant) for each in operands[1:]
        ):
            best, *others = codes.values()
            for other in others:  # as in Python, NaN wins only if it comes first
                best = f"torch.where({atom(other)} {'<' if is_min else '>'} {atom(best)}, {other}, {best})"
            return best
        vector, *others = (codes[each] for each in sorted(operands, key=lambda each: not self._numbers.is_vector(each)))
        return atom(vector) + "".join(f".clamp({'max' if is_min else 'min'}={other})" for other in others)
