"""Finds what one call leaves behind for the next, and compares programs over sequences of calls."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autofix import progress
from autofix.diagnose.divergence import executed_functions
from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.attributes import contents, is_read, same_contents
from autofix.running.compare import Comparison, no_noise
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import summary, tree_map_only

USUAL_CALLS, MOST_CALLS = 12, 64
DRIFT = 10
"""How much wider the tolerance is over a sequence, since rounding errors add up in the state."""


@dataclass
class State:
    names: list[str] = field(default_factory=list)
    """The attributes through which one call can change a later result."""
    problem: Obstacle | None = None

    @property
    def listed(self) -> str:
        return ", ".join(f"`{name}`" for name in self.names)


def check_state(job: Job, suite: Suite, patches: PatchSet, build: Callable[[], Any], program: Program | None) -> State:
    """Return the original's state, and why the module or the program would not equal it over many calls."""
    reference = suite.reference
    if (opaque := _iterators(suite)) and job.state != "reset":
        message = f"the model may keep state between calls in the iterator {State(opaque[:1]).listed}"
        return State(opaque, Obstacle(Kind.STATE, message, _write_of(opaque[0], suite, patches)))
    if not reference.run.has_written:
        return State(opaque)
    progress.stage("comparing sequences of calls")
    sequences = list(_sequences(suite))
    wanted = [_play(reference.run, calls) for calls in sequences]
    state = State(_state_names(job, suite, sequences, wanted))
    if job.state == "reset":
        return state
    kept = program.lowered.graph_signature.buffers_to_mutate.values() if program and program.target.keeps_state else ()
    if program and (lost := [name for name in state.names if name not in kept]):
        where = "an exported program keeps only buffers" if program.target.keeps_state else "this target keeps none"
        message = f"the model keeps state between calls in {State(lost).listed}, and {where}"
        return State(state.names, Obstacle(Kind.STATE, message, _write_of(lost[0], suite, patches)))
    functions = {"in eager mode": build()} | ({"in the exported program": program.decomposed} if program else {})
    for where, function in functions.items():
        for calls, want in zip(sequences, wanted):
            if difference := _first_difference(job, _play(reference.runner(function), calls), want):
                message = f"{where}, {difference}" + f"; the model keeps state in {state.listed}" * bool(state.names)
                frames = _write_of(state.names[0], suite, patches) if state.names else ()
                return State(state.names, Obstacle(Kind.STATE, message, frames))
    return state


def _iterators(suite: Suite) -> list[str]:
    """Return the attributes that the code uses and that hold an iterator, whose place cannot be read or put back."""
    parts = suite.reference.pristine.named_modules()
    held = (
        f"{path}.{name}" for path, part in parts for name, value in vars(part).items() if isinstance(value, Iterator)
    )
    return [name.lstrip(".") for name in held if _write_of(name, suite, PatchSet())]


def _plain_samples(suite: Suite) -> list[Sample]:
    return [case.sample for case in suite.cheap if not case.sample.traits]


def _shaped_like_example(suite: Suite) -> list[Sample]:
    sizes = suite.shapes.sizes_of
    return [each for each in _plain_samples(suite) if sizes(each) == sizes(suite.reference.example)]


def _sequences(suite: Suite) -> Iterator[list[Sample]]:
    """Yield calls that pass the code's small counters, that vary the sizes, and that shrink and grow them."""
    marks = [mark + 2 for mark in suite.constants.sizes()[0] if mark < MOST_CALLS]
    count, alike = suite.reference.budget.scaled(max([USUAL_CALLS, *marks]), 3), _shaped_like_example(suite)
    yield [alike[index // 2 % len(alike)] for index in range(count)]
    yield _plain_samples(suite)[:count]
    by_size = sorted(_plain_samples(suite), key=Sample.elements)
    steps = by_size[:: -max(len(by_size) // suite.reference.budget.scaled(USUAL_CALLS, 2), 1)]
    yield steps
    yield steps[::-1]


def _play(runner: Runner, calls: Sequence[Sample]) -> list[Any]:
    """Return each call's result, up to and with the first error."""
    results: list[Any] = []
    with runner.fresh_state():
        for sample in calls:
            try:
                results.append(tree_map_only(torch.Tensor, torch.clone, _call(runner.function, sample, runner.device)))
            except Exception as error:
                return [*results, error]
    return results


def _call(function: Callable[..., Any], sample: Sample, device: torch.device) -> Any:
    inputs = sample.to(device).fresh()
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        return function(*inputs.args, **inputs.kwargs)


def _first_difference(job: Job, got: list[Any], want: list[Any]) -> str:
    for number, (result, expected) in enumerate(zip(got, want), 1):
        if isinstance(expected, Exception):
            break
        if isinstance(result, Exception):
            return f"call {number} of a sequence raises {summary(result)}"
        if found := Comparison(job.rtol, job.atol, DRIFT).difference(result, expected, no_noise):
            return f"in call {number} of a sequence {found.output} {found.text}"
    return ""


def _state_names(job: Job, suite: Suite, sequences: list[list[Sample]], played: list[list[Any]]) -> list[str]:
    """A cache holds what the sizes alone decide, and changes no result. Any other write is state if it is read."""
    reference, alike = suite.reference, _shaped_like_example(suite)

    def after(*calls: Sample) -> nn.Module:
        module = reference.copy()
        with contextlib.suppress(Exception):  # a stream may not take these sizes in this order
            for sample in calls:
                _call(module, sample, reference.device)
        return module

    fresh, ends = contents(reference.pristine), [contents(after(*calls)) for calls in sequences]
    written = {name: None for end in ends for name in end if not same_contents(end[name], fresh.get(name))}
    once, twice, other = (contents(after(*calls)) for calls in (alike[:1], alike[:1] * 2, alike[-1:]))
    names = []
    for name in written:
        is_cache = all(same_contents(once.get(name), each.get(name)) for each in (twice, other))
        trials = () if is_cache else _plain_samples(suite)[: reference.budget.scaled(4, 1)]
        uses = (functools.partial(_call, sample=each, device=reference.device) for each in trials)
        if any(is_read(after(each), name, use) for each, use in zip(trials, uses)):
            names.append(name)
    for calls, results in zip(sequences, played):
        if not names and _first_difference(job, results, [reference.run(sample).result for sample in calls]):
            return list(written)
    return names


def _write_of(name: str, suite: Suite, patches: PatchSet) -> tuple[Frame, ...]:
    """Return the place that assigns to the attribute, or else the first that names it."""
    uses = [
        (isinstance(getattr(node, "ctx", None), ast.Load), frame_of(key, node))
        for key, function in executed_functions(suite, patches).items()
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute | ast.Constant)
        and name.rpartition(".")[2] == (node.attr if isinstance(node, ast.Attribute) else node.value)
    ]
    return (min(uses, key=lambda use: use[0])[1],) if uses else ()
