"""Moves an input's integers until two values that the code compares or subtracts are equal.

Drawn ids seldom meet a test such as `last[user] == item`, and gradients do not reach integers.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from autofix.inputs.sample import Sample
from autofix.inputs.values import Integers
from autofix.observe.probes import executed_functions, probed
from autofix.running.cost import Meter
from autofix.running.steering import affordable_steps
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet

FEWEST_RUNS, MOST_RUNS, CORRECTIONS = 20, 150, 3
LONGEST_STEP = 2**24
MOST_GAPS = 4096
"""Of one comparison in one run."""
_CALLS = ("eq", "ne", "equal", "not_equal", "array_equal", "isin")
_ORDERS = ast.Lt | ast.LtE | ast.Gt | ast.GtE


@dataclass(frozen=True)
class _Pair:
    left: ast.expr
    right: ast.expr
    is_order: bool = False


@dataclass(frozen=True)
class _Point:
    sample: Sample
    gaps: dict[_Pair, torch.Tensor]
    """Left less right, over all entries and calls. Empty if the original rejects the input, or the runs are spent."""

    def has(self, pair: _Pair, like: torch.Tensor) -> bool:
        return pair in self.gaps and self.gaps[pair].shape == like.shape

    def outcomes(self) -> Any:
        signs = ((pair, gap.sign() if pair.is_order else gap == 0) for pair, gap in self.gaps.items())
        return self.sample.elements(), frozenset((pair, *each.unique().tolist()) for pair, each in signs)


@dataclass(frozen=True)
class _Aim:
    """Some entries of a pair's gap, and the entries of an input that are to take them to the goal."""

    pair: _Pair
    entries: torch.Tensor
    goal: Any
    """0, or for an order also the first value past it."""
    slope: torch.Tensor
    leaf: int
    direction: torch.Tensor

    def left_at(self, point: _Point) -> torch.Tensor:
        return self.goal - point.gaps[self.pair][self.entries]


def equal_samples(suite: Suite) -> Iterator[Sample]:
    """Yield inputs that make a new set of pairs equal. Each is a start for more, since tests nest and join."""
    values = {at: x for at, x in suite.space.values.items() if isinstance(x, Integers) and not x.is_lengths}
    runs = min(affordable_steps(suite.reference, suite.count), MOST_RUNS)
    if not values or runs < FEWEST_RUNS:
        return
    solver, plain = _Solver(suite, values, runs), (case.sample for case in suite.cases if not case.sample.traits)
    starts = [solver.at(each) for each in dict.fromkeys([suite.reference.example, min(plain, key=Sample.elements)])]
    known = {each.outcomes() for each in starts}
    for found in (each for start in starts for each in solver.moves(start)):
        if found.outcomes() not in known:
            known.add(found.outcomes())
            starts.append(found)
            yield found.sample


def _pairs(function: ast.AST) -> Iterator[_Pair]:
    for node in ast.walk(function):
        match node:
            case ast.Compare(left, tests, rights):
                for test, sides in zip(tests, itertools.pairwise([left, *rights])):
                    if not isinstance(test, ast.Is | ast.IsNot):
                        yield _Pair(*sides, isinstance(test, _ORDERS))
            case ast.BinOp(left, ast.Sub(), right) if not isinstance(right, ast.Constant):
                yield _Pair(left, right)
            case ast.Call(ast.Attribute(owner, name), [*operands]) if name in _CALLS and operands:
                if not any(isinstance(each, ast.Starred) for each in operands):
                    yield _Pair([owner, *operands][-2], operands[-1])


def _integers(value: Any) -> torch.Tensor | None:
    if isinstance(value, list | tuple | set | frozenset | dict | range):
        items = list(itertools.islice(value, MOST_GAPS))
        value = numpy.array(items) if all(type(each) is int for each in items) else None
    if type(value) is int or isinstance(value, numpy.integer | numpy.ndarray):
        value = torch.tensor(value)
    is_integral = isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())
    return value.to("cpu", torch.int64, copy=True) if is_integral and value.dtype != torch.bool else None


