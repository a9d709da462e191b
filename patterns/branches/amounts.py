"""Shows, or arranges, that a number in a branch is 0 where its test is false."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import read, same
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.skipping import RESULT, Skipping
from autofix.patterns.integers.signs import definition, is_never_negative
from autofix.rewrite.site import Site


class Amounts:
    """Holds what the branch has assigned so far, and notes in `replace` what makes an amount vanish."""

    def __init__(self, site: Site, form: Skipping) -> None:
        self._site, self._facts, self._form, self._test = site, site.facts, form, form.test
        returned = form.otherwise.get(RESULT)
        self._live = set(read(returned)) if returned else Liveness(site.function).after[form.branch]
        self._locals: dict[str, ast.expr] = {}
        """What the body has assigned so far."""
        self._still_zero: set[str] = set()
        self._unassigned = dict(form.otherwise)
        self.replace: dict[ast.AST, str] = {}
        self.flag = ""
        """The variable that must hold the test's value, if the new code reads one."""

    def _is_number(self, node: ast.expr) -> bool:
        return self._facts.always(node, lambda value: value.shape in (None, ())) and self._facts.is_integral(node)

    def _held(self, node: ast.expr) -> ast.expr | None:
        """Return what a variable that the work has assigned equals where the test is false."""
        name = getattr(node, "id", "")
        if name in self._live:
            return None if name in self._unassigned else self._form.otherwise.get(name)
        held = self._locals.get(name)
        return None if held is None or name in read(held) else held

    def _rounds_up(self, value: ast.expr, size: ast.expr) -> bool:
        """Tell whether it adds nothing to the size, or is `(size // k + 1) * k` under a test of `size % k`."""
        if not isinstance(value, ast.BinOp) or not self._is_number(value):
            return False
        if isinstance(value.op, ast.Add):
            return same(value.left, size) and self._is_zero(value.right)
        match self._defined(self._nonzero()):
            case ast.BinOp(whole, ast.Mod(), divisor) as rest if same(whole, size) and self._is_unchanged(rest):
                n, k = self._site.atom(size), self._site.atom(divisor)
                if any(same(value, ast.parse(form)) for form in (f"({n} // {k} + 1) * {k}", f"{k} * ({n} // {k} + 1)")):
                    self.replace[value] = f"({n} + -{n} % {k})"
                    return True
        return False

    def _is_zero(self, amount: ast.expr) -> bool:
        if isinstance(amount, ast.Constant):
            return amount.value == 0
        if isinstance(amount, ast.Name) and amount.id in self._still_zero:
            return True
        if isinstance(amount, ast.Name) and amount.id in self._locals and amount.id not in self._live:
            return self._is_zero(self._locals[amount.id])
        match amount:
            case ast.BinOp(whole, ast.Sub(), part) if self._is_number(amount) and self._is_unchanged(part):
                whole = self._held(whole) or whole
                if same(whole, part) or self._rounds_up(whole, part):
                    return True
        if not self._facts.is_a(amount, int):
            return False
        code, (larger, smaller) = self._site.code(amount), self._ordered()
        if self._is_unchanged(amount):
            if any(same(amount, zero) for zero in self._zeros(self._test)):
                return True
            match amount, self._defined(nonzero := self._nonzero()):
                case ast.BinOp(whole, ast.Sub(), rest), ast.BinOp(_, ast.Mod(), divisor) if same(whole, divisor):
                    if same(rest, nonzero) or same(rest, self._defined(nonzero)):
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
        is_joined = any(isinstance(node, ast.BoolOp) for node in ast.walk(self._test))
        return None if is_joined else next(self._zeros(self._test), None)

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
        value = definition(self._site, node, self._form.branch)
        return None if value is node else value
