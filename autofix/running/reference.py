"""The original model as the judge of inputs and results."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autofix.deadline import OutOfTime
from autofix.errors import InputError, raise_shortage
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample, Trait, is_float
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.rebuild.state import changes_unseen, reachable
from autofix.running.budget import DRAWN_ELEMENTS, Budget
from autofix.running.compare import MASK_FILL, Noise, as_tensor, flatten, largest, noise_cap, ordinary
from autofix.running.cost import Cost, Meter
from autofix.running.float64 import Float32Kernels, Float64Operands, NudgedLookups, nudged
from autofix.running.placement import CPU, Placement
from autofix.running.runner import Outcome, ParameterGuard, Runner
from autofix.source.render import display_path

FIRST_RUN_SECONDS = 600
LARGEST_FLOAT64_COPY = 20_000_000
USUAL_ELEMENTS = 1e7
UNMETERED_GROWTH = 3


class Reference:
    def __init__(self, module: nn.Module, example: Sample, device: torch.device) -> None:
        self.example, self.device = example, device
        try:
            self.pristine = copy_module(module)
        except Exception as error:
            raise_shortage(error)
            raise InputError(f"the model cannot be copied, and autofix works only on copies: {error}") from None
        self._written: list[torch.Tensor] = []
        self._roundings: dict[tuple[Sample, str], list[dict[str, float]]] = {}
        self.seconds: float = FIRST_RUN_SECONDS
        self._first_runs()

    @classmethod
    def of(cls, job: Job) -> Reference:
        given = Sample(job.args, job.kwargs)
        on_cpu = (index for index, leaf in enumerate(given.leaves) if getattr(leaf, "device", None) == CPU)
        example = replace(given.to(CPU).fresh().all_borrowed(), on_host=frozenset(on_cpu if job.home != CPU else ()))
        return cls(job.module, example, job.home)

    def _first_runs(self) -> None:
        guard, meter, start = ParameterGuard(self.pristine), Meter(), time.perf_counter()
        try:
            first = self.runner(self.copy())(self.example, _both(guard, meter))
        finally:
            self._written = guard.undo()
        if isinstance(first.error, InputError):
            raise first.error
        if first.error is not None:
            raise_shortage(first.error)
            raise InputError(eager_failure(first.error))
        self._example_seconds, self.first_result = time.perf_counter() - start, first.result
        # Only a backstop against code that never ends; the meter decides which inputs are kept.
        self.seconds = 30 + 200 * self._example_seconds
        self.run = self.runner(self.copy())
        self.cost, self.by_operator, self._reads_values = meter.cost, meter.by_operator, meter.reads_values
        self.budget = Budget(self.cost, self.example.elements())
        self.is_random = self._is_random(first)
        if self.pristine.training and (self.is_random or self.run.changed):
            raise InputError(
                "the model is in training mode, where its results are random or change its state; call .eval() first"
            )

    def _is_random(self, first: Outcome) -> bool:
        inputs = self.example.to(self.device).fresh()
        with self.run.fresh_state(seed=1), torch.no_grad():
            second = flatten(self.run.function(*inputs.args, **inputs.kwargs))
        return self._differ(flatten(first.result), second)

    def _differ(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        # A GPU's atomic sums move a result by its rounding error, which grows with the values.
        sizes = {at: largest(x.nan_to_num(0, 0, 0)) for at, x in second.items() if is_float(x) and self.device != CPU}
        return any(gap > 1e-4 * max(sizes.get(at, 1), 1) for at, gap in _gaps(first, second).items())

    def require_faithful_copies(self, original: nn.Module) -> None:
        """Raise InputError if a copy gives another result than the model itself, unless a call may change that."""
        if self._written or self.run.has_written or self.is_random or any(map(changes_unseen, reachable(original))):
            return
        own, copied = (self.runner(each)(self.example) for each in (original, copy_module(original)))
        if own.error is None and self._differ(flatten(own.result), flatten(copied.result)):
            raise InputError(
                "a copy of the model gives another result than the model itself, and autofix works only on copies; "
                "look for a `__getstate__` that leaves something out, and for code that relies on `id()` or `is`"
            )

    def copy(self) -> nn.Module:
        return copy_module(self.pristine, self._written)

    def runner(self, function: Callable[..., Any]) -> Runner:
        return Runner(function, self.device, self.seconds, bool(self._written))

    def growth(self, most_elements: float = DRAWN_ELEMENTS) -> float:
        """Return how many times larger than the example an input may be."""
        # The operators' results say little about the input's own size, if the first of them shrinks it.
        affordable = min(2e8 / max(self.cost.elements, 1), most_elements / max(self.example.elements(), 1))
        return min(max(affordable, 3), 4096)

    def outcome(self, sample: Sample, meter: Meter | None = None) -> Outcome:
        """Return the original's result, or an error if it rejects the input or the input costs too much."""
        if meter is None and self.costs_like_the_example(sample):
            return self.unmetered(sample)
        meter = meter or Meter(self.budget.most)
        outcome = self._metered(sample, meter)
        self._reads_values |= meter.reads_values
        return replace(outcome, cost=meter.cost)

    def unmetered(self, sample: Sample) -> Outcome:
        return self._metered(sample, None)

    def _metered(self, sample: Sample, meter: Meter | None) -> Outcome:
        outcome = self.run(sample, meter)
        if isinstance(outcome.error, OutOfTime):
            # A model that hangs on one input is likely to hang on many.
            self.run.seconds = 1 + 20 * self._example_seconds
        return outcome

    def costs_like_the_example(self, sample: Sample) -> bool:
        """Then it needs no meter, which would triple its cost."""
        is_large = self.budget.is_tight or sample.elements() > UNMETERED_GROWTH * self.example.elements()
        if self._reads_values or is_large or UNMETERED_GROWTH**2 * self.cost.elements > USUAL_ELEMENTS:
            return False
        pairs = zip(sample.leaves, self.example.leaves)
        counts = [(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and a.numel() and not a.is_floating_point()]
        return all(a.double().abs().max() <= 2 * b.double().abs().max() + 2 for a, b in counts if b.numel())

    def accepts(self, sample: Sample) -> bool:
        return self.outcome(sample).error is None

    def may_accept(self, sample: Sample) -> bool:
        """Tell whether the original accepts the input, or it costs too much to find out."""
        outcome = self.outcome(sample)
        return outcome.error is None or outcome.is_unknown

    def is_cheap(self, sample: Sample) -> bool:
        return self._metered(sample, Meter(self.cost.times(4, Cost(400, 1e5, 1e7, 1e5)))).error is None

    @functools.cached_property
    def _in_float64(self) -> tuple[Runner, Callable[[], contextlib.AbstractContextManager[Any]]]:
        if sum(parameter.numel() for parameter in self.pristine.parameters()) > LARGEST_FLOAT64_COPY:
            return self.run, Float64Operands
        return self.runner(Placement(dtype=torch.float64).module(self.pristine)), contextlib.nullcontext

    def _rounded_otherwise(self, sample: Sample, measure: Callable[[Runner, Sample], Any], run: int) -> Any:
        if run != 1:
            with NudgedLookups(run) if run else contextlib.nullcontext():
                return measure(self.run, _nudged(sample, max(run - 1, 0)))
        runner, widening = self._in_float64
        with widening():
            precise = measure(runner, sample.to(dtype=torch.float64))
        if precise is None:
            with Float32Kernels(), widening():
                precise = measure(runner, sample.to(dtype=torch.float64))
        return precise

    def noise(self, sample: Sample, measure: Callable[[Runner, Sample], Any], want: Any, root: str) -> Noise:
        """How far the original's result moves in float64, and when its inputs move by one rounding step."""
        expected = flatten(want, root)

        def of_output(place: str, enough: float) -> float:
            runs = self._roundings.setdefault((sample, root), [])
            while (gap := max((each.get(place, 0.0) for each in runs), default=0.0)) < enough and len(runs) < 4:
                result = self._rounded_otherwise(sample, measure, len(runs))
                runs.append({} if result is None else _gaps(expected, flatten(result, root)))
            values = as_tensor(expected[place])
            if Trait.THRESHOLD in sample.traits and values is not None:
                sizes = values[ordinary(values)].abs() if values.is_floating_point() else values.new_zeros(0)
                # A value on a threshold flips under any rounding; that must not excuse a bound that is off.
                cap = noise_cap(values.dtype) if sizes.numel() else 0.0
                return min(gap, cap * max(float(sizes.max()), 1.0)) if cap else 0.0
            return gap

        return of_output

    def runs_like_it(self, module: nn.Module) -> bool:
        """Tell whether a variant of the model gets through the example at a usual cost. Its loops may never end."""
        return self.runner(module)(self.example, Meter(self.budget.usual)).error is None

    def variant(self, module: nn.Module) -> Reference | None:
        """Return the judge for such a variant, if it can be one."""
        with contextlib.suppress(InputError):
            return Reference(module, self.example, self.device) if self.runs_like_it(module) else None
        return None

    def placed(self, placement: Placement) -> Reference:
        assert placement.device is not None
        return Reference(placement.module(self.pristine), placement.sample(self.example), placement.device)


@contextlib.contextmanager
def _both(
    first: contextlib.AbstractContextManager[Any], second: contextlib.AbstractContextManager[Any]
) -> Iterator[None]:
    with first, second:
        yield


def _nudged(sample: Sample, seed: int) -> Sample:
    generator = torch.Generator().manual_seed(seed)

    def nudge(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point():
            return copy.copy(leaf) if isinstance(leaf, list) else leaf
        return nudged(leaf, generator)

    return sample.with_leaves([nudge(leaf) for leaf in sample.leaves])


def _gaps(want: dict[str, Any], other: dict[str, Any]) -> dict[str, float]:
    gaps = {}
    for place, value in want.items():
        a, b = as_tensor(value), as_tensor(other.get(place))
        if a is None:
            continue
        if b is None or a.shape != b.shape:
            gaps[place] = math.inf
        elif not a.is_floating_point():
            gaps[place] = 0.0 if torch.equal(a, b) else math.inf
        elif a.dtype == torch.float32 and largest(a) < MASK_FILL and (gap := largest(b - a)) < math.inf:
            gaps[place] = gap
        elif not torch.equal(a.isfinite(), b.isfinite()):
            gaps[place] = math.inf
        else:
            kept = a.isfinite() & (a.abs() < torch.finfo(a.dtype).max / 4) & (ordinary(a) | (a.abs() < 1e8))
            gaps[place] = float((a.cpu().double() - b.cpu().double())[kept.cpu()].abs().max()) if kept.any() else 0.0
    return gaps


def is_first_run(late: OutOfTime) -> bool:
    """Tell whether time ran out before the model had once got through its example."""
    assert late.__context__ is not None
    frames = traceback.walk_tb(late.__context__.__traceback__)
    return any(frame.f_code is Reference._first_runs.__code__ for frame, _ in frames)


def eager_failure(error: BaseException) -> str:
    """Where and why the model fails on its own example, without autofix's frames."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_in_model(frame)]
    called = traceback.extract_tb(error.__traceback__)
    start = next((index for index, frame in enumerate(called) if frame.name == "_call_impl"), 0)
    frames = [frame for frame in frames if frame in called[start:]]
    what, frames = ("hangs", error.frames) if isinstance(error, OutOfTime) else ("fails", frames)
    text = [f"the model already {what} in eager mode on the example input, so nothing was rewritten"]
    for frame in frames[-3:]:
        text += [f"  {display_path(frame.filename)}:{frame.lineno}: in {frame.name}", f"    {frame.line}"]
    return "\n".join([*text, f"  {type(error).__name__}: {error}"])


def _is_in_model(frame: traceback.FrameSummary) -> bool:
    return is_model_code(frame.filename)
