"""The original model as the judge of inputs and results."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autofix.errors import InputError
from autofix.inputs.sample import Sample, Trait
from autofix.job import Job
from autofix.rebuild.modules import copy_module
from autofix.rebuild.state import reachable
from autofix.source.files import is_model_code
from autofix.source.render import display_path
from autofix.verification.compare import Noise, as_tensor, flatten, ordinary
from autofix.verification.float64 import Float32Kernels
from autofix.verification.running import Cost, Meter, Outcome, ParameterGuard, Runner, TooCostly

CPU = torch.device("cpu")
FIRST_RUN_SECONDS = 600
LARGEST_FLOAT64_COPY = 50_000_000
USUAL_ELEMENTS = 1e7
UNMETERED_GROWTH = 3
NOISE_CAP = 1e-3
"""An input placed on a threshold flips under any rounding; that must not excuse a bound that is off."""


def moved(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> nn.Module:
    """A copy on another device or in another float type, with the tensors that `Module.to` leaves behind."""
    copied = copy_module(module, private=module.parameters()).to(device=device, dtype=dtype)
    for item in reachable(copied):
        if isinstance(item, torch.Tensor) and device is not None and item.device != device:
            item.data = item.data.to(device)
    return copied


class Reference:
    def __init__(self, module: nn.Module, example: Sample, device: torch.device, timeout: float | None) -> None:
        self.example, self.device = example, device
        try:
            self.pristine = copy_module(module)
        except Exception as error:
            raise InputError(f"the model cannot be copied, and autofix works only on copies: {error}") from None
        self._written: list[torch.Tensor] = []
        self.spent_on_large = 0.0
        """Elements computed beyond the usual cost of an input."""
        self.seconds = timeout or FIRST_RUN_SECONDS
        self._first_runs()

    @classmethod
    def of(cls, job: Job) -> Reference:
        given = Sample(job.args, job.kwargs)
        on_cpu = (index for index, leaf in enumerate(given.leaves) if getattr(leaf, "device", None) == CPU)
        example = replace(given.to(CPU).fresh(), on_host=frozenset(on_cpu if job.home != CPU else ()))
        return cls(job.module, example, job.home, job.timeout)

    def _first_runs(self) -> None:
        guard, start = ParameterGuard(self.pristine), time.perf_counter()
        first = self.runner(self.copy())(self.example, guard)
        self._written = guard.undo()
        if isinstance(first.error, InputError):
            raise first.error
        if first.error is not None:
            raise InputError(eager_failure(first.error))
        # Only a backstop against code that never ends; the meter decides which inputs are kept.
        self.seconds = 30 + 200 * (time.perf_counter() - start)
        self.run = self.runner(self.copy())
        meter = Meter(Cost(math.inf, math.inf))
        self.run(self.example, meter)
        self.cost = Cost(meter.operations, meter.elements)
        self._reads_values = meter.reads_values
        self.is_random = self._is_random(first)
        if self.pristine.training and (self.is_random or self.run.changed):
            raise InputError(
                "the model is in training mode, where its results are random or change its state; call .eval() first"
            )

    def _is_random(self, first: Outcome) -> bool:
        inputs = self.example.to(self.device).fresh()
        with self.run.fresh_state(seed=1), torch.no_grad():
            second = flatten(self.run.function(*inputs.args, **inputs.kwargs))
            return math.inf in (gaps := _gaps(flatten(first.result), second).values()) or max(gaps, default=0) > 1e-4

    def copy(self) -> nn.Module:
        return copy_module(self.pristine, self._written)

    def runner(self, function: Callable[..., Any]) -> Runner:
        return Runner(function, self.device, self.seconds, bool(self._written))

    @functools.cached_property
    def _screen(self) -> Runner:
        """Inputs meet the CPU first: one bad index on a GPU ruins its context."""
        if self.device == CPU:
            return self.run
        on_cpu = Runner(moved(self.pristine, CPU, None), CPU, self.seconds, bool(self._written))
        return on_cpu if on_cpu(self.example).error is None else self.run

    @property
    def growth(self) -> float:
        """How many times larger than the example an input may be."""
        return min(max(2e8 / max(self.cost.elements, 1), 3), 4096)

    def outcome(self, sample: Sample, frugal: bool = False) -> Outcome:
        """The original's result, or an error if it rejects the input or the input costs too much."""
        if self._screen is self.run and self.device != CPU and Trait.STRAY in sample.traits:
            return Outcome(error=TooCostly())
        if self._screen is self.run and self._costs_like_the_example(sample):
            return self.run(sample)
        limit = Cost(max(30 * self.cost.operations, 20_000), max(6 * self.cost.elements, 2e8))
        usual = max(6 * self.cost.elements, USUAL_ELEMENTS)
        meter = Meter(replace(limit, elements=usual) if frugal else limit)
        screened = self._screen(sample, meter)
        self._reads_values |= meter.reads_values
        self.spent_on_large += max(meter.elements - usual, 0)
        outcome = screened if screened.error is not None or self._screen is self.run else self.run(sample)
        return replace(outcome, cost=Cost(meter.operations, meter.elements))

    def _costs_like_the_example(self, sample: Sample) -> bool:
        """Then it needs no meter, which would triple its cost."""
        is_large = sample.elements() > UNMETERED_GROWTH * self.example.elements()
        if self._reads_values or is_large or UNMETERED_GROWTH**2 * self.cost.elements > USUAL_ELEMENTS:
            return False
        pairs = zip(sample.leaves, self.example.leaves)
        counts = [(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and a.numel() and not a.is_floating_point()]
        return all(a.double().abs().max() <= 2 * b.double().abs().max() + 2 for a, b in counts if b.numel())

    def accepts(self, sample: Sample) -> bool:
        return self.outcome(sample).error is None

    def is_cheap(self, sample: Sample) -> bool:
        limit = Cost(max(4 * self.cost.operations, 400), max(4 * self.cost.elements, 1e5))
        return self._screen(sample, Meter(limit)).error is None

    @functools.cached_property
    def in_float64(self) -> Runner | None:
        if sum(parameter.numel() for parameter in self.pristine.parameters()) > LARGEST_FLOAT64_COPY:
            return None
        return self.runner(moved(self.pristine, None, torch.float64))

    def noise(self, sample: Sample, measure: Callable[[Runner, Sample], Any], want: Any, root: str) -> Noise:
        """How far the original's result moves in float64, and when its inputs move by one rounding step."""
        expected = flatten(want, root)

        def results() -> Iterator[Any]:
            yield from (measure(self.run, _nudged(sample, seed)) for seed in range(3))
            if self.in_float64:
                precise = measure(self.in_float64, sample.to(dtype=torch.float64))
                if precise is None:
                    with Float32Kernels():
                        precise = measure(self.in_float64, sample.to(dtype=torch.float64))
                yield precise

        @functools.cache
        def gaps() -> dict[str, float]:
            found = [_gaps(expected, flatten(result, root)) for result in results() if result is not None]
            return {place: max(each.get(place, 0.0) for each in found) for place in itertools.chain(*found)}

        def of_output(place: str) -> float:
            gap = gaps().get(place, 0.0)
            values = as_tensor(expected[place])
            if Trait.THRESHOLD in sample.traits and values is not None:
                sizes = values[ordinary(values)].abs() if values.is_floating_point() else values.new_zeros(0)
                cap = max(NOISE_CAP, 16 * torch.finfo(values.dtype).eps) if sizes.numel() else 0.0
                return min(gap, cap * max(float(sizes.max()), 1.0)) if cap else 0.0
            return gap

        return of_output

    def placed(self, device: torch.device, dtype: torch.dtype | None) -> Reference:
        """The same model elsewhere. Its inputs must already have passed this reference."""
        other = Reference(moved(self.pristine, device, dtype), self.example.to(dtype=dtype), device, None)
        other.__dict__["_screen"] = other.run
        return other


def _nudged(sample: Sample, seed: int) -> Sample:
    generator = torch.Generator().manual_seed(seed)

    def nudge(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point():
            return copy.copy(leaf) if isinstance(leaf, list) else leaf
        step = torch.randint(-1, 2, leaf.shape, generator=generator) * torch.finfo(leaf.dtype).eps
        # Whole numbers in a float tensor are counts or flags, and carry no rounding error.
        return torch.where(leaf == leaf.round(), leaf, (leaf.double() * (1 + step.double())).to(leaf.dtype))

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
        elif not torch.equal(a.isfinite(), b.isfinite()):
            gaps[place] = math.inf
        else:
            kept = a.isfinite() & (a.abs() < torch.finfo(a.dtype).max / 4) & (ordinary(a) | (a.abs() < 1e8))
            gaps[place] = float((a.double() - b.double())[kept].abs().max()) if kept.any() else 0.0
    return gaps


def eager_failure(error: BaseException) -> str:
    """Where and why the model fails on its own example, without autofix's frames."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_in_model(frame)]
    called = traceback.extract_tb(error.__traceback__)
    start = next((index for index, frame in enumerate(called) if frame.name == "_call_impl"), 0)
    frames = [frame for frame in frames if frame in called[start:]]
    what = "hangs" if isinstance(error, TimeoutError) else "fails"
    text = [f"the model already {what} in eager mode on the example input, so nothing was rewritten"]
    for frame in frames[-3:]:
        text += [f"  {display_path(frame.filename)}:{frame.lineno}: in {frame.name}", f"    {frame.line}"]
    return "\n".join([*text, f"  {type(error).__name__}: {error}"])


def _is_in_model(frame: traceback.FrameSummary) -> bool:
    return is_model_code(frame.filename)
