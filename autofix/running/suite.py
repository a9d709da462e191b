"""The inputs of one run, with the original's outcome on each."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from autofix import progress
from autofix.errors import InputError
from autofix.inputs import feeding, generate
from autofix.inputs.constants import Constants
from autofix.inputs.infer import infer_space
from autofix.inputs.rare_ids import rare_id_samples
from autofix.inputs.sample import Sample, Trait, describe
from autofix.inputs.shapes import Symbol, read_shapes
from autofix.inputs.space import InputSpace
from autofix.job import Job
from autofix.limits import check_sources
from autofix.objects.registry import Registration, paired
from autofix.rebuild.calls import CallGraph
from autofix.running.compare import flatten
from autofix.running.cost import UNLIMITED, Cost, Estimator, Meter
from autofix.running.forecast import Forecast
from autofix.running.reference import Reference, eager_failure
from autofix.running.runner import Outcome, Runner
from autofix.running.stand_ins import Replay
from autofix.running.steering import steered_samples
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.targets import target_of

OBSERVED = 32
SAME_SHAPE = FED_BACK = FEWEST_RARE = 4
FAR_SIZE = 1100
"""For a model of few operations, that size stands for the end of a range that has none."""
REJECTIONS_KEPT = 24
ATTEMPTS_PER_INPUT = 8
CACHED_ELEMENTS = 20_000_000
SEARCHED_ELEMENTS = 500_000
"""For each of the hundreds of inputs that are drawn to reach a rare branch."""
LARGE_INPUT_SECONDS = 0.5
"""Nominal, for unusually large inputs. After that only the ends of ranges and those aimed at a guard are kept."""


@dataclass(eq=False)
class Case:
    sample: Sample
    cached: Outcome | None
    cost: Cost = Cost()
    """Zero if it is much like the example's."""
    took: dict[Any, list[str]] = field(default_factory=dict)
    """How each watched test and loop came out on it."""


