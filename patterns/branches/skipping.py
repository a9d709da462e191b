"""Reads the spellings of "do this work only if needed" as one form."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from autofix.analysis.liveness import always_leaves, jumps
from autofix.analysis.names import read
from autofix.analysis.purity import first_effect
from autofix.rewrite.site import Site

RESULT = "return"


@dataclass(frozen=True)
class Skipping:
    branch: ast.If
    settled: list[ast.expr]
    """The first parts of the branch's `and`, which export decides."""
    test: ast.expr
    """What export cannot decide. The work runs where it is true."""
    work: list[ast.stmt]
    otherwise: dict[str, ast.expr]
    """What the other branch assigns, and under RESULT what it returns."""

    @property
    def is_inverted(self) -> bool:
        return self.work is not self.branch.body


def skipping_forms(site: Site, branch: ast.If) -> Iterator[Skipping]:
    other = branch.orelse
    if jumps(branch, ast.Break, ast.Continue):
        return
    if not other and always_leaves(branch.body):
        siblings = site.siblings(branch)
        other = siblings[siblings.index(branch) + 1 :]
    if (otherwise := _plain_values(site, other, branch.body)) is not None:
        is_joined = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.And)
        *settled, last = branch.test.values if is_joined else [branch.test]  # type: ignore[attr-defined]
        settled, last = (settled, last) if all(map(site.facts.is_static, settled)) else ([], branch.test)
        yield Skipping(branch, settled, last, branch.body, otherwise)
    if other and (otherwise := _plain_values(site, branch.body, other)) is not None:
        yield Skipping(branch, [], ast.UnaryOp(ast.Not(), branch.test), other, otherwise)


def _plain_values(site: Site, idle: list[ast.stmt], work: list[ast.stmt]) -> dict[str, ast.expr] | None:
    """Return what a branch gives, if it only hands values on, and the work leaves the function just if it does."""
    if jumps(work[:-1], ast.Return) or isinstance(work[-1], ast.Return) != always_leaves(work):
        return None
    if always_leaves(work):
        match idle:
            case [ast.Return(ast.Name() as result)]:
                return {RESULT: result}
        return None
    values = {}
    for statement in idle:
        match statement:
            case ast.Assign([ast.Name(name)], value) if not first_effect(value, site.facts.resolve, lambda _: False):
                values[name] = value
            case _:
                return None
    is_apart = len(values) == len(idle) and values.keys().isdisjoint(read([*values.values()]))
    return values if is_apart and not jumps(work, ast.Return) else None


def operand_code(site: Site, test: ast.expr) -> str:
    """Return a test as an operand of `and`."""
    if test not in site.parents and isinstance(test, ast.UnaryOp):
        return f"not {operand_code(site, test.operand)}"
    return site.atom(test) if isinstance(test, ast.BoolOp | ast.IfExp | ast.NamedExpr) else site.code(test)
