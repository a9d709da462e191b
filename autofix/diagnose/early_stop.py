"""Ends an export that can no longer give a program that holds."""

from __future__ import annotations

from dataclasses import replace

import sympy

from autofix.diagnose.guards import Guards
from autofix.diagnose.obstacle import Obstacle
from autofix.inputs.sample import Sample
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.torch_private.watch import ExportWatch

LONG_EXPORT = 2500
"""Up to this much work an export runs on past a guard, since the fix for a later error often removes that too."""


class Stopped(BaseException):
    """Not an Exception, so that neither torch nor the model can swallow it."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class EarlyStop:
    """Raises Stopped at a pinned size, and in a long export at any guard that turns a valid input away."""

    def __init__(self, watch: ExportWatch, suite: Suite, patches: PatchSet) -> None:
        self._watch, self._suite, self._patches = watch, suite, patches
        self._seen = 0, False

    def __call__(self) -> None:
        watch, is_long = self._watch, self._watch.work > LONG_EXPORT
        if (len(watch.guards), is_long) == self._seen:
            return
        may_pin = any(isinstance(each.expression, sympy.Eq) for each in watch.guards[self._seen[0] :])
        self._seen = len(watch.guards), is_long
        guards = Guards(watch, self._suite.shapes, self._patches)
        if not self._suite.is_filled:
            if may_pin and (pin := guards.pinned()):
                raise Stopped(pin)
            return
        if may_pin and (found := guards.pinning(case.sample for case in self._suite.cases)) and found.pins_a_size:
            raise Stopped(found)
        if is_long and (sample := turned_away(guards, self._suite, not self._suite.is_changed_by(self._patches))):
            found = guards.violated_by([sample])
            assert found is not None
            # Nested remainders are what most often keeps sympy busy.
            raise Stopped(replace(found, sources=guards.remainders()))


def turned_away(guards: Guards, suite: Suite, is_original: bool) -> Sample | None:
    """An input that the first guard to fail excludes."""
    samples = (case.sample for case in suite.cases)
    return guards.breaking(each for each in samples if not (is_original and is_merely_tiny(guards, suite, each)))


def is_merely_tiny(guards: Guards, suite: Suite, sample: Sample) -> bool:
    """Nearly every model with a stride refuses such inputs. That alone is no reason to rewrite it."""
    return suite.is_tiny(sample) and guards.are_torchs_own(sample)