class Suite:
    def __init__(
        self,
        job: Job,
        reference: Reference,
        spec: Any,
        solve: Callable[[Suite], Iterable[Sample]],
        also_trace: nn.Module | None = None,
    ) -> None:
        """`solve` yields inputs that only the model's source can lead to."""
        self._solve = solve
        self.reference, self._job, self.target, self.spec = reference, job, target_of(job), spec
        self.is_filled, self.is_padded = False, job.sizes != "exact"
        self.replay = Replay(reference.budget.scaled(2 * OBSERVED, 4))
        is_generated = job.inputs is not None and not isinstance(job.inputs, list | tuple | Iterator)
        self.count = job.examples or (reference.budget.beside_a_generator if is_generated else reference.budget.inputs)
        self._observed = reference.budget.scaled(OBSERVED, 3)
        self._spent_on_large, self._forecast = 0.0, Forecast()
        self.calls, self.constants = CallGraph(), Constants()
        self.globals: dict[str, dict[str, Any]] = {}
        """The live globals of each file whose code ran."""
        self.objects: list[Registration] = []
        """The classes of the objects that the model takes and returns."""
        self.state_attributes: set[str] = set()
        """For a twin: the names of the attributes that hold the state."""
        self.has_left_layouts = False
        """For a twin: whether an input led to a state that it has no tensors for."""
        self.is_respelled = False
        """Whether `spec` describes those in another way than the caller did."""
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
        self.recorders: dict[bool, Any] = {}
        """What has watched all of a costly model's code, by whether that was patched."""
        self.search_work = 0
        """What the exports for this model have cost so far, in traced nodes."""
        self._sizes_tried: set[Any] = set()
        self._too_costly: list[Mapping[str, int]] = []
        self.shapes = read_shapes(reference.pristine, reference.example, spec)
        self._runners = [reference.run, *([reference.runner(also_trace)] if also_trace else [])]
        for module in (reference.pristine, also_trace):
            self.constants.read_module(module or nn.Module())
        outcome, *_ = [runner(reference.example, self._recording(runner)) for runner in self._runners]
        if outcome.error is not None:
            raise InputError(eager_failure(outcome.error))
        self._keep(reference.example, outcome)

    @functools.cached_property
    def space(self) -> InputSpace:
        reference = self.reference
        return infer_space(
            self.shapes,
            self.constants,
            reference.growth(),
            reference.accepts,
            reference.is_cheap,
            reference.budget.is_tight,
            len(reference.example.kwargs["state"]) if self._job.takes_state else 0,
        )

    @functools.cached_property
    def _estimator(self) -> Estimator:
        reference, space, example = self.reference, self.space, self.shapes.sizes_of(self.reference.example)
        probes = {}
        for symbol in space.free_symbols():
            sizes = [space.aligned(symbol, size) for size in (2 * symbol.example, symbol.example // 2)]
            for size in (each for each in sizes[:: -1 if reference.budget.is_tight else 1] if each != symbol.example):
                sample, meter = (
                    generate.plainest_at(space, space.following(example | {symbol.name: size})),
                    Meter(reference.budget.most),
                )
                if sample and reference.outcome(sample, meter).error is None:
                    probes[symbol.name] = size, meter.by_operator
                    break
        return Estimator(example, reference.by_operator, probes)

    def fill(self) -> None:
        """Draw the run's inputs. The early ones are traced, since they may reach code that the example does not."""
        if self.is_filled:
            return
        self.is_filled, job, count, budget = True, self._job, self.count, self.reference.budget
        progress.stage("drawing inputs", count)
        space, same_shape = self.space, budget.scaled(SAME_SHAPE, 2)
        early = min(self._observed // 2, count)
        self._take(generate.random_samples(space, f"early {job.seed}"), early)
        if self._offered > 4 * len(self.cases) and space.can_mimic():
            space.is_picky = True
            self._take(generate.random_samples(space, f"picky {job.seed}"), early + 1 - len(self.cases))
        early = len(self.cases) - 1
        self.trace(case.sample for case in self.cases[1:])
        self._add_given()
        self._add_fed_back()
        traced = len(self.cases)
        groups = [
            self._take(generate.edge_samples(space, job.seed), count // 2, is_aimed=True),
            self._take(generate.hypothesis_samples(space, count // 2 + 1, job.seed), count // 4),
        ]
        drawn = early + sum(map(len, groups))
        groups.append(self._take(generate.random_samples(space, job.seed), count - drawn - same_shape))
        # Mixed, so that any leading part is a fair sample.
        given, first = self.cases[early + 1 : traced], self.cases[1 : early + 1]
        mixed = itertools.zip_longest(groups[0], given, first + groups[2], groups[1])
        self.cases[1:] = [case for row in mixed for case in row if case]
        # The example's shapes with other values tell what follows sizes from what follows data.
        self.witnesses += self._take(generate.same_shape_samples(space, job.seed), same_shape)
        steered = steered_samples(self.reference, space, count, job.seed)
        searches = rare_id_samples(space, self.reference.pristine), steered, self._solve(self)
        rare = [case for samples in searches for case in self._take(samples, max(count // 8, FEWEST_RARE))]
        self.trace(case.sample for case in dict.fromkeys([*self.observed[1:], *rare]) if case not in first)
        check_sources(self.calls.executed)
        for symbol in space.free_symbols():
            self._add_ends(symbol)

    def _add_ends(self, symbol: Symbol) -> None:
        """Add an input at each end of the range, or as near to its upper end as the budget allows."""
        space, (smallest, largest) = self.space, self.ranges()[symbol.name]
        example = self.shapes.sizes_of(self.reference.example)
        if smallest > symbol.low:
            self.add_at(space.following(example | {symbol.name: space.aligned(symbol, symbol.low)}))
        is_small = self.reference.budget.is_small
        if symbol.high is None and not is_small and not self.reference.budget.is_tight:
            return
        top = symbol.high or max(space.reach(symbol), FAR_SIZE * is_small)
        for others in ({each.name: space.aligned(each, each.low) for each in space.free_symbols()}, {}):

            def at(size: int, others: Mapping[str, int] = others) -> dict[str, int]:
                return space.following({**example, **others, symbol.name: space.aligned(symbol, size)})

            def is_beyond(size: int) -> bool:
                return not space.can_draw(at(size)) or self.cost_at(at(size)).exceeds(self.reference.budget.most)

            size = bisect.bisect(range(top + 1), False, lo=largest, key=is_beyond) - 1
            # An estimate can fall short, and the meter then ends the run.
            for each in (size, size * 3 // 4, size // 2):
                if at(each)[symbol.name] <= largest or self.add_at(at(each)):
                    return
                if not self.costs_too_much(at(each)):
                    break

    def aim_at(self, numbers: set[int]) -> None:
        """Add inputs whose sizes lie at numbers that only export brought to light."""
        new = {number for number in numbers if number > 2} - self.constants.thresholds
        self.constants.thresholds |= new
        if new:
            self._take(generate.edge_samples(self.space, self._job.seed, sorted(new)), self.count // 8, is_aimed=True)

    def add_at(self, sizes: Mapping[str, int], count: int = 1) -> list[Case]:
        """Add inputs of just these sizes, if the original accepts any."""
        key = frozenset(sizes.items()), count
        if key in self._sizes_tried:
            return []
        self._sizes_tried.add(key)
        if not self.space.can_draw(sizes):
            self._too_costly.append(sizes)
            return []
        added: list[Case] = []
        for sample in itertools.islice(generate.samples_at(self.space, sizes, self._job.seed), 3 + 2 * count):
            if sample is None or Trait.STRAY in sample.traits:
                continue
            if (outcome := self.reference.outcome(sample)).is_unknown:
                self._too_costly.append(sizes)
                break
            added += filter(None, [self._keep(sample, outcome)])
            if len(added) == count:
                break
        return added

    def costs_too_much(self, sizes: Mapping[str, int]) -> bool:
        """Tell whether `add_at` gave up on these sizes before the original accepted or rejected them."""
        return sizes in self._too_costly

    def _add_given(self) -> None:
        job, offered, kept = self._job, 0, 0
        for sample in generate.given_samples(job.inputs, self.reference.example, self.count, job.seed):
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
            sample = sample if finite else replace(sample, traits=frozenset({Trait.NON_FINITE}))
            kept += bool(self.add(sample, UNLIMITED if isinstance(job.inputs, list | tuple) else None))
        if offered and not kept and not self.rejected:
            raise InputError(f"none of the {offered} inputs from inputs= fits dynamic_shapes and runs on the original")

    def _add_fed_back(self) -> None:
        """Add inputs whose objects the original itself has made, as they are in a decoding loop."""
        example, result = self.reference.example, self.expected(self.cases[0]).result
        for sample in feeding.starts(self.space, result) if any(paired((example.args, example.kwargs), result)) else ():
            outcome = self.reference.outcome(sample)
            for step in range(self.reference.budget.scaled(FED_BACK, 1)):
                if outcome.error is not None:
                    break
                sample = feeding.fed(feeding.beside(self.space, sample, outcome.result, step), outcome.result).fresh()
                if not self.shapes.admits(sample) or not (case := self.add(sample.to(torch.device("cpu")))):
                    break
                outcome = self.expected(case)

    def _take(self, samples: Iterable[Sample | None], count: int, is_aimed: bool = False) -> list[Case]:
        taken: list[Case] = []
        reference, budget = self.reference, self.reference.budget
        attempts = max(count, 0) * (ATTEMPTS_PER_INPUT // 2 if self.space.is_picky else ATTEMPTS_PER_INPUT)
        for sample in itertools.islice(samples, attempts * ATTEMPTS_PER_INPUT):
            has_room = self._spent_on_large <= (budget.seconds * is_aimed if budget.is_tight else LARGE_INPUT_SECONDS)
            limit = budget.most if has_room and (is_aimed or not budget.is_tight) else budget.usual
            if sample is not None:
                is_usual = reference.costs_like_the_example(sample)
                # Counts of operations follow the values too often for an estimate to rule an input out.
                if not is_usual and self._estimate(sample)._replace(operations=0).exceeds(limit):
                    continue
                outcome = self.outcome(sample, None if is_usual else limit)
                if case := self._keep(sample, outcome):
                    taken.append(case)
                    progress.advance()
                self._spent_on_large += max(outcome.cost.seconds - budget.usual.seconds, 0)
            attempts -= 1
            if len(taken) == count or not attempts:
                break
        return taken

    def cost_at(self, sizes: Mapping[str, int]) -> Cost:
        """Return an estimate."""
        return self._estimator.cost(sizes)

    def _estimate(self, sample: Sample) -> Cost:
        return self.cost_at(self.shapes.sizes_of(sample))

    def trace(self, samples: Iterable[Sample]) -> None:
        """Record the calls and the constants that these inputs reach. Where runs are costly, `add` has done so."""
        for sample in samples:
            for runner in self._runners[1:] if self.reference.budget.is_tight else self._runners:
                runner(sample, self._recording(runner))

    def _recording(self, runner: Runner) -> contextlib.AbstractContextManager[None]:
        calls = self.calls if runner is self.reference.run else CallGraph()  # of a rewrite, only the constants count
        return calls.recording(self._read_frame, runner.held)

    def _read_frame(self, key: FunctionId, frame: FrameType) -> None:
        self.globals.setdefault(key.path, frame.f_globals)
        self.constants.read_frame(key, frame)

    def add(self, sample: Sample, limit: Cost | None = None) -> Case | None:
        """Keep the input if the original accepts it."""
        return self._keep(sample, self.outcome(sample, limit))

    def outcome(self, sample: Sample, limit: Cost | None = None) -> Outcome:
        """Run the original, and give up at the limit. The default is that for the end of a range."""
        reference = self.reference
        if reference.budget.is_tight:
            with self._recording(reference.run):
                return reference.outcome(sample, limit and Meter(limit))
        if limit is None and reference.costs_like_the_example(sample):
            return reference.outcome(sample)
        limit, estimate = limit or reference.budget.most, self._estimate(sample)
        if self._forecast.stays_within(limit, sample, estimate):
            return replace(reference.unmetered(sample), cost=estimate)
        outcome = reference.outcome(sample, meter := Meter(limit))
        if outcome.error is None or outcome.is_unknown:
            self._forecast.learn(sample, estimate, meter)
        return outcome

    def _keep(self, sample: Sample, outcome: Outcome) -> Case | None:
        self._offered += 1
        if outcome.error is not None:
            self.has_left_layouts |= self._job.takes_state and isinstance(outcome.error, NotImplementedError)
            place = outcome.rejection()
            alike = sum(case.cached is not None and case.cached.rejection() == place for case in self.rejected)
            if place and alike < REJECTIONS_KEPT:
                self.rejected.append(Case(sample, outcome))
            return None
        sizes = [leaf.numel() for leaf in flatten(outcome.result).values() if isinstance(leaf, torch.Tensor)]
        self._cached_elements += sum(sizes) + sample.elements()
        self.cases.append(Case(sample, outcome if self._cached_elements < CACHED_ELEMENTS else None, outcome.cost))
        return self.cases[-1]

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
        return list(dict.fromkeys([*self.cheap[: self._observed], *self.witnesses]))

    @property
    def cheap(self) -> list[Case]:
        """The cases that cost little more than the example; all of them if those are too few."""
        cheap = [case for case in self.cases if not case.cost.exceeds(self.reference.budget.cheap)]
        return cheap if len(cheap) >= self._observed // 2 else self.cases

    def smallest(self, count: int) -> list[Case]:
        return sorted(self.cases, key=lambda case: case.sample.elements())[:count]

    def more_samples(self, count: int) -> Iterator[Sample]:
        """Further draws, not yet screened, for reaching a rare branch."""
        space = replace(self.space, growth=self.reference.growth(SEARCHED_ELEMENTS))
        draws = itertools.islice(generate.random_samples(space, f"more {self._job.seed}"), count)
        return (sample for sample in draws if sample is not None)

    def cheap_samples(self, count: int, purpose: str) -> Iterator[Sample]:
        """Yield further draws at a few small sizes, so that most results of submodules can be replayed."""
        cases = [*self.smallest(1), *self.observed[1:2], self.cases[0]]
        sizes = {tuple(self.shapes.sizes_of(case.sample).items()): None for case in cases}
        streams = [generate.samples_at(self.space, dict(each), f"{purpose} {self._job.seed}") for each in sizes]
        return filter(None, itertools.islice(itertools.chain.from_iterable(zip(*streams)), count))

    def is_changed_by(self, patches: PatchSet) -> bool:
        """Tell whether the patches edit any code that this model runs."""
        return not patches.edited_functions().isdisjoint(self.calls.executed)

    def ranges(self) -> dict[str, tuple[int, int]]:
        sizes = [self.shapes.sizes_of(case.sample) for case in self.cases]
        return {name: (min(s[name] for s in sizes), max(s[name] for s in sizes)) for name in self.shapes.symbols}
