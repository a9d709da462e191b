"""Finds what one call leaves behind for the next, and whether a program keeps it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from autofix import progress
from autofix.diagnose.export import Program
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.attributes import (
    FromValues,
    OtherSelections,
    contents,
    is_read,
    reads_only_own_entries,
    same_contents,
    same_forms,
    tables,
)
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.verification.clocks import frozen_clock
from autofix.verification.draws import frozen_draw
from autofix.verification.hidden_state import (
    holders_of_read_numbers,
    outside_state,
    read_among,
    shared_with_globals,
    unreached_uses,
)
from autofix.verification.opaque_state import opaque_state
from autofix.verification.sequences import RARE_INPUTS, Sequences, call, first_difference, play, results_of

SIZED_BY_VALUES = "has a size that tensor values decide, and that none of the inputs changed"


@dataclass
class State:
    names: list[str] = field(default_factory=list)
    """The attributes through which one call can change a later result."""
    problem: Obstacle | None = None
    flags: list[str] = field(default_factory=list)
    """Those that the first call settles, and that tell later calls from it."""
    is_out_of_reach: bool = False
    """Whether it lies where no program could keep it."""
    unmoved: list[str] = field(default_factory=list)
    """Those whose numbers follow the inputs, though no sample changed them."""

    @property
    def assumption(self) -> str:
        return f"each call is a fresh module's first; later calls would depend on {self.listed}"

    @property
    def listed(self) -> str:
        return ", ".join(f"`{name}`" for name in self.names)


def is_twin(model: nn.Module) -> bool:
    """Tell whether an earlier repair has made tensors of this model's state."""
    forward = vars(model).get("forward")
    return any(isinstance(plan, dict) and "layouts" in plan for plan in getattr(forward, "args", ()))


def shows_state(job: Job, suite: Suite) -> bool:
    """Tell whether a second call on the example differs from the first, in its result or in what it leaves."""
    reference, example = suite.reference, suite.reference.example
    if not reference.run.has_written:
        return False
    first, second = (contents(_after(suite, *[example] * count)) for count in (1, 2))
    results = play(reference.run, [example] * 2)
    changes = any(not same_contents(first.get(name), second[name]) for name in second)
    return changes or bool(first_difference(job, results[1:], results))


def find_state(
    job: Job, suite: Suite, patches: PatchSet, sequences: Sequences | None = None, stored_numbers: Collection[str] = ()
) -> State:
    """Return the original's state. It has a problem if no program could keep it.

    `stored_numbers` are attributes that a trace has shown to follow the inputs, though no sample may change them.
    """
    reference, sequences = suite.reference, sequences or Sequences(job, suite)
    if shared := shared_with_globals(suite, job.module):
        message = f"the model writes to what it shares with the global `{shared[0]}`, and a copy of it shares nothing"
        return State(shared, Obstacle(Kind.STATE, message, write_of(shared[0], suite, patches)), is_out_of_reach=True)
    alike, rare = sequences.alike, sequences.rare[: reference.budget.scaled(RARE_INPUTS, 0)]
    outside = outside_state(suite, pairs := [(alike[0], alike[-1]), *((each, each) for each in rare)])
    if outside and job.state != "reset":
        message = f"the model keeps state between calls in {State(outside).listed}, outside the module"
        return State(outside, Obstacle(Kind.STATE, message, write_of(outside[0], suite, patches)), is_out_of_reach=True)
    opaque = [name for name in opaque_state(suite, pairs) if name not in outside]
    if opaque and job.state != "reset":
        message = f"the model keeps state between calls in {State(opaque).listed}, which no program can hold"
        return State(opaque, Obstacle(Kind.STATE, message, write_of(opaque[0], suite, patches)), is_out_of_reach=True)
    unseen_reads, unseen_writes = unreached_uses(suite, patches)
    if not reference.run.has_written and not unseen_writes and not stored_numbers:
        return State(opaque + outside, is_out_of_reach=bool(opaque + outside))
    progress.stage("comparing sequences of calls")
    names, written = _state_names(job, suite, sequences, unseen_reads, unseen_writes, stored_numbers)
    settled = [name for name in written if name not in names] if names else []
    flags = settled if settled and _matter(job, suite, settled) else []
    flags = [name for name in flags if _matter(job, suite, [name])] or flags
    unmoved = [name for name in names if name in stored_numbers and name not in written]
    return State(outside + names, None, flags, bool(outside), unmoved)


