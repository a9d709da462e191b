"""Makes a branch's body change nothing where its test is false, so that it can always run."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import argument, bound, own_nodes, read, same
from autofix.analysis.purity import first_effect
from autofix.patterns.branches.padding_helper import pads_by_nothing
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.ragged.resolver import CATS, Resolver
from autofix.rewrite.site import Site

_BY_INDEX = ("index_add", "index_copy", "index_fill", "index_add_", "index_copy_", "index_fill_")
_BY_MASK = ("masked_fill", "masked_scatter", "masked_fill_", "masked_scatter_")
_SHAPED = ("expand", "new_zeros", "new_ones", "new_full", "zeros", "ones", "full", "repeat")


class Neutral:
    """Each method tells whether a piece of code is of a neutral form, and notes in `replace` what makes it so."""

    def __init__(self, site: Site, branch: ast.If, test: ast.expr) -> None:
        """`test` is the part of the branch's test that export cannot decide."""
        self._test = test
        self._site, self._facts, self._branch = site, site.facts, branch
        self._live = Liveness(site.function).after[branch]
        self._locals: dict[str, ast.expr] = {}
        """What the body has assigned so far."""
        self.replace: dict[ast.AST, str] = {}
        self.flag = ""
        """The variable that must hold the test's value, if the new code reads one."""

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign([ast.Subscript(_, index)], value) | ast.AugAssign(ast.Subscript(_, index), _, value):
                is_neutral = self._is_pure(value) and any(map(self._selects_nothing, getattr(index, "elts", [index])))
            case ast.AugAssign(ast.Name(), ast.Add() | ast.Sub(), value):
                is_neutral = self._is_zero(value)
            case ast.Assign([target], value) if self._live.isdisjoint(bound(target)) and bound(target):
                is_neutral = self._is_pure(value)
            case ast.Assign([ast.Name(name)], ast.Call() as value) if self._is_padding_helper(value, name):
                is_neutral = not self._is_copied_too_early(value)
            case ast.Assign([ast.Name(name)], value):
                is_neutral = self._keeps(value, name) and self._is_pure(value) and not self._is_copied_too_early(value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)), operands) as call):
                is_neutral = self._keeps(call, name) and self._is_pure(operands)
            case ast.If(test, body, orelse):
                is_neutral = self._is_pure(test) and all(map(self.statement, body))
                self._locals |= dict.fromkeys(bound(body), ast.Constant(None))  # either branch may have bound them
                is_neutral = is_neutral and all(map(self.statement, orelse))
                self._locals |= dict.fromkeys(bound(node), ast.Constant(None))
                return is_neutral
            case _:
                return False
        self._locals |= dict.fromkeys(bound(node), node.value)
        return is_neutral

    def _is_padding_helper(self, call: ast.Call, name: str) -> bool:
        remainder, operands = self._defined(self._nonzero()), [*call.args, *(each.value for each in call.keywords)]
        is_known = remainder is not None and self._is_unchanged(remainder) and self._is_unchanged(call)
        return is_known and self._is_pure(operands) and pads_by_nothing(self._site, call, name, remainder)

    def _is_copied_too_early(self, value: ast.expr) -> bool:
        return not isinstance(value, ast.Subscript) and self._site.is_written_later(value)

    def _is_pure(self, code: ast.expr | list[ast.expr]) -> bool:
        """What a submodule keeps from a call is found as state."""

        def is_layer(node: ast.AST) -> bool:
            return isinstance(node, ast.Call) and self._facts.is_a(node.func, torch.nn.Module)

        return first_effect(code, self._facts.resolve, is_layer) is None

    def _keeps(self, value: ast.expr, name: str) -> bool:
        """Tell whether the expression equals the variable."""
        site = self._site
        if isinstance(value, ast.Name):
            return value.id == name
        if isinstance(value, ast.Subscript) and self._facts.is_tensor(value.value):
            return self._keeps(value.value, name) and self._takes_all(value)
        if call := site.operation(value, "contiguous"):
            return self._keeps(call.args[0], name) and len(call.args) == 1 and not call.keywords
        if site.calls(value, torch.nn.functional.pad) and value.args:
            amounts = self._defined(argument(value, 1, "pad"))
            return self._keeps(value.args[0], name) and all(map(self._is_zero, getattr(amounts, "elts", [value])))
        if site.calls(value, *CATS) and (parts := getattr(argument(value, 0, "tensors"), "elts", [])):
            axis = self._facts.constant(argument(value, 1, "dim", "axis") or ast.Constant(0))
            fillers = [part for part in parts if not (isinstance(part, ast.Name) and part.id == name)]
            return len(fillers) == len(parts) - 1 and all(self._has_no_entries(part, axis) for part in fillers)
        if call := site.operation(value, *_BY_INDEX, *_BY_MASK):
            place = 1 if ast.unparse(call.func) in _BY_MASK else 2
            selection = argument(call, place, "mask", "index")
            return self._keeps(call.args[0], name) and selection is not None and self._selects_nothing(selection)
        return False

    def _has_no_entries(self, filler: ast.expr, axis: int | None) -> bool:
        call = self._site.operation(self._defined(filler) or filler, *_SHAPED)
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
        for node in (each for each in own_nodes(self._branch.body) if isinstance(each, ast.expr) and same(each, mask)):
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
        if isinstance(amount, ast.Name) and amount.id in self._locals and amount.id not in self._live:
            return self._is_zero(self._locals[amount.id])
        if not self._facts.is_a(amount, int):
            return False
        code, nonzero, (larger, smaller) = self._site.code(amount), self._nonzero(), self._ordered()
        if self._is_unchanged(amount):
            if same(amount, nonzero):
                return True
            match amount, self._defined(nonzero):
                case ast.BinOp(whole, ast.Sub(), rest), ast.BinOp(_, ast.Mod(), divisor) if same(whole, divisor):
                    if same(rest, nonzero) or same(rest, self._defined(nonzero)):
                        self.replace[amount] = f"({code}) % {self._site.atom(whole)}"
                        return True
            gaps = [ast.BinOp(larger, ast.Sub(), smaller)] if larger and smaller else []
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
        match self._test:
            case ast.Compare(a, [ast.NotEq()], [ast.Constant(0)]):
                return a
            case ast.UnaryOp(ast.Not(), ast.Compare(a, [ast.Eq()], [ast.Constant(0)])):
                return a
            case ast.Compare(a, [ast.Gt()], [ast.Constant(0)]):
                return a if self._is_never_negative(self._defined(a) or a) else None
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp():
                return None
        return self._test

    def _is_never_negative(self, node: ast.expr) -> bool:
        site = self._site
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.Mod) and self._facts.always(
                node.right, lambda v: v.is_number and v.plain > 0
            )
        if site.calls(node, max, torch.sym_max):
            return any(same(each, ast.Constant(0)) for each in node.args)
        counted = site.operation(node, "sum")
        is_count = counted is not None and self._facts.dtype(counted.args[0]) == torch.bool
        is_size = isinstance(node, ast.Subscript) and self._facts.is_a(node.value, torch.Size)
        return is_count or is_size or site.calls(node, len) or bool(site.operation(node, "numel", "size"))

    def _defined(self, node: ast.expr | None) -> ast.expr | None:
        """Return the expression that a variable was last given, if nothing that it reads has changed since."""
        if not isinstance(node, ast.Name):
            return node
        if node.id in self._locals:
            return self._locals[node.id] if node.id not in self._live else None
        resolver = Resolver(self._site, self._branch)
        match resolver.definition(node, self._branch):
            case ast.Assign([ast.Name()], value) as found:
                later = (resolver.definition(ast.Name(name), self._branch) for name in read(value))
                return value if all(each is None or each.lineno < found.lineno for each in later) else None
        return None
