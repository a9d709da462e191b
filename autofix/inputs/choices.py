"""The source of every decision that draws an input. Decisions have names, so one can be pinned or lowered alone."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hypothesis import strategies

T = TypeVar("T")
FAVOURITE_SHARE = 0.5


@functools.lru_cache(maxsize=8)
def _within(numbers: tuple[int, ...], low: int, high: int) -> list[int]:
    """Cached, since each row of a large batch asks for the same."""
    return [n for n in numbers if low <= n <= high]


class Choices:
    """Takes the pinned value where there is one, and otherwise the simplest."""

    def __init__(self, pinned: Mapping[str, int] | None = None) -> None:
        self._pinned = pinned or {}
        self.made: dict[str, int] = {}

    def integer(self, name: str, low: int, high: int, favourites: Sequence[int] = (), usual: int | None = None) -> int:
        """A value from `low` to `high`: often one of the favourites, and seldom above `usual`."""
        high = max(low, high)
        if name in self._pinned:
            value = min(max(self._pinned[name], low), high)
        else:
            usual = high if usual is None else min(max(usual, low), high)
            value = self._draw(low, usual, high, _within(tuple(favourites), low, high))
        self.made[name] = value
        return value

    def pick(self, name: str, options: Sequence[T]) -> T:
        """One of the options; the first is the simplest."""
        return options[self.integer(name, 0, len(options) - 1)]

    def one_in(self, name: str, count: int) -> bool:
        return self.integer(name, 0, count - 1) == count - 1

    def _draw(self, low: int, usual: int, high: int, favourites: list[int]) -> int:
        return low


class RandomChoices(Choices):
    def __init__(self, rng: random.Random, pinned: Mapping[str, int] | None = None) -> None:
        super().__init__(pinned)
        self._rng = rng

    def _draw(self, low: int, usual: int, high: int, favourites: list[int]) -> int:
        if favourites and self._rng.random() < FAVOURITE_SHARE:
            return self._rng.choice(favourites)
        return self._rng.randint(low, high if self._rng.random() < 0.1 else usual)


class HypothesisChoices(Choices):
    def __init__(self, draw: Callable[[strategies.SearchStrategy[Any]], Any]) -> None:
        super().__init__()
        self._draw_from = draw

    def _draw(self, low: int, usual: int, high: int, favourites: list[int]) -> int:
        if favourites and self._draw_from(strategies.booleans()):
            return int(self._draw_from(strategies.sampled_from(favourites)))
        return int(self._draw_from(strategies.integers(low, usual)))