def check_state(job: Job, suite: Suite, patches: PatchSet, build: Callable[[], Any], program: Program | None) -> State:
    """Return the original's state, and why the module or the program would not equal it over many calls."""
    state = find_state(
        job, suite, patches, sequences := Sequences(job, suite), program.stored_numbers if program else ()
    )
    if program and not state.problem:
        state.problem = frozen_draw(job, suite, sequences, PatchSet()) or frozen_clock(
            job, suite, sequences, PatchSet()
        )
    if state.problem or job.state == "reset" or not (state.names or suite.reference.run.has_written):
        return state
    kept = program.lowered.graph_signature.buffers_to_mutate.values() if program and program.target.keeps_state else ()
    lost = [name for name in state.names if name not in kept and not (kept and is_twin(job.module))]
    if program and lost:
        return replace(state, problem=not_kept(lost, suite, patches))
    if program and (resized := sized_by_values(suite, state.names)):
        name = min(resized)[0]
        message = f"the model keeps state between calls in {state.listed}, and `{name}` {SIZED_BY_VALUES}"
        return replace(state, problem=Obstacle(Kind.STATE, message, write_of(name, suite, patches)))
    functions = {"in eager mode": build()}
    # If neither side keeps anything, each call is a first one, and those have been compared.
    if program and (state.names or _writes_to_itself(program)):
        functions["in the exported program"] = program.decomposed
    if message := sequences.difference(functions, bool(state.names)):
        message += f"; the model keeps state in {state.listed}" * bool(state.names)
        frames = write_of(state.names[0], suite, patches) if state.names else ()
        return replace(state, problem=Obstacle(Kind.STATE, message, frames))
    return state


def sized_by_values(suite: Suite, paths: Collection[str]) -> set[tuple[str, int]]:
    """Return the axes in these attributes that take another size if masks and counts come out otherwise."""
    reference, found = suite.reference, set[tuple[str, int]]()

    def shapes(selects_all: bool | None) -> list[dict[str, list[torch.Size]]]:
        module, after = reference.copy(), []
        flow = FromValues() if selects_all is None else OtherSelections(selects_all)
        with suppress(Exception):  # no input may come out in this way
            for _ in range(2):
                flow.run(module, reference.example, reference.device)
                held = contents(module)
                after.append({path: [x.shape for x in held.get(path, ()) if torch.is_tensor(x)] for path in paths})
        return after

    usual = shapes(None) if paths else []
    for own, other in (pair for each in (True, False) if paths for pair in zip(usual, shapes(each))):
        for path in (each for each in paths if [*map(len, own[each])] == [*map(len, other[each])]):
            sizes = (enumerate(zip(*pair)) for pair in zip(own[path], other[path]))
            found |= {(path, axis) for axes in sizes for axis, (a, b) in axes if a != b}
    return found


def _writes_to_itself(program: Program) -> bool:
    """Only a decomposed program lists its writes."""
    kinds = {spec.kind.name for spec in program.lowered.graph_signature.output_specs}
    return program.lowered is program.exported or bool(kinds - {"USER_OUTPUT", "USER_INPUT_MUTATION"})


def not_kept(names: list[str], suite: Suite, patches: PatchSet) -> Obstacle:
    where = "an exported program keeps only buffers" if suite.target.keeps_state else "this target keeps none"
    message = f"the model keeps state between calls in {State(names).listed}, and {where}"
    return Obstacle(Kind.STATE, message, write_of(names[0], suite, patches))


def _after(suite: Suite, *calls: Sample) -> nn.Module:
    module = suite.reference.copy()
    results_of(module, calls, suite.reference.device)  # it ends early if a stream does not take these sizes in turn
    return module


