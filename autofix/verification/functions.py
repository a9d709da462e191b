"""Fuzzes each rewritten function alone against its original, on many more inputs than the whole model can afford."""

from __future__ import annotations

import contextlib
import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from autofix import progress
from autofix.errors import InputError
from autofix.inputs.choices import RandomChoices
from autofix.inputs.sample import Sample, Trait
from autofix.inputs.shapes import leaf_names
from autofix.inputs.values import Draw, Floats
from autofix.job import Job
from autofix.rebuild.builder import Builder
from autofix.rebuild.calls import profiling
from autofix.rebuild.modules import copy_module
from autofix.running.emulation import as_if_exporting
from autofix.running.placement import CPU
from autofix.running.reference import Reference
from autofix.running.stand_ins import Replay, untouched
from autofix.running.suite import Case, Suite
from autofix.source.files import FunctionId
from autofix.torch_private import tree_flatten, tree_unflatten
from autofix.verification.verifier import Failure, Verifier

INPUTS = 100
"""For each function."""
CALLS = 4
"""How many of a function's real calls its inputs are modelled on."""
OPERATIONS = 20_000
"""For the inputs of one call, beyond the first few."""
CONFIRMED = 3


@dataclass
class Alone:
    inputs: Counter[str] = field(default_factory=Counter)
    """On how many inputs each function agreed."""
    failure: Failure | None = None


class _Call(nn.Module):
    """One call of a function, as a module of its tensor arguments."""

    def __init__(self, function: FunctionType, arguments: inspect.BoundArguments) -> None:
        super().__init__()
        leaves, self.structure = tree_flatten((arguments.args, arguments.kwargs))
        self.function, self.places = function, [index for index, leaf in enumerate(leaves) if _is_input(leaf)]
        self.held = [None if _is_input(leaf) else leaf for leaf in leaves]
        self.parts = nn.ModuleList(leaf for leaf in leaves if isinstance(leaf, nn.Module))

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.places, tensors))
        args, kwargs = tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(self.held)], self.structure)
        return self.function(*args, **kwargs)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, nn.Parameter)


class _Side(nn.Module):
    """One side of a comparison. Its result includes what it passed to replayed submodules."""

    def __init__(self, inner: nn.Module, replay: Replay, around: Callable[[], Any]) -> None:
        super().__init__()
        self.inner, self.around, self.training = inner, around, False
        self.passed = lambda: replay.arguments  # a function, so that copies of this module share it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.passed().clear()
        # The fused attention kernels have no one meaning for NaN, and a program does not keep them.
        with self.around(), sdpa_kernel(SDPBackend.MATH):
            return self.inner(*args, **kwargs), list(self.passed())


