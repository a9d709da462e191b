"""Tells when the shapes foretell an input's cost. It then needs no meter, which quadruples a small model's time."""

from __future__ import annotations

import torch

from autofix.inputs.sample import Sample
from autofix.running.cost import Cost, Meter

RUNS_TO_TRUST = 16
MARGIN = 3
NEGLIGIBLE = Cost(50, 1e5, 1e6, 1e5)


class Forecast:
    def __init__(self) -> None:
        self._hits, self._has_missed = 0, False
        self._largest: dict[int, float] = {}
        """For each integer input, its largest value in a metered run."""

    def learn(self, sample: Sample, estimate: Cost, meter: Meter) -> None:
        """Note how a metered run compared with its estimate."""
        self._has_missed |= meter.reads_numbers or meter.cost.exceeds(estimate.times(MARGIN, NEGLIGIBLE))
        self._hits += 1
        for index, value in _integers(sample).items():
            self._largest[index] = max(self._largest.get(index, 0), value)

    def stays_within(self, limit: Cost, sample: Sample, estimate: Cost) -> bool:
        """Tell whether the input is like those whose cost was foretold, and far from the limit."""
        if self._has_missed or self._hits < RUNS_TO_TRUST or sample.traits:
            return False
        is_usual = all(value <= self._largest.get(index, 0) for index, value in _integers(sample).items())
        return is_usual and not estimate.times(MARGIN, NEGLIGIBLE).exceeds(limit)


def _integers(sample: Sample) -> dict[int, float]:
    """Return the largest magnitude in each input of integers. No operator shows `tolist()` reading one."""
    tensors = {index: torch.as_tensor(x) for index, x in enumerate(sample.leaves) if isinstance(x, torch.Tensor | int)}
    whole = {index: x for index, x in tensors.items() if x.numel() and not (x.is_floating_point() or x.is_complex())}
    return {index: float(x.double().abs().max()) for index, x in whole.items()}
