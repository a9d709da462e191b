"""Rewrites a loop's body without `break`, `continue` and `return`: a flag says that the loop is over."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from autofix.analysis.liveness import JUMPS, always_leaves, jumps
from autofix.patterns.branches.predicates import Predicates
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


def stops_early(loop: ast.For | ast.While) -> bool:
    return bool(jumps(loop.body, ast.Break, ast.Return))


def without_jumps(
    site: Site,
    body: Sequence[ast.stmt],
    done: str,
    replace: Mapping[ast.AST, str],
    rest: Sequence[Sequence[ast.stmt]] = (),
) -> str:
    """`rest` is what follows `body` in the iteration, unless it jumps."""
    position = next((index for index, statement in enumerate(body) if jumps(statement, *JUMPS)), None)
    if position is None:
        return lines(site.block(body, replace), without_jumps(site, rest[0], done, replace, rest[1:]) if rest else "")
    before, jumping, rest = site.block(body[:position], replace), body[position], [body[position + 1 :], *rest]
    if not isinstance(jumping, ast.If):
        if not isinstance(jumping, JUMPS):
            raise Decline("the loop is left from inside a `with`, a `try` or an inner loop")
        return lines(before, "" if isinstance(jumping, ast.Continue) or not done else f"{done} = True")
    is_last = not any(rest) and not jumping.orelse
    if (
        is_last
        and done
        and isinstance(jumping.body[0], ast.Break | ast.Return)
        and not site.facts.is_static(jumping.test)
    ):
        return lines(before, f"{done} = {Predicates(site, dict(replace)).of(jumping.test).as_flag()}")
    taken, other = (
        without_jumps(site, side, done, replace, () if always_leaves(side) else rest)
        for side in (jumping.body, jumping.orelse)
    )
    if not taken:
        return lines(before, block(f"if not {site.atom(jumping.test, replace)}", other) if other else "")
    return lines(before, block(f"if {site.code(jumping.test, replace)}", taken), block("else", other) if other else "")


def aftermath(site: Site, loop: ast.For | ast.While, done: str) -> str:
    """What must run after the loop: its `return`, if it left by one, and its `else`."""
    returns, breaks = jumps(loop.body, ast.Return), jumps(loop.body, ast.Break)
    if len({ast.unparse(each) for each in returns}) > 1 or (returns and breaks):
        raise Decline("the loop is left in more than one way")
    otherwise = site.block(loop.orelse)
    if returns:
        siblings = site.siblings(loop)
        following = loop.orelse or siblings[siblings.index(loop) + 1 :]
        if following and ast.unparse(following[0]) == ast.unparse(returns[0]):
            return otherwise
        leaving = ast.unparse(returns[0])
        is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
        return leaving if is_endless else lines(block(f"if {done}", leaving), otherwise)
    return block(f"if not {done}", otherwise) if otherwise and breaks else otherwise
