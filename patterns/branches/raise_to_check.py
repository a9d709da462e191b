from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.branches.caught_raise import is_caught
from autofix.patterns.branches.predicates import Predicates, blocked_test
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import block, lines


class RaiseToCheck(Pattern):
    """An `assert`, or an `if` that raises, on a tensor value or a size becomes `torch._check` under export.

    The program rejects the same inputs at run time, and export learns the fact. Eager mode keeps the original
    statement, with its exception type and message. Most back ends drop run-time checks.

    Why it is right: the check fails exactly where the statement raised, and no caller catches that error.
    """

    name = "raise-to-check"
    rank = 200
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                if lengths.max() > x.shape[1]:
                    raise ValueError("a length exceeds the input")
                return x.sum(1) / lengths
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                assert torch.isfinite(x).all() and not (x.abs() > 100).any(), "bad input"
                if x.std() > 0:
                    x = x / x.std()
                else:
                    raise RuntimeError("constant input")
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                assert x.shape[1] == 4
                return self.linear(x)
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            if torch.compiler.is_exporting():
                torch._check((lengths.max() <= x.shape[1]).long().item() > 0)
            elif lengths.max() > x.shape[1]:
                raise ValueError("a length exceeds the input")
            return x.sum(1) / lengths
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        guard = blocked_test(site, ast.If, ast.Assert)
        if not isinstance(guard, ast.If | ast.Assert) or (
            site.facts.is_static(guard.test) and site.obstacle.kind is not Kind.DATA
        ):
            return
        original = site.block([guard]).split("\n")
        original = original[next(i for i, line in enumerate(original) if not line.startswith("#")) :]
        if isinstance(guard, ast.Assert):
            code = lines(
                block(f"if {EXPORTING}", _checks(site, guard.test, False)), block("else", *["\n".join(original)])
            )
        elif _only_raises(guard.body):
            raising = block(f"elif {site.code(guard.test)}", site.block(guard.body))
            code = lines(block(f"if {EXPORTING}", _checks(site, guard.test, True)), raising, site.block(guard.orelse))
        elif _only_raises(guard.orelse):
            raising = block(f"elif not {site.atom(guard.test)}", site.block(guard.orelse))
            code = lines(block(f"if {EXPORTING}", _checks(site, guard.test, False)), raising, site.block(guard.body))
        else:
            return
        sides = [guard.body, guard.orelse] if isinstance(guard, ast.If) else []
        if is_caught(site, next((side[-1] for side in sides if _only_raises(side)), guard)):
            raise Decline("a handler catches its error, so the model goes on where a check would stop it")
        edit = site.edit(f"the check of `{ast.unparse(guard.test)}` becomes torch._check")
        if site.facts.follows_data(guard.test) or site.facts.is_tensor(guard.test):
            edit.enforced.append(guard)
        yield edit.replace_statements(guard, guard, code)


def _only_raises(side: list[ast.stmt]) -> bool:
    plain = all(isinstance(statement, ast.Assign | ast.Expr) for statement in side[:-1])
    return bool(side) and isinstance(side[-1], ast.Raise) and plain


def _checks(site: Site, test: ast.expr, negate: bool) -> str:
    """One check for each part of a conjunction, since export learns from simple facts only."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _checks(site, operand, not negate)
        case ast.BoolOp(op, values) if isinstance(op, ast.And) != negate:
            return lines(*(_checks(site, value, negate) for value in values))
        case ast.BoolOp(op, [first, *rest]) if site.facts.is_static(first):
            remaining = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
            return block(
                f"if {site.code(first) if negate else 'not ' + site.atom(first)}", _checks(site, remaining, negate)
            )
    predicate = Predicates(site).of(test, negate)
    # Inside torch.cond, a check of a flag that is read as a bool cannot be decomposed.
    return f"torch._check({f'{atom(predicate.code)}.long().item() > 0' if predicate.is_tensor else predicate.code})"
