"""Puts values that the model computes on the thresholds of its rewritten tests."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from autofix.inputs.sample import Sample, Trait, is_float
from autofix.observe.coverage import Watched, truth
from autofix.observe.probes import probed
from autofix.running.suite import Suite

HALVINGS = 32
PAIRS = 3


def on_boundaries(suite: Suite, watched: Sequence[Watched]) -> Iterator[Sample]:
    """Yield the two neighbours between which a comparison of floats turns. Often one lies exactly on its threshold."""
    for each in watched:
        if any(isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in ast.walk(each.node)):
            yield from _neighbours(suite, each) if isinstance(each.node, ast.expr) else ()


def _neighbours(suite: Suite, watched: Watched) -> Iterator[Sample]:
    seen: list[Any] = []
    runner = probed(suite, watched.patches, {watched.function: [watched.node]}, lambda _, x: seen.append(truth(x)))

    def outcomes(sample: Sample) -> list[Any] | None:
        seen.clear()
        return None if runner(sample).error else list(seen)

    found = 0
    for case in [case for case in suite.observed if not case.sample.traits][: 2 * PAIRS]:
        near, start = case.sample, outcomes(case.sample)
        others = (_scaled(near, factor) for factor in (-1, 0.01, 100))
        far = next((each for each in others if outcomes(each) not in (start, None)), None)
        for _ in range(HALVINGS if far else 0):
            middle = _halfway(near, far)
            near, far = (middle, far) if outcomes(middle) == start else (near, middle)
        if far:
            yield from (replace(each, traits=frozenset({Trait.THRESHOLD})) for each in (near, far))
            if (found := found + 1) == PAIRS:
                return


def _scaled(sample: Sample, factor: float) -> Sample:
    return sample.with_leaves([leaf * factor if is_float(leaf) else leaf for leaf in sample.leaves])


def _halfway(first: Sample, second: Any) -> Sample:
    return first.with_leaves([(a + b) / 2 if is_float(a) else a for a, b in zip(first.leaves, second.leaves)])
