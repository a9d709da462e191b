"""Turns a Python test into one value that export can keep: a one-element tensor or a symbolic flag."""

from __future__ import annotations

import ast
import math
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from autofix.analysis.names import argument, assigned_values, loads, parameters, read, same
from autofix.analysis.purity import definition, first_effect
from autofix.patterns.branches import runtime
from autofix.patterns.branches.untaken import may_not_run_on, watched
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.failures import has_unbacked_size, python_failure
from autofix.patterns.order import is_repeatable
from autofix.patterns.regions.crossing import ANYTHING
from autofix.patterns.sizes import runtime as sizes
from autofix.rewrite.pattern import Cause, Decline, Kind
from autofix.rewrite.site import Site, atom

_OPERATORS: dict[type, str] = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_NEVER_RAISE = {
    "sum", "mean", "any", "all", "abs", "norm", "std", "var", "square", "pow", "sqrt", "exp", "isnan", "isinf",
    "isfinite", "numel", "size", "dim", "float", "double", "long", "bool", "int", "len", "sigmoid", "count_nonzero",
}  # fmt: skip
_NEED_ELEMENTS = {"max", "min", "amax", "amin", "argmax", "argmin", "item"}


@dataclass(frozen=True)
class Predicate:
    code: str
    is_tensor: bool
    if_settled: str = ""
    """Other code for it, which gives a Python bool where a setting decides. `torch.cond` then traces one branch."""

    def as_tensor(self) -> str:
        return self.code if self.is_tensor else f"torch.scalar_tensor({self.code}, dtype=torch.bool)"

    def as_flag(self) -> str:
        return f"{atom(self.code)}.item()" if self.is_tensor else self.code


