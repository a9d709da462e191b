"""Ends an export that can no longer give a program that holds."""

from __future__ import annotations

from collections.abc import Callable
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
LONG_DECOMPOSITION = 1000
"""Up to this much work it runs to its end, and the program shows whether it enforces a guard."""


class Stopped(BaseException):
    """Not an Exception, so that neither torch nor the model can swallow it."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class EarlyStop:
    """Raises Stopped at a pinned size, and in a long export at any guard that turns a valid input away."""

    def __init__(self, watch: ExportWatch, suite: Suite, patches: PatchSet, long: int | None = None) -> None:
        self._watch, self._suite, self._patches, self._long = watch, suite, patches, long or LONG_EXPORT
        self._seen = 0, False

    def __call__(self) -> None:
        watch, is_long = self._watch, self._watch.work > self._long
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


def while_decomposing(watch: ExportWatch, suite: Suite, patches: PatchSet) -> Callable[[], None]:
    """Return the checkpoint for the guards that decomposing adds. The author's own code always runs to the end."""
    if watch.work <= LONG_DECOMPOSITION or not suite.is_changed_by(patches):
        return lambda: None
    has_idle_guard = turned_away(Guards(watch, suite.shapes, patches), suite, False)
    return (lambda: None) if has_idle_guard else EarlyStop(watch, suite, patches, LONG_DECOMPOSITION)


def turned_away(guards: Guards, suite: Suite, is_original: bool) -> Sample | None:
    """An input that the first guard to fail excludes."""
    samples = (case.sample for case in suite.cases)
    return guards.breaking(each for each in samples if not (is_original and is_merely_tiny(guards, suite, each)))


def is_merely_tiny(guards: Guards, suite: Suite, sample: Sample) -> bool:
    """Nearly every model with a stride refuses such inputs. That alone is no reason to rewrite it."""
    return suite.is_tiny(sample) and guards.are_torchs_own(sample)
