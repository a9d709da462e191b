"""Tells whether a number that settles a draw, as the 0 in `draw * 0` does, is the same for every input."""

from __future__ import annotations

import ast
import sys
import traceback

from autofix.frames import frame_position, is_model_code
from autofix.observe.facts import facts_of
from autofix.running.suite import Suite
from autofix.source.locate import Frame, in_current_text, locate
from autofix.source.patchset import PatchSet


class FixedOperands:
    """Facts take runs of their own. So a number is trusted during a run, and looked into afterwards."""

    def __init__(self, suite: Suite, patches: PatchSet) -> None:
        self._suite, self._patches = suite, patches
        self._asked: set[tuple[Frame | None, float]] = set()
        self._from_inputs: set[tuple[Frame | None, float]] = set()

    def trusts(self, *numbers: float) -> bool:
        """Tell whether these operands of the expression that the model now evaluates may be taken as they are."""
        place = self._running()
        self._asked |= (operands := {(place, each) for each in numbers})
        return self._from_inputs.isdisjoint(operands)

    def withdraws_trust(self) -> bool:
        """Tell whether the inputs may change a number that was trusted. It is not trusted again."""
        found = {each for each in self._asked - self._from_inputs if not self._is_static(*each)}
        self._asked, self._from_inputs = set(), self._from_inputs | found
        return bool(found)

    def _running(self) -> Frame | None:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if is_model_code(filename := frame.f_code.co_filename):
                first, *rest = frame_position(frame.f_code, frame.f_lasti)
                place = locate(filename, first or line, *rest)
                return place and in_current_text(place, filename, self._patches)
        return None

    def _is_static(self, place: Frame | None, number: float) -> bool:
        if place is None:
            return False
        facts, nodes = facts_of(self._suite, self._patches, place.function), self._patches.function(place.function)
        *_, node = (x for x in ast.walk(nodes) if isinstance(x, ast.expr | ast.stmt) and place.within(x))
        operands = (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr | ast.keyword))
        # One that no run has shown may be the number too.
        holding = [x for x in operands if number in ([value.plain for value in facts.values(x)] or [number])]
        return bool(holding) and all(map(facts.is_static, holding))