class FunctionFuzzer:
    def __init__(self, job: Job, suite: Suite, builder: Builder) -> None:
        self._job, self._suite, self._builder = job, suite, builder
        self._count = min(INPUTS, job.examples or INPUTS)

    def run(self) -> Alone:
        """Compare the functions. Inputs of the whole model on which they differ join the suite instead of failing."""
        suite, alone = self._suite, Alone()
        edited = self._builder.edited()
        forward = getattr(suite.reference.pristine.forward, "__func__", None)
        if suite.reference.budget.is_tight:
            alone.inputs[f"{type(suite.reference.pristine).__name__}.forward"] = self._whole_with_stand_ins()
        inner = {function.__code__: (key, function) for key, function in edited if function is not forward}
        for code, calls in self._calls(inner).items():
            key = inner[code][0]
            progress.stage(f"comparing {key.qualname} alone", self._count)
            alone.inputs[key.qualname] += 0
            for index, (call, sample, names) in enumerate(calls):
                draws = self._varied(sample, random.Random(f"{self._job.seed} {index}"), self._count // len(calls))
                rebuilt: Any = self._builder.build(copy_module(call))
                rebuilt.function = self._builder.clones.clone(call.function)
                for failure in self._compared(call, rebuilt, sample, names, draws, Replay(CALLS)):
                    # The model may never pass such values, so a check that turns them away is no fault.
                    if failure is not None and failure.error is None:
                        alone.failure = replace(failure, stage=f"{key.qualname} alone", function=key, names=names)
                        return alone
                    alone.inputs[key.qualname] += failure is None
        return alone

    def _whole_with_stand_ins(self) -> int:
        suite, reference = self._suite, self._suite.reference
        progress.stage("comparing the rewritten code alone", self._count)
        draws = (each for each in suite.cheap_samples(self._count, "alone") if Trait.STRAY not in each.traits)
        original, rebuilt, first = reference.copy(), self._builder.build(), suite.smallest(1)[0].sample
        results = list(self._compared(original, rebuilt, first, suite.shapes.names, draws, suite.replay))
        # Replayed results need not fit the input, so only the real model can confirm a difference.
        for failure in list(filter(None, results))[:CONFIRMED]:
            suite.add(failure.sample)
        return results.count(None)

    def _compared(
        self,
        original: nn.Module,
        rebuilt: nn.Module,
        first: Sample,
        names: list[str],
        draws: Iterable[Sample],
        replay: Replay,
    ) -> Iterator[Failure | None]:
        """Yield the outcome on each input that the original accepts, while the budget lasts."""
        job, budget = self._job, self._suite.reference.budget
        large = list(untouched(original, rebuilt)) if budget.is_tight else []
        patched = _Side(replay.install(rebuilt, large), replay, as_if_exporting)
        try:
            reference = Reference(
                _Side(replay.install(original, large), replay, contextlib.nullcontext), first, job.home
            )
        except InputError:
            return
        verifier, runner = Verifier(reference, names, job.rtol, job.atol), reference.runner(patched)
        # A fix may change what a function returns together with its caller. Only the whole model then compares.
        if verifier.check("alone", runner, first):
            return
        operations, end = 0.0, replay.seconds + budget.seconds
        for done, sample in enumerate(draws):
            if replay.seconds > end or (operations > OPERATIONS and done > CALLS):
                return
            with replay.metering(budget.usual) as meter:
                outcome = reference.outcome(sample, meter)
            operations += meter.cost.operations
            progress.advance()
            if outcome.error is None:
                yield verifier.check("alone", runner, sample, outcome)

    def _varied(self, given: Sample, rng: random.Random, count: int) -> Iterator[Sample]:
        """Yield the call with other floats: scaled, shifted, on the code's constants, or not finite."""
        space = self._suite.space
        varied = {index: Floats(str(index), x) for index, x in enumerate(given.leaves) if _holds_measurements(x)}
        for _ in range(count if varied else 0):
            generator = torch.Generator().manual_seed(rng.getrandbits(32))
            draw, leaves = Draw(RandomChoices(rng), {}, space.thresholds(), space.marks(), generator), given.leaves
            draw.sentinels = sorted(space.constants.sentinels)
            for index, values in varied.items():
                leaves[index] = values.draw(draw, tuple(leaves[index].shape))
            yield replace(given.with_leaves(leaves), traits=frozenset(draw.traits))

    def _calls(
        self, functions: dict[CodeType, tuple[FunctionId, FunctionType]]
    ) -> dict[CodeType, list[tuple[_Call, Sample, list[str]]]]:
        """Record each function's first call in a few runs of the original, with its objects as they then were."""
        found: dict[CodeType, list[tuple[_Call, Sample, list[str]]]] = {code: [] for code in functions}
        wanted, seen = self._suite.reference.budget.scaled(CALLS, 1), set()

        def record(frame: FrameType, event: str, argument: Any) -> None:
            code = frame.f_code
            if event == "call" and code in found and code not in seen and len(found[code]) < wanted:
                seen.add(code)
                with contextlib.suppress(TypeError, RuntimeError, KeyError):  # an argument that cannot be copied
                    found[code].append(_recorded(functions[code][1], frame))

        plain: list[Case] = [case for case in self._suite.observed if not case.sample.traits]
        for case in plain[: 2 * wanted]:
            if all(len(calls) >= wanted for calls in found.values()):
                break
            seen.clear()
            self._suite.reference.run(case.sample, profiling(record))
        return {code: calls for code, calls in found.items() if calls}


def _holds_measurements(leaf: torch.Tensor) -> bool:
    """Tell floats that may be anything from a mask, which has at most two values."""
    if not leaf.is_floating_point() or leaf.layout != torch.strided or not leaf.numel():
        return False
    return leaf.numel() <= 2 or bool(((leaf != leaf.min()) & (leaf != leaf.max())).any())


def _recorded(function: FunctionType, frame: FrameType) -> tuple[_Call, Sample, list[str]]:
    signature = inspect.signature(function, follow_wrapped=False)
    arguments = inspect.BoundArguments(signature, {name: frame.f_locals[name] for name in signature.parameters})  # type: ignore[arg-type]
    given = Sample(arguments.args, arguments.kwargs)
    named = [(name, leaf) for name, leaf in zip(leaf_names(function, given), given.leaves) if _is_input(leaf)]
    tensors = tuple(leaf for _, leaf in named)
    on_host = frozenset(index for index, tensor in enumerate(tensors) if tensor.device == CPU)
    sample = Sample(tensors, {}, on_host=on_host).to(CPU).fresh().all_borrowed()
    call: Any = copy_module(_Call(function, arguments))
    return call, sample, [name for name, _ in named]
