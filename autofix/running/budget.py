"""How many inputs a model can afford, and how costly each may be."""

from __future__ import annotations

from autofix.running.cost import Cost

MOST_INPUTS, FEWEST_INPUTS = 200, 6
SECONDS = 1.5
"""Nominal, for one pass of the original over all inputs."""
SECONDS_PER_OPERATION = 1e-3
"""More for a model that takes long to export."""
FEW_OPERATIONS = 100
LARGEST_TENSOR = 1.6e7
DRAWN_ELEMENTS = 4e6
"""For an input whose sizes are drawn. It is made before its cost is known, and most such inputs are dropped."""
HELD_ELEMENTS = 1e8
"""For all inputs together. A decoding step is cheap to run, but its cache is large."""


class Budget:
    def __init__(self, example: Cost, input_elements: int = 0) -> None:
        self.seconds = SECONDS + SECONDS_PER_OPERATION * example.operations
        affordable = min(self.seconds / max(example.seconds, 1e-9), HELD_ELEMENTS / max(input_elements, 1))
        self._share = min(affordable / MOST_INPUTS, 1)
        self.is_tight = self._share < 1
        """Whether the whole model is too costly to run on the usual number of inputs."""
        self.inputs = self.scaled(MOST_INPUTS, FEWEST_INPUTS)
        self.is_small = example.operations <= FEW_OPERATIONS
        self.beside_a_generator = self.inputs if self.is_small else min(self.inputs, MOST_INPUTS // 2)
        """How many inputs autofix draws, and as many come from the user's generator."""
        factor = min(max(self.seconds / max(example.seconds, 1e-9), 2.1), 6)
        operations, largest = max(30 * example.operations, 20_000), max(1.6 * example.largest, LARGEST_TENSOR)
        self.most = example.times(factor, Cost(operations, 2e8, 4e10))._replace(largest=largest)
        """For an input at the end of a range, or aimed at a guard."""
        factor = max(6 * self._share, 1.6)
        self.usual = example.times(factor, Cost(operations, 1e7, 5e8))._replace(largest=largest)
        self.cheap = example.times(3 if self._share > 0.2 else 1.05, Cost(2000, 2e6, 1e8, LARGEST_TENSOR))
        """For an input that facts and quick checks run again and again."""

    def scaled(self, count: int, least: int) -> int:
        """Return the part of a count of whole runs that this model can afford."""
        return max(int(count * self._share), min(least, count))
