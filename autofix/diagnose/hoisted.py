"""Finds an operator in a branch that needs rows. Export checks for them even where the branch is not taken."""

from __future__ import annotations

from collections.abc import Iterator

import sympy

from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.patchset import PatchSet
from autofix.targets.base import operator_of, value_of
from autofix.torch_private import is_unbacked, symbolic
from autofix.torch_private.stacks import is_python_test


def hoisted_checks(program: Program, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each one. Forcing a test leaves the sizes as they are, so only an input with no rows would show it."""
    checks = (node.args[0] for node in program.exported.graph.nodes if operator_of(node) == "_assert_scalar")
    always_needed = {size for each in checks for size in _kept_from_zero(symbolic(value_of(each)))}
    for condition, stack in program.guards.watch.inequalities.items():
        is_in_branch = any(frame[0].endswith("cond.py") for frame in stack)
        if is_in_branch and not is_python_test(stack) and always_needed & _kept_from_zero(condition):
            message = "export needs rows here even where this branch is not taken; select them inside the branch"
            yield Obstacle(Kind.MISMATCH, message, model_frames(stack, patches))


def _kept_from_zero(condition: sympy.Basic | None) -> set[sympy.Basic]:
    if not isinstance(condition, sympy.Rel) or not all(each.is_Atom for each in condition.args):
        return set()
    sizes = filter(is_unbacked, condition.free_symbols)
    return {size for size in sizes if condition.xreplace({size: sympy.Integer(0)}) == sympy.false}
