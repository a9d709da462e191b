"""Draws sequences of calls, and compares a module or program with the original over them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies

from autofix.inputs import generate
from autofix.inputs.sample import Sample, Trait
from autofix.job import Job
from autofix.observe.lineage import Lineage
from autofix.rebuild.state import reachable
from autofix.running.compare import Comparison, no_noise
from autofix.running.placement import on_device
from autofix.running.runner import SEED, Runner
from autofix.running.suite import Suite
from autofix.torch_private import tree_leaves, tree_map_only
from autofix.torch_private.causes import summary
from autofix.verification.variants import one_per_outcome

USUAL_CALLS, MOST_CALLS, LONGEST = 12, 64, 1100
DRAWN = 16
RARE_INPUTS = 24
DRIFT = 10
"""How much wider the tolerance is over a sequence, since rounding errors add up in the state."""
Calls = Sequence[Sample]
Tensors = Mapping[str, torch.Tensor]


class Sequences:
    def __init__(self, job: Job, suite: Suite) -> None:
        self._job, self._suite, self._budget, sizes = job, suite, suite.reference.budget, suite.shapes.sizes_of
        self.plain = [case.sample for case in suite.cheap if not case.sample.traits]
        self.alike = [each for each in self.plain if sizes(each) == sizes(suite.reference.example)]
        """The inputs that have the example's sizes."""
        self.rare = _rare_samples(suite)
        self._known = {case.sample: case.cached for case in suite.cases}

    @functools.cached_property
    def _after_a_change(self) -> dict[str, tuple[Any, Any]]:
        """For each size: the result of a second call in which it has changed, and of that call as a first one."""
        space, reference, found = self._suite.space, self._suite.reference, {}
        sizes = space.shapes.sizes_of(reference.example)
        for name in (symbol.name for symbol in space.free_symbols()):
            near = (sizes[name] + step * space.steps.get(name, 1) for step in (1, -1))
            others = (generate.plainest_at(space, space.following(sizes | {name: size})) for size in near if size > 1)
            if other := next(filter(reference.accepts, filter(None, others)), None):
                found[name] = self.wanted([reference.example, other])[-1], self.wanted([other])[-1]
        return found

    @property
    def steady(self) -> set[str]:
        """Return the sizes that the original does not let change from one call to the next, such as the batch."""
        return {name for name, (second, _) in self._after_a_change.items() if isinstance(second, Exception)}

    def restarting(self) -> set[str]:
        """Return the sizes after a change of which the original seems to have forgotten its state."""
        return {name for name, (a, b) in self._after_a_change.items() if not first_difference(self._job, [a], [b])}

    def _in_line(self, calls: Calls) -> list[Sample]:
        """Return the calls, each redrawn if need be with the first one's steady sizes."""
        space, sizes = self._suite.space, self._suite.shapes.sizes_of
        kept = {name: sizes(calls[0])[name] for name in self.steady}

        def redrawn(number: int, call: Sample) -> Sample:
            if kept.items() <= sizes(call).items():
                return call
            draws = itertools.islice(generate.samples_at(space, space.following(sizes(call) | kept), number), 8)
            return next((each for each in draws if each and not each.traits), calls[0])

        return list(itertools.starmap(redrawn, enumerate(calls)))

    def usual(self) -> Iterator[list[Sample]]:
        """Yield calls that pass the code's small counters, that vary the sizes, and that shrink and grow them."""
        count = self._budget.scaled(self._calls_past_marks(MOST_CALLS), 3)
        yield [self.alike[index // 2 % len(self.alike)] for index in range(count)]
        by_size = sorted(self.plain, key=Sample.elements)
        steps = by_size[:: -max(len(by_size) // self._budget.scaled(USUAL_CALLS, 2), 1)]
        yield from map(self._in_line, (self.plain[:count], steps, steps[::-1]))

    def around_rare(self) -> list[list[Sample]]:
        return [self._in_line([each, self.alike[0], each, each, self.alike[-1]])[1:] for each in self.rare]

    def drawn(self) -> Iterator[list[Sample]]:
        """Yield sequences from Hypothesis, and one that is long enough to pass the counters and capacities."""
        some = strategies.lists(strategies.sampled_from(self.plain), min_size=2, max_size=2 * USUAL_CALLS)
        yield from map(self._in_line, generate.from_strategy(some, self._budget.scaled(DRAWN, 1), self._job.seed))
        if (count := self._budget.scaled(self._calls_past_marks(LONGEST), 3)) > MOST_CALLS:
            smallest = self._in_line(sorted(self.plain, key=Sample.elements)[:USUAL_CALLS])
            yield list(itertools.islice(itertools.cycle(smallest), count))

    def _calls_past_marks(self, most: int) -> int:
        queues = (each for each in reachable(self._suite.reference.pristine) if isinstance(each, deque))
        marks = [*self._suite.constants.sizes()[0], *(each.maxlen or 0 for each in queues)]
        return max([USUAL_CALLS, *(mark + 2 for mark in marks if mark < most)])

    def wanted(self, calls: Calls) -> list[Any]:
        return play(self._suite.reference.run, calls)

    def as_first_calls(self, calls: Calls) -> list[Any]:
        """Return the original's result or error for each call on a fresh module."""
        outcomes = (self._known.get(sample) or self._suite.reference.run(sample) for sample in calls)
        return [each.result if each.error is None else each.error for each in outcomes]

    def difference(
        self, functions: Mapping[str, Callable[..., Any]], has_state: bool, state: Tensors | None = None
    ) -> str:
        """Return how a function first differs from the original. With `state` they take and return it."""
        usual = [*self.usual(), *(self.drawn() if has_state else ())]
        runners = {where: self._suite.reference.runner(function) for where, function in functions.items()}
        for index, calls in enumerate([*usual, *self.around_rare()]):
            want = self.wanted(calls) if has_state else self.as_first_calls(calls)
            for where, runner in runners.items():

                def differs(some: Calls, runner: Runner = runner) -> tuple[int, str] | None:
                    return first_difference(self._job, play(runner, some, state), self.wanted(some))

                found = first_difference(self._job, play(runner, calls, state), want)
                # What an odd input does on a first call has been judged, with the allowances for NaN and ties.
                if found and (index < len(usual) or not differs(calls[1:2])):
                    return f"{where}, {self._shortest(list(calls), found, differs)}"
        return ""

    def _shortest(self, calls: list[Sample], found: tuple[int, str], differs: Callable[[Calls], Any]) -> str:
        """Drop ever fewer calls at a time, for as long as the sequence still differs."""
        calls, trials = calls[: found[0]], self._budget.scaled(MOST_CALLS, 2)
        for width in (len(calls) >> shift for shift in range(1, len(calls).bit_length())):
            start = 0
            while start < len(calls) and trials:
                fewer, trials = calls[:start] + calls[start + width :], trials - 1
                if again := differs(fewer):
                    calls, found = fewer[: again[0]], again
                else:
                    start += width
        sizes = (", ".join(f"{name} = {n}" for name, n in self._suite.shapes.sizes_of(x).items()) for x in calls)
        shown = "; ".join(sizes) if self._suite.shapes.symbols and len(calls) <= 4 else ""
        return found[1] + f" (the calls have {shown})" * bool(shown)


def _rare_samples(suite: Suite) -> list[Sample]:
    """Return the witnesses of each branch outcome, and then inputs with ties, zeros and non-finite values."""
    odd = [case for case in suite.cheap if case.sample.traits & {Trait.THRESHOLD, Trait.NON_FINITE}]
    cases = [*one_per_outcome(suite.cases), *[*suite.witnesses, *odd][: suite.reference.budget.scaled(RARE_INPUTS, 1)]]
    return [case.sample for case in dict.fromkeys(cases)]


def play(runner: Runner, calls: Calls, state: Tensors | None = None) -> list[Any]:
    """Return each call's result, up to and with the first error."""
    with runner.fresh_state():
        return results_of(runner.function, calls, runner.device, state)


class Played:
    """One call's result, with the operators and constants that led to it."""

    def __init__(self, runner: Runner, sample: Sample) -> None:
        with Lineage() as lineage:
            self._results = play(runner, [sample])
        self._lineage = lineage.of(self._results)
        self.error = self._results[0] if isinstance(self._results[0], Exception) else None

    def holds(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in tree_leaves(self._results))

    def differs_from(self, other: Played, job: Job) -> bool:
        """Tell whether the results differ, or might on other values."""
        is_made_otherwise = self._lineage != other._lineage and not other.error
        return is_made_otherwise or bool(first_difference(job, self._results, other._results))


def results_of(
    function: Callable[..., Any], calls: Calls, device: torch.device, state: Tensors | None = None
) -> list[Any]:
    """`play`, but the function keeps what the calls leave in it."""
    results: list[Any] = []
    for sample in calls:
        try:
            with on_device(device):
                result = call(function, sample, device, **{} if state is None else {"state": state})
        except Exception as error:
            return [*results, error]
        result, state = (result, None) if state is None else result
        results.append(tree_map_only(torch.Tensor, torch.clone, result))
    return results


def call(function: Callable[..., Any], sample: Sample, device: torch.device, **more: Any) -> Any:
    inputs = sample.to(device).fresh()
    torch.default_generator.manual_seed(SEED)
    with torch.no_grad():
        return function(*inputs.args, **inputs.kwargs, **more)


def first_difference(job: Job, got: list[Any], want: list[Any]) -> tuple[int, str] | None:
    """Return the number of the first call that differs, and how."""
    for number, (result, expected) in enumerate(zip(got, want), 1):
        if isinstance(expected, Exception):
            break
        if isinstance(result, Exception):
            return number, f"call {number} of a sequence raises {summary(result)}"
        if found := Comparison(job.rtol, job.atol, DRIFT).difference(result, expected, no_noise):
            return number, f"in call {number} of a sequence {found.output} {found.text}"
    return None
