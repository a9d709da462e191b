"""Finds an operator in a branch or loop that puts a condition on a size. Export checks it even if they do not run."""

from __future__ import annotations

from collections.abc import Iterator, Set

import sympy

from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.patchset import PatchSet
from autofix.targets.base import operator_of, value_of
from autofix.torch_private import is_unbacked, symbolic
from autofix.torch_private.stacks import is_python_test

_SMALL_SIZES = range(5)


def hoisted_checks(program: Program, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each one. Forcing a test leaves the sizes as they are, so only an input that fails it would show it."""
    checks = (node.args[0] for node in program.exported.graph.nodes if operator_of(node) == "_assert_scalar")
    always = {symbolic(value_of(each)) for each in checks}
    never_zero = {size for each in always for size in _kept_from_zero(each)}
    for condition, stack in program.guards.watch.branch_checks.items():
        if not is_python_test(stack) and (condition in always or never_zero & _kept_from_zero(condition)):
            message = "export checks a size here even if this branch or loop does not run; select the rows inside it"
            yield Obstacle(Kind.MISMATCH, message, model_frames(stack, patches))


def untaken_checks(program: Program, patches: PatchSet, lines: Set[tuple[str, int]]) -> Iterator[Obstacle]:
    """Yield each operator on these lines of the original, which a fix always runs, that refuses a short selection."""
    for condition, stack in program.guards.watch.outer_checks.items() if lines else ():
        if is_python_test(stack) or not _refuses_small_size(condition):
            continue
        frames = model_frames(stack, patches)
        if any((x.function.path, patches.patch(x.function.path).original_line(x.line)) in lines for x in frames):
            message = "export checks a size here even if this branch is not taken; select the rows inside it"
            yield Obstacle(Kind.MISMATCH, message, frames)


def _refuses_small_size(condition: sympy.Basic) -> bool:
    (size,) = condition.free_symbols
    try:
        outcomes = [condition.xreplace({size: sympy.Integer(x)}) for x in _SMALL_SIZES if size.is_integer]
    except ZeroDivisionError:
        return True
    return sympy.false in outcomes


def _kept_from_zero(condition: sympy.Basic | None) -> set[sympy.Basic]:
    if not isinstance(condition, sympy.Rel) or not all(each.is_Atom for each in condition.args):
        return set()
    sizes = filter(is_unbacked, condition.free_symbols)
    return {size for size in sizes if condition.xreplace({size: sympy.Integer(0)}) == sympy.false}