def _from_values(suite: Suite, sample: Sample) -> list[str]:
    """Return the attributes that a call computes from its inputs' values, though every sample may give the same."""
    module, flow = suite.reference.copy(), FromValues()
    flow.run(module, sample, suite.reference.device)
    return [name for name, leaves in contents(module).items() if flow.reach(leaves)]


def _matter(job: Job, suite: Suite, names: list[str]) -> bool:
    """Tell whether a second call comes out otherwise if these attributes are put back as they were at first."""
    reference, example = suite.reference, suite.reference.example
    module = _after(suite, example)
    used, fresh = (dict(each.named_modules(remove_duplicate=False)) for each in (module, reference.copy()))
    for owner, _, name in (path.rpartition(".") for path in names):
        if owner not in used or owner not in fresh:
            continue  # a call makes this submodule
        for table, first in zip(tables(used[owner]), tables(fresh[owner])):
            table.pop(name, None)
            table.update({name: first[name]} if name in first else {})
    return bool(
        first_difference(job, play(reference.runner(module), [example]), play(reference.run, [example] * 2)[1:])
    )


def _state_names(
    job: Job,
    suite: Suite,
    sequences: Sequences,
    unseen_reads: set[str],
    unseen_writes: set[str],
    stored_numbers: Collection[str],
) -> tuple[list[str], list[str]]:
    """Return the attributes that are state, and all that are written.

    A cache holds what the sizes alone decide, and changes no result. Any other write is state if it is read.
    """
    reference, alike, after = suite.reference, sequences.alike, functools.partial(_after, suite)
    fresh, written, changes_results = contents(reference.pristine), dict[str, None](), False
    for calls in (*sequences.usual(), *sequences.around_rare()):
        results = results_of(module := reference.copy(), calls, reference.device)
        written |= {name: None for name, end in contents(module).items() if not same_contents(end, fresh.get(name))}
        changes_results = changes_results or bool(first_difference(job, results, sequences.as_first_calls(calls)))
    # A write may stand in a branch that the example does not take.
    from_values = [name for each in (reference.example, *sequences.rare) for name in _from_values(suite, each)]
    written |= dict.fromkeys(from_values)
    # A number may settle on one value, such as 0.0 after None, on every input at hand.
    holders = holders_of_read_numbers(suite)
    from_values += [name for name in written if name.rpartition(".")[2] in holders]
    once, twice, other = (contents(after(*calls)) for calls in (alike[:1], alike[:1] * 2, alike[-1:]))
    rare = sequences.rare if written else []
    repeats = [(once, twice), (once, other), *((contents(after(x)), contents(after(x, x))) for x in rare)]
    unchanged = {path: path.rpartition(".")[2] for path in fresh if path not in written}
    unseen = {path: name for path, name in unchanged.items() if name in unseen_writes or path in stored_numbers}
    lost = read_among(suite, {*unseen.values()})
    names = [path for path, name in unseen.items() if name in lost]
    for name in written:
        if name not in from_values and all(same_contents(a.get(name), b.get(name)) for a, b in repeats):
            continue
        trials = [*sequences.plain[: reference.budget.scaled(4, 1)], *rare]
        is_used = name.rpartition(".")[2] in unseen_reads
        is_settled = all(same_forms(a.get(name), b.get(name)) for a, b in repeats)
        if is_used or any(_reads_last_call(suite, each, name, is_settled) for each in trials):
            names.append(name)
    return names or list(written) * changes_results, list(written)


def _reads_last_call(suite: Suite, sample: Sample, name: str, is_settled: bool) -> bool:
    use = functools.partial(call, sample=sample, device=suite.reference.device)
    is_touched = is_read(_after(suite, sample), name, use, is_settled)
    return is_touched and not reads_only_own_entries(_after(suite, sample), name, use)


def _word(node: ast.AST) -> Any:
    match node:
        case ast.Attribute(_, word) | ast.Name(word) | ast.Constant(word):
            return word
    return None


def write_of(name: str, suite: Suite, patches: PatchSet) -> tuple[Frame, ...]:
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
