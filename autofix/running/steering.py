"""Moves an input's floats by gradient descent, until a comparison holds nowhere, everywhere, or in all places but one.

Drawn values seldom empty a selection such as `x[1:][x[1:] < x[:-1]]`, and that is where rewrites tend to break.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from autofix.deadline import check_time, time_limit
from autofix.inputs.choices import RandomChoices
from autofix.inputs.sample import Sample
from autofix.inputs.space import InputSpace
from autofix.inputs.values import Draw, Floats
from autofix.running.cost import Meter, TooCostly
from autofix.running.margins import Margins, Place
from autofix.running.reference import Reference
from autofix.torch_private.contexts import leaving_vmap

OPERATIONS_PER_INPUT = 100
"""What all descents together may spend, for each input of the run."""
OPERATIONS_PER_STEP = 50
"""What a step costs beside the model."""
FEWEST_STEPS, MOST_STEPS = 50, 120
AIM, CLEARANCE = 0.05, 1e-3
"""How far past its threshold a value is pulled, and must get, as shares of the first margins. Rounding is far less."""


@dataclass(frozen=True)
class _Goal:
    sign: int
    """Whether the test is to be true, or false."""
    but_one: bool
    in_first_row: bool

    def margins(self, calls: list[torch.Tensor]) -> torch.Tensor:
        """Return numbers that are all positive once the goal is met."""
        parts = [each[0] if self.in_first_row and each.dim() > 1 else each for each in calls]
        margins = self.sign * torch.cat([each.flatten() for each in parts])
        margins = margins[margins.isfinite()]
        if not self.but_one or not margins.numel():
            return margins
        return torch.where(torch.arange(len(margins), device=margins.device) == margins.argmin(), -margins, margins)

    def is_open(self, calls: list[torch.Tensor]) -> bool:
        """Tell whether it applies to a test of this shape, and is not met already."""
        has_rows, margins = calls[0].dim() > 1 and 1 < len(calls[0]) < calls[0].numel(), self.margins(calls)
        return (has_rows or not self.in_first_row) and len(margins) > self.but_one and bool((margins <= 0).any())


_GOALS = [_Goal(sign, but_one, row) for row in (False, True) for but_one in (False, True) for sign in (-1, 1)]


class _Stop(Exception):
    """Ends a descent, with the input if that meets the goal."""


def affordable_steps(reference: Reference, count: int) -> int:
    """Return how many watched runs of the model a search may spend, beside `count` inputs."""
    affordable = reference.budget.seconds / max(3 * reference.cost.seconds, 1e-9)
    return int(min(count * OPERATIONS_PER_INPUT / (reference.cost.operations + OPERATIONS_PER_STEP), affordable))


def steered_samples(reference: Reference, space: InputSpace, count: int, seed: int) -> Iterator[Sample]:
    """Yield inputs of the example's shapes, as far as the budget of a run with `count` inputs reaches."""
    floats = {index: values for index, values in space.values.items() if isinstance(values, Floats)}
    steps = affordable_steps(reference, count)
    if not floats or steps < FEWEST_STEPS:
        return
    draw = Draw(RandomChoices(random.Random(seed)), {}, (), (), torch.Generator().manual_seed(seed))
    example, leaves = reference.example, reference.example.leaves
    for index, values in floats.items():
        leaves[index] = values.ordinary(draw, tuple(leaves[index].shape)).to(leaves[index].dtype)
    drawn = replace(example.with_leaves(leaves), borrowed=example.borrowed - floats.keys())
    start = drawn if reference.accepts(drawn) else example
    descent = _Descent(reference, start, floats, steps)
    for goal, (place, calls) in itertools.product(_GOALS, descent.first.items()):
        if goal.is_open(calls) and (found := descent.toward(place, goal)):
            yield found


class _Descent:
    def __init__(self, reference: Reference, start: Sample, floats: dict[int, Floats], steps: int) -> None:
        self._reference, self._start, self._floats, self._steps = reference, start, floats, steps
        self._runner = reference.runner(reference.copy())  # its buffers may become part of a graph
        self.first = self._margins(self._sample(self._origin()))

    def _origin(self) -> list[torch.Tensor]:
        """The variables, in units of each input's usual size."""
        leaves = self._start.leaves
        return [(leaves[index].float() / values.scale).requires_grad_() for index, values in self._floats.items()]

    @torch.enable_grad()
    def _sample(self, variables: list[torch.Tensor]) -> Sample:
        leaves = self._start.fresh().leaves
        for (index, values), each in zip(self._floats.items(), variables):
            leaves[index] = ((each.abs() if values.is_positive else each) * values.scale).to(leaves[index].dtype)
        return self._start.with_leaves(leaves)

    def _margins(self, sample: Sample) -> dict[Place, list[torch.Tensor]]:
        check_time()
        runner, margins = self._runner, Margins()
        with torch.enable_grad():
            inputs = sample.to(runner.device)
            inputs = inputs.with_leaves([x.clone() if isinstance(x, torch.Tensor) else x for x in inputs.leaves])
        # The tests before a failure still show the way. Whether the original takes the result is decided later.
        with contextlib.suppress(Exception, TooCostly), runner.fresh_state(), torch.no_grad(), leaving_vmap():
            limits = time_limit(self._reference.seconds), Meter(self._reference.budget.usual)
            with limits[0], limits[1], torch.sparse.check_sparse_tensor_invariants(), margins:
                runner.function(*inputs.args, **inputs.kwargs)
        return dict(margins.by_place)

    def toward(self, place: Place, goal: _Goal) -> Sample | None:
        variables, unit = self._origin(), float(goal.margins(self.first[place]).detach().abs().median()) or 1.0
        end = max(self._steps - MOST_STEPS, 0)
        optimizer = torch.optim.LBFGS(
            variables, max_iter=MOST_STEPS, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
        )

        def loss() -> torch.Tensor:
            if self._steps <= end:
                raise _Stop(None)
            self._steps -= 1
            sample = self._sample(variables)
            margins = goal.margins(self._margins(sample)[place]) / unit
            if (margins > CLEARANCE).all():
                raise _Stop(sample.fresh())
            shortfall = (AIM - margins).relu().square().sum()
            for each, gradient in zip(variables, torch.autograd.grad(shortfall, variables, materialize_grads=True)):
                each.grad = gradient.nan_to_num(0, 0, 0)
            return shortfall.detach()

        try:
            optimizer.step(loss)
        except _Stop as stop:
            found: Sample | None = stop.args[0]
            return found if found and all(found.leaves[index].isfinite().all() for index in self._floats) else None
        except (RuntimeError, KeyError):  # an operator without a gradient, or a test that no longer runs
            pass
        return None
