"""Makes a branch's body change nothing where its test is false, so that it can always run."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import argument, bound, loads, own_nodes, read, same
from autofix.analysis.purity import first_effect, is_output
from autofix.patterns.branches.padding_helper import pads_by_nothing
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.skipping import RESULT, Skipping, operand_code
from autofix.patterns.ragged.resolver import CATS, Resolver
from autofix.patterns.sizes.signs import is_never_negative
from autofix.rewrite.site import Site

_BY_INDEX = ("index_add", "index_copy", "index_fill", "index_add_", "index_copy_", "index_fill_")
_BY_MASK = ("masked_fill", "masked_scatter", "masked_fill_", "masked_scatter_")
_SHAPED = ("expand", "new_zeros", "new_ones", "new_full", "zeros", "ones", "full", "repeat")


class Neutral:
    """Each method tells whether a piece of code is of a neutral form, and notes in `replace` what makes it so."""

    def __init__(self, site: Site, form: Skipping) -> None:
        self._site, self._facts, self._form, self._test = site, site.facts, form, form.test
        returned = form.otherwise.get(RESULT)
        self._live = set(read(returned)) if returned else Liveness(site.function).after[form.branch]
        self._locals: dict[str, ast.expr] = {}
        """What the body has assigned so far."""
        self._selections: list[ast.expr] = []
        """The masks and indices that select nothing where the test is false."""
        self._still_zero: set[str] = set()
        self._unassigned = dict(form.otherwise)
        self.replace: dict[ast.AST, str] = {}
        self.flag = ""
        """The variable that must hold the test's value, if the new code reads one."""

    def first_change(self) -> ast.stmt | None:
        """Return the first statement that may change something where the test is false."""
        changing = next((each for each in self._form.work if not self._statement(each)), None)
        return changing or (self._form.branch if self._unassigned else None)

    def unselected_operand(self) -> ast.expr | None:
        """Return a tensor that the work looks up with or hands to a call, and that holds values even so."""
        through = {name for each in self._selections if isinstance(each, ast.Name) for name in read(each)}

        def is_selected(code: ast.AST) -> bool:
            parts = [each for each in ast.walk(code) if isinstance(each, ast.expr)]
            return any(getattr(x, "id", "") in through or any(same(x, y) for y in self._selections) for x in parts)

        nodes = list(own_nodes(self._form.work))
        through.update(bound(each for each in nodes if isinstance(each, ast.Assign) and is_selected(each.targets[0])))
        for node in nodes:
            if isinstance(node, ast.Assign) and is_selected(node.value):
                through.update(bound(node))
        divisors = [
            each.right
            for each in self._zeros(self._test)
            if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod)
        ]
        nodes = [x for x in nodes if not any(same(getattr(x, "right", None), each) for each in divisors)]
        operands = [each for node in nodes for each in _lookup_operands(self._site, node)]
        return next((each for each in operands if self._facts.is_tensor(each) and not is_selected(each)), None)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(ast.expr() as value):
                return RESULT in self._unassigned and self._gives(value, self._unassigned.pop(RESULT))
            case ast.Assign([ast.Name(name)], value) if name in self._unassigned and node in self._form.work:
                other = self._unassigned.pop(name)
                is_neutral = self._is_unchanged(other) and self._gives(value, other)
            case ast.Assign([ast.Subscript(_, index)], value) | ast.AugAssign(ast.Subscript(_, index), _, value):
                is_neutral = self._is_pure(value) and any(map(self._selects_nothing, getattr(index, "elts", [index])))
            case ast.AugAssign(ast.Name(), ast.Add() | ast.Sub(), value):
                is_neutral = self._is_zero(value)
            case ast.Assign([target], value) if self._live.isdisjoint(bound(target)) and bound(target):
                is_neutral = self._is_pure(value)
                stale = (name for name, held in self._locals.items() if {*bound(target)} & {*read(held)})
                self._locals |= dict.fromkeys(stale, ast.Constant(None))
            case ast.Assign([ast.Name(name)], ast.Call() as value) if self._is_padding_helper(value, name):
                is_neutral = not self._is_copied_too_early(value)
            case ast.Assign([ast.Name(name) as target], value) if same(self._defined(target), ast.Constant(0)):
                is_neutral = self._is_pure(value) and self._is_zero(value)
                self._still_zero.add(name)
            case ast.Assign([ast.Name() as target], value):
                is_neutral = self._gives(value, ast.Name(target.id, ast.Load()))
            case ast.Expr(ast.Call() as call) if is_output(call, self._facts.resolve):
                return self._is_pure(call)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as owner), operands) as call):
                is_neutral = self._keeps(call, owner) and self._is_pure(operands)
            case ast.If(test, body, []) if self._is_switched_off(node):
                self.replace[test] = f"{operand_code(self._site, test)} and {operand_code(self._site, self._test)}"
                self._locals |= dict.fromkeys(bound(body), ast.Constant(None))
                return True
            case ast.If(test, body, orelse):
                is_neutral = self._is_pure(test) and all(map(self._statement, body))
                self._locals |= dict.fromkeys(bound(body), ast.Constant(None))  # either branch may have bound them
                is_neutral = is_neutral and all(map(self._statement, orelse))
                self._locals |= dict.fromkeys(bound(node), ast.Constant(None))
                return is_neutral
            case _:
                return False
        self._locals |= dict.fromkeys(bound(node), node.value)
        return is_neutral

    def _is_switched_off(self, inner: ast.If) -> bool:
        """Tell whether a setting skips the inner branch, which can then keep the test, since export never asks it."""
        facts = self._facts
        is_skipped = facts.is_static(inner.test) and not any(map(facts.reached, inner.body))
        is_on_numbers = not any(facts.is_tensor(each) for each in loads(self._test))
        return is_skipped and is_on_numbers and self._is_unchanged(self._test) and self._is_pure(inner.test)

    def _is_padding_helper(self, call: ast.Call, name: str) -> bool:
        remainder, operands = self._defined(self._nonzero()), [*call.args, *(each.value for each in call.keywords)]
        is_known = remainder is not None and self._is_unchanged(remainder) and self._is_unchanged(call)
        return is_known and self._is_pure(operands) and pads_by_nothing(self._site, call, name, remainder)

    def _is_copied_too_early(self, value: ast.expr) -> bool:
        is_copy = not isinstance(value, ast.Subscript) and not self._facts.is_a(value, int)
        return is_copy and self._site.is_written_later(value)

    def _is_pure(self, code: ast.expr | list[ast.expr]) -> bool:
        """What a submodule keeps from a call is found as state."""

        def is_layer(node: ast.AST) -> bool:
            return isinstance(node, ast.Call) and self._facts.is_a(node.func, torch.nn.Module)

        return first_effect(code, self._facts.resolve, is_layer) is None

    def _gives(self, value: ast.expr, base: ast.expr) -> bool:
        return self._keeps(value, base) and self._is_pure(value) and not self._is_copied_too_early(value)

    def _keeps(self, value: ast.expr, base: ast.expr) -> bool:
        """Tell whether the expression equals `base` where the test is false."""
        site = self._site
        if same(value, base):
            return True
        if isinstance(value, ast.Name):
            if value.id in self._form.otherwise.keys() - self._unassigned.keys():
                return same(self._form.otherwise[value.id], base)
            held = self._locals.get(value.id) if value.id not in self._live else None
            return held is not None and value.id not in read(held) and self._keeps(held, base)
        if isinstance(value, ast.BinOp):
            return self._is_number(value) and self._rounds_up(value, base)
        if isinstance(value, ast.Subscript) and self._facts.is_tensor(value.value):
            return self._keeps(value.value, base) and self._takes_all(value)
        if call := site.operation(value, "contiguous"):
            return self._keeps(call.args[0], base) and len(call.args) == 1 and not call.keywords
        if site.calls(value, torch.nn.functional.pad) and value.args:
            amounts = self._defined(argument(value, 1, "pad"))
            return self._keeps(value.args[0], base) and all(map(self._is_zero, getattr(amounts, "elts", [value])))
        if site.calls(value, *CATS) and (parts := getattr(argument(value, 0, "tensors"), "elts", [])):
            axis = self._facts.constant(argument(value, 1, "dim", "axis") or ast.Constant(0))
            fillers = [part for part in parts if not same(part, base)]
            return len(fillers) == len(parts) - 1 and all(self._has_no_entries(part, axis) for part in fillers)
        if call := site.operation(value, *_BY_INDEX, *_BY_MASK):
            place = 1 if ast.unparse(call.func) in _BY_MASK else 2
            selection = argument(call, place, "mask", "index")
            return self._keeps(call.args[0], base) and selection is not None and self._selects_nothing(selection)
        return False

    def _is_number(self, node: ast.expr) -> bool:
        return self._facts.always(node, lambda value: value.shape in (None, ())) and self._facts.is_integral(node)

    def _rounds_up(self, value: ast.BinOp, size: ast.expr) -> bool:
        """Tell whether it adds nothing to the size, or is `(size // k + 1) * k` under a test of `size % k`."""
        if isinstance(value.op, ast.Add):
            return same(value.left, size) and self._is_zero(value.right)
        for zero in map(self._defined, self._zeros(self._test)):
            if isinstance(zero, ast.BinOp) and isinstance(zero.op, ast.Mod) and same(zero.left, size):
                n, k = self._site.atom(size), self._site.atom(zero.right)
                forms = (f"({n} // {k} + 1) * {k}", f"{k} * ({n} // {k} + 1)")
                if self._is_unchanged(zero) and any(same(value, ast.parse(form)) for form in forms):
                    self.replace[value] = f"({n} + -{n} % {k})"
                    return True
        return False

    def _has_no_entries(self, filler: ast.expr, axis: int | None) -> bool:
        made = self._defined(filler) or filler
        moved = self._site.operation(made, "to", "type_as")
        call = self._site.operation(moved.args[0] if moved else made, *_SHAPED)
        if call is None or axis is None:
            return False
        sizes = call.args[self._facts.is_tensor(call.args[0]) :]
        sizes = getattr(sizes[0], "elts", sizes) if sizes else []
        return len(sizes) == self._facts.rank(filler) and self._is_zero(sizes[axis])

    def _takes_all(self, sliced: ast.Subscript) -> bool:
        parts = getattr(sliced.slice, "elts", [sliced.slice])
        ellipsis = next((place for place, part in enumerate(parts) if ast.unparse(part) == "..."), len(parts))
        for place, cut in enumerate(parts):
            if place == ellipsis or ast.unparse(cut) == ":":
                continue
            if not isinstance(cut, ast.Slice) or cut.step:
                return False
            axis = place if place < ellipsis else place - len(parts)
            size = f"{self._site.atom(sliced.value)}.shape[{axis}]"
            lower = cut.lower.operand if isinstance(cut.lower, ast.UnaryOp) else None
            if cut.lower and not self._is_at_least(lower, sliced.value, axis) and not self._is_zero(cut.lower):
                return False
            if cut.upper and not self._is_at_least(cut.upper, sliced.value, axis) and not self._or(cut.upper, size):
                return False
        return True

    def _is_at_least(self, limit: ast.expr | None, tensor: ast.expr, axis: int) -> bool:
        """Tell whether the test is `size > limit`, for the size of this axis."""
        owner, rank = ast.unparse(tensor), self._facts.rank(tensor) or 1
        sizes = {
            f"{owner}.{form.format(n)}" for form in ("shape[{}]", "size({})") for n in (axis % rank, axis % rank - rank)
        }
        larger, smaller = self._ordered()
        return same(smaller, limit) and larger is not None and ast.unparse(self._defined(larger) or larger) in sizes

    def _selects_nothing(self, selection: ast.expr) -> bool:
        if is_empty := self._is_empty(selection):
            self._selections.append(selection)
        return is_empty

    def _is_empty(self, selection: ast.expr) -> bool:
        site, test = self._site, self._test
        if self._facts.dtype(selection) == torch.bool:
            return self._is_all_false(selection)
        counted = self._nonzero()
        text = site.atom(selection)
        if counted and ast.unparse(counted) in (
            f"len({text})",
            f"{text}.numel()",
            f"{text}.shape[0]",
            f"{text}.size(0)",
        ):
            return self._is_unchanged(test)
        source = self._locals.get(selection.id) if isinstance(selection, ast.Name) else None
        source = source.value if isinstance(source, ast.Subscript) else source
        call = site.operation(source, "where", "nonzero") if source else None
        return call is not None and len(call.args) == 1 and self._is_all_false(call.args[0])

    def _is_all_false(self, mask: ast.expr) -> bool:
        tested = self._site.operation(self._nonzero() or self._test, "any", "sum", "count_nonzero")
        is_flags = self._facts.dtype(mask) == torch.bool
        if tested and len(tested.args) == 1 and is_flags and same(tested.args[0], mask) and self._is_unchanged(mask):
            return True
        masked = f"{self._site.atom(mask)} {'&' if is_flags else '*'} {self._flag()}"
        for node in (each for each in own_nodes(self._form.work) if isinstance(each, ast.expr) and same(each, mask)):
            is_enclosed = not isinstance(
                self._site.parents[node], ast.Attribute | ast.BinOp | ast.UnaryOp | ast.Compare
            )
            is_owner = isinstance(parent := self._site.parents[node], ast.Subscript) and parent.value is node
            if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                self.replace[node] = masked if is_enclosed and not is_owner else f"({masked})"
        return True

    def _is_zero(self, amount: ast.expr) -> bool:
        if isinstance(amount, ast.Constant):
            return amount.value == 0
        if isinstance(amount, ast.Name) and amount.id in self._still_zero:
            return True
        if isinstance(amount, ast.Name) and amount.id in self._locals and amount.id not in self._live:
            return self._is_zero(self._locals[amount.id])
        match amount:
            case ast.BinOp(whole, ast.Sub(), part) if self._is_number(amount) and self._is_unchanged(part):
                if self._keeps(whole, part):
                    return True
        if not self._facts.is_a(amount, int):
            return False
        code, (larger, smaller) = self._site.code(amount), self._ordered()
        if self._is_unchanged(amount):
            for zero in self._zeros(self._test):
                if same(amount, zero):
                    return True
                match amount, self._defined(zero):
                    case ast.BinOp(whole, ast.Sub(), rest), ast.BinOp(_, ast.Mod(), divisor) if same(whole, divisor):
                        if same(rest, zero) or same(rest, self._defined(zero)):
                            self.replace[amount] = f"({code}) % {self._site.atom(whole)}"
                            return True
            gaps = [ast.BinOp(larger, ast.Sub(), smaller)] if larger and smaller else []
            match self._test:
                case ast.Compare(a, [ast.GtE()], [b]) | ast.Compare(b, [ast.LtE()], [a]):
                    gaps.append(ast.BinOp(ast.BinOp(a, ast.Sub(), b), ast.Add(), ast.Constant(1)))
            if any(same(amount, gap) for gap in gaps) or (same(amount, larger) and same(smaller, ast.Constant(0))):
                self.replace[amount] = f"torch.sym_max({code}, 0)"
                return True
        return self._or(amount, "0")

    def _or(self, number: ast.expr, otherwise: str) -> bool:
        """Have the number take another value where the test is false."""
        if not self._facts.is_a(number, int) or Predicates(self._site).of(self._test).is_tensor:
            return False
        # `sym_ite` takes no traced number beside a plain one.
        code, taken = self._site.atom(number), f"torch.sym_ite({self._flag()}, 1, 0)"
        self.replace[number] = (
            f"{code} * {taken}" if otherwise == "0" else f"{otherwise} + ({code} - {otherwise}) * {taken}"
        )
        return True

    def _flag(self) -> str:
        self.flag = self.flag or self._site.fresh("taken")
        return self.flag

    def _is_unchanged(self, node: ast.expr) -> bool:
        return self._locals.keys().isdisjoint(read(node))

    def _ordered(self) -> tuple[ast.expr | None, ast.expr | None]:
        """Return `a` and `b` if the test is `a > b`."""
        match self._test:
            case ast.Compare(a, [ast.Gt()], [b]) | ast.Compare(b, [ast.Lt()], [a]) if self._is_unchanged(self._test):
                return a, b
        return None, None

    def _nonzero(self) -> ast.expr | None:
        """Return the number that is 0 just where the test is false."""
        return None if isinstance(self._test, ast.BoolOp) else next(self._zeros(self._test), None)

    def _zeros(self, test: ast.expr, outcome: bool = False) -> Iterator[ast.expr]:
        """Yield the numbers that are 0 where the test has this outcome."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                yield from self._zeros(operand, not outcome)
            case ast.BoolOp(op, parts) if isinstance(op, ast.And) == outcome:
                yield from (zero for part in parts for zero in self._zeros(part, outcome))
            case ast.Compare(a, [op], [ast.Constant(0)]) if isinstance(op, ast.Eq if outcome else ast.NotEq):
                yield a
            case ast.Compare(a, [op], [ast.Constant(0)]) if isinstance(op, ast.LtE if outcome else ast.Gt):
                yield from [a] * is_never_negative(self._site, a, self._defined)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp():
                pass
            case _ if not outcome:
                yield test

    def _defined(self, node: ast.expr | None) -> ast.expr | None:
        """Return the expression that a variable was last given, if nothing that it reads has changed since."""
        if not isinstance(node, ast.Name):
            return node
        if node.id in self._locals:
            return self._locals[node.id] if node.id not in self._live else None
        resolver = Resolver(self._site, self._form.branch)
        match resolver.definition(node, self._form.branch):
            case ast.Assign([ast.Name()], value) as found:
                later = (resolver.definition(ast.Name(name), self._form.branch) for name in read(value))
                return value if all(each is None or each.lineno < found.lineno for each in later) else None
        return None


def _lookup_operands(site: Site, node: ast.AST) -> list[ast.expr]:
    """Return the operands whose values may make the operation raise."""
    match node:
        case ast.Subscript(_, index):
            operands = getattr(index, "elts", [index])
        case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
            operands = [divisor]
        case ast.Call(function, arguments, keywords):
            operands = [*arguments, *(each.value for each in keywords)]
            if site.facts.is_a(function, torch.nn.Module):
                return operands
        case _:
            return []
    return [each for each in operands if site.facts.is_integral(each) and site.facts.dtype(each) != torch.bool]