class Predicates:
    def __init__(self, site: Site, replace: dict[ast.AST, str] | None = None, traced: Collection[str] = ()) -> None:
        """`traced` are variables that an operator will carry, even if every run gave them the same values."""
        self._site, self._facts, self._replace, self._traced = site, site.facts, replace or {}, {*traced}

    def _is_static(self, node: ast.expr) -> bool:
        match node:
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return True  # it may change between iterations, but no traced value is None only at times
        is_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
        is_carried = not self._traced.isdisjoint(read(node)) or _reads_an_operand(self._site, node)
        return self._facts.is_static(node) and (is_identity or not is_carried)

    def _code(self, node: ast.expr) -> str:
        return self._site.code(node, self._replace)

    def of(self, test: ast.expr, negate: bool = False) -> Predicate:
        site, facts = self._site, self._facts
        for operand in (each for each in self._repeated(test) if not is_repeatable(site, each)):
            raise Decline(f"`{ast.unparse(operand)}` has an effect, and would be evaluated more than once")
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self.of(operand, not negate)
            case ast.BoolOp(op, values):
                return self._joined(values, isinstance(op, ast.And), negate)
            case ast.BinOp(left, ast.BitXor(), right) if facts.is_a(left, bool) and facts.is_a(right, bool):
                sides = [all_of([self.of(left, flag), self.of(right, flag == negate)]) for flag in (False, True)]
                return _combined(sides, needs_all=False)
            case ast.Call(_, [operand]) if site.calls(test, bool):
                return self.of(operand, negate)
            case ast.Call(_, [operand]) if site.calls(test, any, all) and facts.is_tensor(operand):
                # Of bytes, torch's `any` and `all` give a byte, and `~` of that is never 0.
                flags = atom(self._code(operand)) + ".bool()" * (facts.dtype(operand) in (torch.uint8, None))
                return self._tensor(f"{flags}.{site.resolve(test.func).__name__}()", negate)
            case ast.Call(_, [operand]) if site.calls(test, any, all) and self._has_fixed_length(operand):
                if may_not_run_on(site, operand):
                    raise Decline(f"`{ast.unparse(test)}` stops at the item that decides it, and a later one may raise")
                code = (
                    f"{site.helper(runtime._any if site.calls(test, any) else runtime._all)}({self._listed(operand)})"
                )
                return Predicate(f"torch.sym_not({code})" if negate else code, False)
            case ast.Call(ast.Attribute(owner, "item"), []) if facts.is_tensor(owner):
                return self.of(owner, negate)
            case ast.Call(_, [_, _, *_]) if site.calls(test, torch.equal, torch.allclose):
                return self._tensor(self._likeness(test), negate)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                return self._membership(left, right, negate != isinstance(op, ast.NotIn))
            case ast.Compare(left, ops, rights) if not all(map(self.never_raises, rights[1:])):
                links = [ast.Compare(a, [op], [b]) for a, op, b in zip([left, *rights], ops, rights)]
                return self._joined([*links], True, negate)
            case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
                parts = [self._compared(a, op, b, negate) for a, op, b in zip([left, *rights], ops, rights)]
                return _combined(parts, not negate)
        return self._truth(test, negate)

    def _repeated(self, test: ast.expr) -> list[ast.expr]:
        """Return the operands that Python evaluates once, and the test's new form several times."""
        match test:
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                return [] if self._facts.is_tensor(right) else [left]
            case ast.Compare(_, _, rights):
                return rights[:-1]
            case ast.BinOp(left, ast.BitXor(), right) if all(self._facts.is_a(x, bool) for x in (left, right)):
                return [left, right]
        return []

    def _truth(self, test: ast.expr, negate: bool) -> Predicate:
        """Return the test of a value that is no comparison and no logical operator."""
        facts, code = self._facts, self._code(test)
        if facts.is_tensor(test) or (not facts.values(test) and self._looks_like_tensor(test)):
            is_flag = facts.dtype(test) == torch.bool or not (facts.values(test) or negate)  # it may be a byte
            return (
                self._tensor(code, negate) if is_flag else Predicate(f"{atom(code)} {'==' if negate else '!='} 0", True)
            )
        if facts.is_number(test) and not facts.is_a(test, bool):
            return Predicate(f"{atom(code)} {'==' if negate else '!='} 0", False)
        if any(value.is_tensor for value in facts.values(test)):
            return self._tensor(f"torch.as_tensor({code}).bool()", negate)
        if self._is_static(test):
            return Predicate(
                f"not {atom(code)}" if negate else code if facts.is_a(test, bool) else f"bool({code})", False
            )
        if facts.values(test) and not facts.is_a(test, bool):
            raise Decline(f"`{ast.unparse(test)}` is neither a tensor nor a number")
        bodies = (self._site.function.body, self._site.patches.function(self._site.outer_key).body)
        if negate and any(isinstance(x, ast.Constant) for body in bodies for x in assigned_values(body, code)):
            return Predicate(f"{code} == False", False)  # Dynamo cannot trace `sym_not` of a constant
        return Predicate(f"torch.sym_not({code})" if negate else code, False)

    def _likeness(self, call: ast.Call) -> str:
        """`allclose` broadcasts, and `equal` does not."""
        operands = [*map(self._code, call.args), *(f"{each.arg}={self._code(each.value)}" for each in call.keywords)]
        if self._site.calls(call, torch.equal):
            return f"{self._site.helper(sizes._equal)}({', '.join(operands)})"
        return f"torch.isclose({', '.join(operands)}).all()"

    def _has_fixed_length(self, node: ast.expr) -> bool:
        is_comprehension = isinstance(node, ast.GeneratorExp | ast.ListComp)
        sources = [each.iter for each in node.generators] if is_comprehension else [node]  # type: ignore[attr-defined]
        sources = [part for each in sources for part in (each.args if self._site.calls(each, zip) else [each])]
        return all(
            self._facts.is_a(each, list | tuple | range) and not self._facts.length_varies(each) for each in sources
        )

    def _listed(self, node: ast.expr) -> str:
        code = self._code(node)
        return f"[{code[1:-1]}]" if isinstance(node, ast.GeneratorExp) else code

    def _looks_like_tensor(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("any", "all")

    def _tensor(self, code: str, negate: bool) -> Predicate:
        return Predicate(f"~{atom(code)}" if negate else code, True)

    def _membership(self, left: ast.expr, right: ast.expr, negate: bool) -> Predicate:
        if self._facts.is_tensor(right):
            return self._tensor(f"({atom(self._code(right))} == {atom(self._code(left))}).any()", negate)
        if not isinstance(right, ast.Tuple | ast.List | ast.Set) and self._has_fixed_length(right):
            require_plain_lookup(self._site, right, "__contains__")
            item = self._site.fresh("item")
            flags = f"[{item} == {atom(self._code(left))} for {item} in {self._code(right)}]"
            code = f"{self._site.helper(runtime._any)}({flags})"
            return Predicate(f"torch.sym_not({code})" if negate else code, False)
        if not isinstance(right, ast.Tuple | ast.List | ast.Set) or not right.elts:
            raise Decline(f"`{ast.unparse(right)}` is not a literal collection")
        uses = (each for each in self._site.everywhere(type(left)) if same(each, left))
        if isinstance(right, ast.Set) and any(v.is_tensor for x in (*uses, *right.elts) for v in self._facts.values(x)):
            raise Decline(f"a set finds a tensor by identity, so `{ast.unparse(left)}` is not compared with its items")
        return _combined([self._compared(left, ast.Eq(), each, negate) for each in right.elts], negate)

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr, negate: bool) -> Predicate:
        facts, symbol = self._facts, _OPERATORS[type(op)]
        if symbol in ("==", "!=") and any(facts.is_a(side, tuple | list) for side in (left, right)):
            same = f"{self._site.helper(runtime._same_sizes)}({self._code(left)}, {self._code(right)})"
            return Predicate(same if (symbol == "==") != negate else f"torch.sym_not({same})", False)
        (a, a_is_tensor), (b, b_is_tensor) = self._operand(left, right), self._operand(right, left)
        is_tensor = a_is_tensor or b_is_tensor
        # With NaN, "not less" is not "at least".
        if not negate or symbol in ("==", "!=") or (facts.is_integral(left) and facts.is_integral(right)):
            return Predicate(f"{a} {_OPPOSITES[symbol] if negate else symbol} {b}", is_tensor)
        return Predicate(f"~({a} {symbol} {b})" if is_tensor else f"torch.sym_not({a} {symbol} {b})", is_tensor)

    def _operand(self, node: ast.expr, other: ast.expr) -> tuple[str, bool]:
        """A number read from a tensor stays a tensor, 64 bits wide where Python would have compared more finely."""
        site, facts = self._site, self._facts
        inner = node
        while True:
            match inner:
                case ast.Call(ast.Attribute(owner, "item"), []) if facts.is_tensor(owner):
                    inner = owner
                case ast.Call(_, [owner]) if site.calls(inner, float) or (
                    site.calls(inner, int) and facts.is_integral(owner)
                ):
                    inner = owner
                case _:
                    break
        if isinstance(inner, ast.Call) and site.calls(inner, len) and facts.is_tensor(inner.args[0]):
            return f"{atom(self._code(inner.args[0]))}.shape[0]", False
        code = self._code(inner)
        code = atom(code) if isinstance(inner, ast.Compare | ast.BoolOp | ast.IfExp | ast.NamedExpr) else code
        is_tensor = any(value.is_tensor for value in facts.values(inner))
        if inner is node or not is_tensor or facts.is_tensor(other):
            return (code if not is_tensor or inner is node else self._code(node)), is_tensor and inner is node
        constant = other.value if isinstance(other, ast.Constant) else None
        if facts.is_integral(inner) and facts.is_integral(other):
            # torch wraps the other branch into the tensor's dtype: in uint8, 231 equals 999.
            is_exact = facts.dtype(inner) == torch.long or constant in range(128)
            return code if is_exact else f"{atom(code)}.long()", True
        is_float = facts.always(inner, lambda value: value.is_tensor and value.dtype.is_floating_point)
        is_exact = _fits_any_float(constant) and (is_float or isinstance(constant, float) or constant in range(128))
        return code if is_exact else f"{atom(code)}.double()", True

    def _joined(self, values: list[ast.expr], is_and: bool, negate: bool) -> Predicate:
        """`&` and `|` evaluate both sides, so an operand that could raise stays behind its guard."""
        first, rest = values[0], values[1:]
        head = self.of(first, negate)
        if not rest:
            return head
        tail, needs_all = self._joined(rest, is_and, negate), is_and != negate
        if self._is_static(first):
            return (
                Predicate(f"{atom(head.code)} {'and' if needs_all else 'or'} {atom(tail.code)}", False)
                if not tail.is_tensor
                else self._guarded_tensor(head, tail, needs_all)
            )
        if not any(map(self._facts.reached, rest)) and all(map(self._is_unknown, rest)):
            raise Decline(f"no input reached `{ast.unparse(rest[0])}`")
        if all(map(self.never_raises, rest)):
            return _combined([head, tail], needs_all)
        return self.behind(head, tail, rest, needs_all)

    def behind(self, head: Predicate, tail: Predicate, rest: list[ast.expr], needs_all: bool = True) -> Predicate:
        """Join two tests so that the second, which is made from `rest`, runs only if the first does not decide."""
        site, facts = self._site, self._facts
        reads = [name for name in loads(rest) if name.id in site.local_names]
        numbers = [*filter(facts.is_number, reads)]
        traced = [x for x in numbers if facts.follows_data(x) or _reads_an_operand(site, x)]
        # In the body of a loop, a number may be computed from the counter, which is unbacked.
        traced += [x for x in numbers if site.is_added(site.function) and not facts.is_static(x)]
        passed = {*traced, *filter(facts.is_tensor, reads)}
        names = list(dict.fromkeys(each.id for each in reads if each in passed))
        guarded = f"{site.helper(runtime._with_unknown_sizes)}(lambda {', '.join(names)}: {tail.as_flag()})"
        cond = site.helper(runtime._cond, "operands", *ANYTHING)
        sides = [guarded, f"lambda *_: {not needs_all}"][:: 1 if needs_all else -1]
        return Predicate(f"{cond}({', '.join([head.code, *sides, *names])})", False)

    def _is_unknown(self, node: ast.expr) -> bool:
        return self._facts.is_static(node) and not self._looks_like_tensor(node)

    def _guarded_tensor(self, head: Predicate, tail: Predicate, needs_all: bool) -> Predicate:
        def chosen(settled: str) -> str:
            sides = (tail.code, settled) if needs_all else (settled, tail.code)
            return f"{sides[0]} if {head.code} else {sides[1]}"

        return Predicate(chosen(f"torch.tensor({not needs_all})"), True, chosen(str(not needs_all)))

    def never_raises(self, node: ast.expr) -> bool:
        facts = self._facts
        for inner in ast.walk(node):
            if isinstance(inner, ast.Subscript) and facts.is_tensor(inner):
                return False
            if self._may_not_broadcast(inner) or self._may_invert_integers(inner):
                return False
            if isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Div | ast.FloorDiv | ast.Mod):
                if not facts.is_static(inner.right) and (not facts.is_tensor(inner) or facts.is_integral(inner)):
                    return False
            elif isinstance(inner, ast.Call):
                name = ast.unparse(inner.func).rpartition(".")[2]
                receiver = getattr(inner.func, "value", inner)
                is_method = isinstance(inner.func, ast.Attribute) and facts.is_tensor(receiver)
                owner = inner.args[0] if inner.args and not is_method else receiver
                if getattr(self._site.resolve(inner.func), "__module__", "") == "math" and not facts.is_static(inner):
                    return False
                if name not in _NEVER_RAISE and (name not in _NEED_ELEMENTS or has_unbacked_size(owner, self._site)):
                    return False
                if name == "norm" and not self._sums_powers(inner, is_method):
                    return False
                if definition(facts.resolve(inner.func)):  # the model's own `norm` or `mean` may do anything
                    return False
        return not python_failure(self._site, ast.walk(node))

    def _may_invert_integers(self, node: ast.AST) -> bool:
        """torch raises on a power of integers if the exponent is a negative number."""
        match self._site.operation(node, "pow") or node:
            case ast.Call(ast.Name("pow"), [_, exponent]) | ast.BinOp(_, ast.Pow(), exponent):
                facts = self._facts
                is_traced = facts.is_a(exponent, int) and not facts.is_static(exponent)
                return is_traced and facts.is_tensor(node) and facts.is_integral(node)
        return False

    def _sums_powers(self, norm: ast.Call, is_method: bool) -> bool:
        """A norm of any other order takes an extreme, which needs an entry, or singular values, which fail on NaN."""
        if (given := argument(norm, int(not is_method), "p", "ord")) is None:
            return True
        order = self._facts.constant(given)
        axes = argument(norm, 2, "dim")
        is_vector = self._facts.is_a(axes, int) if axes else self._facts.rank(norm.args[0] if norm.args else norm) == 1
        is_entrywise = is_vector or not self._site.calls(norm, torch.linalg.norm)
        return order == "fro" or (is_entrywise and isinstance(order, int | float) and 0 <= order < math.inf)

    def may_raise_on_data(self, node: ast.expr) -> bool:
        """Tell whether it may raise on a traced number, or on a tensor whose size the data decides."""
        tensors = (each for each in ast.walk(node) if self._facts.is_tensor(each))
        if any(has_unbacked_size(each, self._site) for each in tensors):
            return not self.never_raises(node)
        return bool(python_failure(self._site, ast.walk(node)))

    def must_be_skipped(self, test: ast.expr) -> bool:
        """Tell whether a test that has passed before may raise on other values, or has an effect."""
        site, facts = self._site, self._facts

        def is_layer(node: ast.AST) -> bool:
            return isinstance(node, ast.Call) and facts.is_a(node.func, torch.nn.Module)

        nodes = list(ast.walk(test))
        places = [x.slice for x in nodes if isinstance(x, ast.Subscript)]
        places += [
            y for x in nodes if isinstance(x, ast.Call) and facts.is_tensor(x) for y in x.args if facts.is_a(y, int)
        ]
        looks_up = not all(map(facts.is_static, places))
        if looks_up or self.may_raise_on_data(test) or first_effect(test, facts.resolve, is_layer):
            return True
        return any(each.found or each.write for each in watched(site, test))

    def _may_not_broadcast(self, node: ast.AST) -> bool:
        """Tell whether it pairs tensors whose sizes depend on data. For other sizes export adds a guard."""
        owner = [node.func.value] if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else []
        operands = [each for each in (*owner, *ast.iter_child_nodes(node)) if self._facts.rank(each)]
        is_pair = len(operands) > 1 and len({use.id for use in loads(operands)}) > 1
        is_pair = is_pair and not isinstance(node, ast.Tuple | ast.List)
        return is_pair and any(has_unbacked_size(each, self._site) for each in operands)