class _Solver:
    def __init__(self, suite: Suite, values: dict[int, Integers], runs: int) -> None:
        self._values, self._runs, self._limit = values, runs, suite.reference.budget.usual
        pairs = {key: [*_pairs(each)] for key, each in executed_functions(suite, PatchSet()).items()}
        self._ended_by: dict[ast.expr, list[_Pair]] = defaultdict(list)
        for pair in itertools.chain(*pairs.values()):
            self._ended_by[pair.right].append(pair)
        operands = {
            key: [x for pair in found for x in (pair.left, pair.right)] for key, found in pairs.items() if found
        }
        self._latest: dict[ast.expr, torch.Tensor | None] = {}
        self._seen: dict[_Pair, list[int]] = defaultdict(list)
        self._runner = probed(suite, PatchSet(), operands, self._see) if operands else None

    def _see(self, node: ast.expr, value: Any) -> None:
        # Not every value has a tensor: an integer may pass int64, and a tensor may be sparse or under vmap.
        self._latest[node] = None
        with contextlib.suppress(RuntimeError, TypeError, ValueError, OverflowError):
            right = self._latest[node] = _integers(value)
            for pair in self._ended_by[node]:
                if (left := self._latest.get(pair.left)) is not None and right is not None:
                    is_aligned = all(a == b or 1 in (a, b) for a, b in zip(left.shape[::-1], right.shape[::-1]))
                    gap = left - (right if is_aligned else right.flatten()[:1])  # of a set, one member will do
                    self._seen[pair] += gap.flatten()[: MOST_GAPS - len(self._seen[pair])].tolist()

    def at(self, sample: Sample) -> _Point:
        self._runs -= 1
        self._seen.clear()
        if self._runs < 0 or not self._runner or self._runner(sample, Meter(self._limit)).error is not None:
            return _Point(sample, {})
        return _Point(sample, {pair: torch.tensor(gaps, dtype=torch.int64) for pair, gaps in self._seen.items()})

    def moves(self, start: _Point) -> Iterator[_Point]:
        """Yield inputs that differ in one entry of one tensor, or in all of its entries, and close a gap."""
        for leaf in self._values if start.gaps else ():
            places = torch.arange(count := start.sample.leaves[leaf].numel())
            singles = [places == place for place in (0, count - 1)] if count > 1 else []
            for direction in (places >= 0, *singles) if count else ():
                yield from self._along(start, leaf, direction)

    def _along(self, start: _Point, leaf: int, direction: torch.Tensor) -> Iterator[_Point]:
        """A long step shows the slope behind `ids // 1000`, and leaves room on both sides for `ids % 1000`."""
        moving, ceiling = start.sample.leaves[leaf].flatten()[direction], self._values[leaf].ceiling
        up, down = ceiling - int(moving.max()), int(moving.min())
        short, long = (1, min(up, LONGEST_STEP) // 2) if up > down else (-1, -min(down, LONGEST_STEP) // 2)
        steps = {step: self._moved(start, leaf, direction * step) for step in dict.fromkeys((short, long)) if step}
        for pair, gap in start.gaps.items():
            alike = {step: each for step, each in steps.items() if each.has(pair, like=gap)}
            slopes = ((each.gaps[pair] - gap).double() / step for step, each in alike.items())
            if (slope := next((each for each in slopes if each.any()), None)) is None:
                continue
            # Entries that line up with the tensor's own each take their own step.
            is_entrywise = len(slope) == len(direction) and bool((direction & (slope != 0)).all())
            aimed = direction if is_entrywise else torch.arange(len(slope)) == (slope != 0).int().argmax()
            for goal in (0, -gap[aimed].sign())[: 1 + pair.is_order] if gap[aimed].any() else ():
                aim = _Aim(pair, aimed, goal, slope[aimed], leaf, direction)
                tries = (self._closed(each, aim) for each in (start, *[*alike.values()][1:]))
                yield from itertools.islice(filter(None, tries), 1)

    def _closed(self, point: _Point, aim: _Aim) -> _Point | None:
        for _ in range(CORRECTIONS):
            last, left = point, aim.left_at(point)
            point = self._moved(last, aim.leaf, aim.direction * (left / aim.slope).round().long())
            if not point.has(aim.pair, like=last.gaps[aim.pair]) or aim.left_at(point).abs().sum() >= left.abs().sum():
                break
            if not aim.left_at(point).any():
                return point
        return None

    def _moved(self, point: _Point, leaf: int, steps: torch.Tensor) -> _Point:
        leaves, values = point.sample.leaves, self._values[leaf]
        given = leaves[leaf]
        moved = (given + steps.reshape(given.shape)).clamp(min(values.lowest, 0), values.ceiling)
        leaves[leaf] = moved.to(given.dtype)
        sample = replace(point.sample.with_leaves(leaves), choices={})
        return self.at(sample.all_borrowed() if sample.borrowed else sample)  # a value may have passed to another leaf
