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
from autofix.inputs.sample import Sample, Trait
from autofix.job import Job
from autofix.observe.attributes import contents, is_read, same_contents
from autofix.running.compare import Comparison, no_noise
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import summary, tree_map_only
from autofix.verification.hidden_state import names_read, outside_state, unreached_uses

USUAL_CALLS, MOST_CALLS = 12, 64
RARE_INPUTS = 24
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
    alike, rare = _shaped_like_example(suite), _rare_samples(suite)
    pairs = [(alike[0], alike[-1]), *((each, each) for each in rare[: reference.budget.scaled(RARE_INPUTS, 0)])]
    if (outside := outside_state(suite, pairs)) and job.state != "reset":
        message = f"the model keeps state between calls in {State(outside).listed}, outside the module"
        return State(outside, Obstacle(Kind.STATE, message, _write_of(outside[0], suite, patches)))
    unseen_reads, unseen_writes = unreached_uses(suite, patches)
    if not reference.run.has_written and not unseen_writes:
        return State(opaque + outside)
    progress.stage("comparing sequences of calls")
    usual = list(_sequences(suite))
    sequences = [*usual, *([alike[0], each, each, alike[-1]] for each in rare)]
    wanted = [_play(reference.run, calls) for calls in sequences]
    state = State(outside + _state_names(job, suite, sequences, wanted, unseen_reads, unseen_writes))
    if job.state == "reset":
        return state
    kept = program.lowered.graph_signature.buffers_to_mutate.values() if program and program.target.keeps_state else ()
    if program and (lost := [name for name in state.names if name not in kept]):
        where = "an exported program keeps only buffers" if program.target.keeps_state else "this target keeps none"
        message = f"the model keeps state between calls in {State(lost).listed}, and {where}"
        return State(state.names, Obstacle(Kind.STATE, message, _write_of(lost[0], suite, patches)))
    functions = {"in eager mode": build()} | ({"in the exported program": program.decomposed} if program else {})
    for where, function in functions.items():
        runner = reference.runner(function)
        for index, (calls, want) in enumerate(zip(sequences, wanted)):
            difference = _first_difference(job, _play(runner, calls), want)
            # What an odd input does on a first call has been judged, with the allowances for NaN and ties.
            if difference and (index < len(usual) or _agrees_alone(job, runner, reference.run, calls[1])):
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


def _rare_samples(suite: Suite) -> list[Sample]:
    """Return the witnesses of each branch outcome, and then inputs with ties, zeros and non-finite values."""
    odd = [case for case in suite.cheap if case.sample.traits & {Trait.THRESHOLD, Trait.NON_FINITE}]
    by_outcome = {(key, outcome): case for case in suite.cases[::-1] for key in case.took for outcome in case.took[key]}
    cases = [*by_outcome.values(), *[*suite.witnesses, *odd][: suite.reference.budget.scaled(RARE_INPUTS, 1)]]
    return [case.sample for case in dict.fromkeys(cases)]


def _agrees_alone(job: Job, runner: Runner, original: Runner, sample: Sample) -> bool:
    return not _first_difference(job, _play(runner, [sample]), _play(original, [sample]))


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


def _state_names(
    job: Job,
    suite: Suite,
    sequences: list[list[Sample]],
    played: list[list[Any]],
    unseen_reads: set[str],
    unseen_writes: set[str],
) -> list[str]:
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
    rare = _rare_samples(suite) if written else []
    repeats = [(once, twice), (once, other), *((contents(after(x)), contents(after(x, x))) for x in rare)]
    lost = unseen_writes & names_read(suite)
    names = [name for name in fresh if name.rpartition(".")[2] in lost and name not in written]
    for name in written:
        if all(same_contents(first.get(name), second.get(name)) for first, second in repeats):
            continue
        trials = [*_plain_samples(suite)[: reference.budget.scaled(4, 1)], *rare]
        uses = (functools.partial(_call, sample=each, device=reference.device) for each in trials)
        is_used = name.rpartition(".")[2] in unseen_reads
        if is_used or any(is_read(after(each), name, use) for each, use in zip(trials, uses)):
            names.append(name)
    for calls, results in zip(sequences, played):
        if not names and _first_difference(job, results, [reference.run(sample).result for sample in calls]):
            return list(written)
    return names


def _word(node: ast.AST) -> Any:
    match node:
        case ast.Attribute(_, word) | ast.Name(word) | ast.Constant(word):
            return word
    return None


def _write_of(name: str, suite: Suite, patches: PatchSet) -> tuple[Frame, ...]:
    """Return the place that assigns to the attribute in the author's code, or else the first that names it."""

    def uses(version: PatchSet) -> Iterator[tuple[FunctionId, Any]]:
        for key, function in executed_functions(suite, version).items():
            yield from ((key, node) for node in ast.walk(function) if _word(node) == name.rpartition(".")[2])

    def rank(node: Any) -> tuple[bool, bool]:
        return isinstance(node, ast.Name), isinstance(getattr(node, "ctx", None), ast.Load)

    written = min(uses(PatchSet()), key=lambda use: rank(use[1]), default=None)
    if written is None or (
        isinstance(written[1], ast.Name) and written[1].id not in suite.globals.get(written[0].path, ())
    ):
        return ()
    line_of = patches.patch(written[0].path).original_line
    found = [use for use in uses(patches) if use[0].path == written[0].path] or [written]
    return (frame_of(*min(found, key=lambda use: (abs(line_of(use[1].lineno) - written[1].lineno), rank(use[1])))),)