def all_of(parts: list[Predicate]) -> Predicate:
    return _combined(parts, needs_all=True)


def _combined(parts: list[Predicate], needs_all: bool) -> Predicate:
    if len(parts) == 1:
        return parts[0]
    is_tensor = any(part.is_tensor for part in parts)
    codes = [atom(part.as_tensor() if is_tensor else part.code) for part in parts]
    return Predicate((" & " if needs_all else " | ").join(codes), is_tensor)


def _fits_any_float(constant: object) -> bool:
    """Whether even bfloat16 and float16 hold the constant exactly."""
    if not isinstance(constant, int | float) or abs(constant) > 2**15 or 0 < abs(constant) < 2**-14:
        return False
    packed = struct.pack(">f", constant)
    return packed[2:] == b"\0\0" and struct.unpack(">f", packed)[0] == constant


def is_settled(site: Site, test: ast.expr) -> bool:
    """Tell whether export knows the test. One that no input has changed may still be what it stumbled on."""
    if not site.facts.is_static(test):
        return False
    is_traced = any(site.facts.is_tensor(node) for node in ast.walk(test)) or _reads_an_operand(site, test)
    is_blocked = site.is_innermost and site.obstacle.cause is Cause.NEEDS_BOOL and test in site.header(site.statement)
    return not (is_blocked and is_traced)


def _reads_an_operand(site: Site, test: ast.expr) -> bool:
    """Tell whether it reads a number that a branch or loop operator passes to its body, and so holds in a tensor."""
    operands = parameters(site.function) if site.is_added(site.function) else []
    return any(use.id in operands and site.facts.is_number(use) for use in loads(test))


def blocked_test(site: Site, *kinds: Any) -> Any:
    """The innermost `if`, conditional expression, `while` or `assert` whose test holds the blocker."""
    if site.frame.column is not None and site.obstacle.kind is Kind.DATA and isinstance(site.node, kinds):
        return site.node
    if site.frame.column is None or isinstance(site.node, ast.stmt):
        holders = [site.statement, *site.header(site.statement)]
        return next((node for node in holders if isinstance(node, kinds) and not is_settled(site, node.test)), None)
    path = list(site.ancestors(site.node))
    for inner, node in zip([None, *path], path):
        if isinstance(node, kinds) and inner in (None, node.test):
            return node
        if isinstance(node, ast.stmt):
            break
    return None
