"""The inputs of one run, with the original's outcome on each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.inputs import generate
from autofix.inputs.infer import infer_space
from autofix.inputs.sample import Sample, Trait, describe
from autofix.inputs.shapes import read_shapes
from autofix.inputs.space import InputSpace
from autofix.job import Job
from autofix.observe.calls import CallGraph
from autofix.observe.constants import Constants
from autofix.targets import find_target
from autofix.verification.compare import flatten
from autofix.verification.reference import Reference, eager_failure
from autofix.verification.running import Cost, Outcome, Runner

OBSERVED = 32
SAME_SHAPE = 4
REJECTIONS_KEPT = 24
ATTEMPTS_PER_INPUT = 8
CACHED_ELEMENTS = 20_000_000
CHEAP_ELEMENTS = 2e6
LOOP_WORK = 2e10
LARGE_INPUT_BUDGET = 5e8
"""Elements for unusually large inputs, after which only those aimed at a guard are kept."""


@dataclass(eq=False)
class Case:
    sample: Sample
    cached: Outcome | None
    cost: Cost = Cost(0, 0)
    """Zero if it is much like the example's."""
    took: dict[Any, list[str]] = field(default_factory=dict)
    """How each watched test and loop came out on it."""


class Suite:
    def __init__(self, job: Job, reference: Reference, spec: Any, also_trace: nn.Module | None = None) -> None:
        self.reference, self._job, self.target = reference, job, find_target(job.target)
        self.calls, self.constants = CallGraph(), Constants()
        self.cases: list[Case] = []
        self.rejected: list[Case] = []
        """Inputs that the original's own `raise` or `assert` turns away."""
        self.witnesses: list[Case] = []
        """Cases that show something the first few do not, such as a rare branch."""
        self._cached_elements = self._offered = 0
        self.searched: set[Any] = set()
        """The branches and loops for which further draws have been searched."""
        self.recorded: dict[Any, Any] = {}
        """What the last few observed runs showed, since several sites lie in one function."""
        self._sizes_tried: set[Any] = set()
        self.shapes = read_shapes(reference.pristine, reference.example, spec)
        self._runners = [reference.run, *([reference.runner(also_trace)] if also_trace else [])]
        for module in (reference.pristine, also_trace):
            self.constants.read_module(module or nn.Module())
        self._trace([reference.example])
        if not self.add(reference.example):
            raise InputError(eager_failure(reference.outcome(reference.example).error or RuntimeError()))

    @functools.cached_property
    def space(self) -> InputSpace:
        reference = self.reference
        return infer_space(self.shapes, self.constants, reference.growth, reference.accepts, reference.is_cheap)

    def fill(self) -> None:
        """Draw the run's inputs. The early ones are traced, since they may reach code that the example does not."""
        job, space = self._job, self.space
        early = min(OBSERVED // 2, job.examples)
        self._take(generate.random_samples(space, f"early {job.seed}"), early)
        if self._offered > 4 * len(self.cases) and space.can_mimic():
            space.is_picky = True
            self._take(generate.random_samples(space, f"picky {job.seed}"), early + 1 - len(self.cases))
        early = len(self.cases) - 1
        self._trace(case.sample for case in self.cases[1:])
        self._add_given()
        traced = len(self.cases)
        groups = [
            self._take(generate.edge_samples(space, job.seed), job.examples // 2),
            self._take(generate.hypothesis_samples(space, job.examples // 2 + 1, job.seed), job.examples // 4),
        ]
        drawn = early + sum(map(len, groups))
        groups.append(self._take(generate.random_samples(space, job.seed), job.examples - drawn - SAME_SHAPE))
        # Mixed, so that any leading part is a fair sample.
        given, first = self.cases[early + 1 : traced], self.cases[1 : early + 1]
        mixed = itertools.zip_longest(groups[0], given, first + groups[2], groups[1])
        self.cases[1:] = [case for row in mixed for case in row if case]
        # The example's shapes with other values tell what follows sizes from what follows data.
        self.witnesses += self._take(generate.same_shape_samples(space, job.seed), SAME_SHAPE)
        self._trace(case.sample for case in self.observed if case not in first)

    def aim_at(self, numbers: set[int]) -> None:
        """Add inputs whose sizes lie at numbers that only export brought to light."""
        new = {number for number in numbers if number > 2} - self.constants.thresholds
        self.constants.thresholds |= new
        if new:
            self._take(generate.edge_samples(self.space, self._job.seed, sorted(new)), self._job.examples // 8)

    def add_at(self, sizes: Mapping[str, int], count: int = 1) -> list[Case]:
        """Add inputs of just these sizes, if the original accepts any."""
        key = frozenset(sizes.items()), count
        if key in self._sizes_tried:
            return []
        self._sizes_tried.add(key)
        samples = itertools.islice(generate.samples_at(self.space, sizes, self._job.seed), 3 + 2 * count)
        added = (self.add(sample) for sample in samples if sample and Trait.STRAY not in sample.traits)
        return list(itertools.islice(filter(None, added), count))

    def _add_given(self) -> None:
        job, offered, kept = self._job, 0, 0
        for sample in generate.given_samples(job.inputs, self.reference.example, job.examples, job.seed):
            offered += 1
            if not self.shapes.admits(sample):
                if isinstance(job.inputs, list | tuple):
                    shown = describe(sample, self.shapes.names)
                    raise InputError(
                        f"an example in inputs= lies outside dynamic_shapes, or is laid out otherwise: {shown}"
                    )
                continue
            floats = [leaf for leaf in sample.leaves if isinstance(leaf, torch.Tensor)]
            finite = all(leaf.isfinite().all() for leaf in floats)
            kept += bool(self.add(sample if finite else replace(sample, traits=frozenset({Trait.NON_FINITE}))))
        if offered and not kept and not self.rejected:
            raise InputError(f"none of the {offered} inputs from inputs= fits dynamic_shapes and runs on the original")

    def _take(self, samples: Iterable[Sample | None], count: int) -> list[Case]:
        taken: list[Case] = []
        attempts = ATTEMPTS_PER_INPUT // 2 if self.space.is_picky else ATTEMPTS_PER_INPUT
        for sample in itertools.islice(samples, max(count, 0) * attempts):
            frugal = self.reference.spent_on_large > LARGE_INPUT_BUDGET
            if sample is not None and (case := self.add(sample, frugal)):
                taken.append(case)
                if len(taken) == count:
                    break
        return taken

    def _trace(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            for runner in self._runners:
                self.trace(runner, sample)

    def trace(self, runner: Runner, sample: Sample) -> None:
        runner(sample, self.calls.recording(self.constants.read_frame, runner.held))

    def add(self, sample: Sample, frugal: bool = False) -> Case | None:
        """Keep the input if the original accepts it."""
        self._offered += 1
        outcome = self.reference.outcome(sample, frugal)
        if outcome.error is not None:
            place = outcome.rejection()
            alike = sum(case.cached is not None and case.cached.rejection() == place for case in self.rejected)
            if place and alike < REJECTIONS_KEPT:
                self.rejected.append(Case(sample, outcome))
            return None
        sizes = [leaf.numel() for leaf in flatten(outcome.result).values() if isinstance(leaf, torch.Tensor)]
        self._cached_elements += sum(sizes) + sample.elements()
        self.cases.append(Case(sample, outcome if self._cached_elements < CACHED_ELEMENTS else None, outcome.cost))
        return self.cases[-1]

    def drop_too_heavy_for_loops(self) -> None:
        """A loop operator copies its buffers in each round, so its cost grows with the square of an input."""
        cost = self.reference.cost
        limit = max(LOOP_WORK, 100 * cost.operations * cost.elements)
        self.cases = [c for c in self.cases if c.cost.operations * c.cost.elements <= limit or c in self.witnesses]

    def is_tiny(self, sample: Sample) -> bool:
        """Whether autofix drew it, under a quarter of the example's size on an axis with no declared range."""
        symbols, sizes = self.shapes.symbols, self.shapes.sizes_of(sample).items()
        is_small = any(not symbols[name].declared and 4 * size < symbols[name].example for name, size in sizes)
        return bool(sample.choices) and is_small

    def expected(self, case: Case) -> Outcome:
        return case.cached or self.reference.run(case.sample)

    @property
    def observed(self) -> list[Case]:
        """The few cases that facts and quick checks use."""
        return list(dict.fromkeys([*self.cheap[:OBSERVED], *self.witnesses]))

    @property
    def cheap(self) -> list[Case]:
        """The cases that cost little more than the example; all of them if those are too few."""
        cost = self.reference.cost
        most = Cost(max(3 * cost.operations, 2000), max(3 * cost.elements, CHEAP_ELEMENTS))
        cheap = [c for c in self.cases if c.cost.operations <= most.operations and c.cost.elements <= most.elements]
        return cheap if len(cheap) >= OBSERVED // 2 else self.cases

    def smallest(self, count: int) -> list[Case]:
        return sorted(self.cases, key=lambda case: case.sample.elements())[:count]

    def more_samples(self, count: int) -> Iterator[Sample]:
        """Further draws, not yet screened, for reaching a rare branch."""
        draws = itertools.islice(generate.random_samples(self.space, f"more {self._job.seed}"), count)
        return (sample for sample in draws if sample is not None)

    def ranges(self) -> dict[str, tuple[int, int]]:
        sizes = [self.shapes.sizes_of(case.sample) for case in self.cases]
        return {name: (min(s[name] for s in sizes), max(s[name] for s in sizes)) for name in self.shapes.symbols}
