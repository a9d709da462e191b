"""Repairs a model that keeps state: its twin, which takes the state as tensors, goes through the usual search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from autofix import progress
from autofix.diagnose.advice import BY_KIND
from autofix.diagnose.export import Adapt, Program, as_it_is, export
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.errors import InputError
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import Shapes
from autofix.job import Job
from autofix.padding.modules import trim, with_padded_forward
from autofix.rebuild.builder import Builder
from autofix.rebuild.modules import copy_module
from autofix.reporting.model import Blocker, Fix, Report
from autofix.running.suite import Suite
from autofix.search.attempt import Attempt, Finding
from autofix.search.engine import Ending
from autofix.search.result import Result
from autofix.search.verdict import base_report, decide, shapes_code
from autofix.source.patchset import PatchSet
from autofix.source.render import new_file_diff
from autofix.streaming.code import STATEFUL_MODULE, StateCode, driver
from autofix.streaming.layout import CannotPass, Layout, Survey
from autofix.torch_private.causes import Cause
from autofix.torch_private.specs import bound_arguments, map_specs
from autofix.verification.sequences import Sequences, call
from autofix.verification.state import State, find_state, is_twin, not_kept, shows_state, write_of

PASS_STATE = "state-as-tensors"
"""Stands for the pattern in such a fix."""
_REGROUPED = '''

def _state_apart(forward):
    """Return `((outputs, shapes), state)`, so that the state can be passed on as it is."""
    import functools

    @functools.wraps(forward)
    def regrouped(self, *args, **kwargs):
        (outputs, state), (shapes, _) = forward(self, *args, **kwargs)
        return (outputs, shapes), state

    return regrouped


forward = _state_apart(forward)
'''
Prepare = Callable[[Job], Suite]
Search = Callable[[Job, Suite], Result]


def with_state(job: Job, suite: Suite, search: Callable[[], Result], prepare: Prepare, search_twin: Search) -> Result:
    """Repair the model as it is if a program can keep its state that way, and else repair its twin."""
    if is_twin(job.module):
        return search()
    can_be_inside = job.state == "inside" and job.sizes == "exact" and not job.strict
    state = State()
    if job.state == "explicit" or (can_be_inside and shows_state(job, suite)):
        suite.fill()
        state = find_state(job, suite, PatchSet())
    if job.state == "explicit" or not _is_in_buffers(suite, state):
        return StatefulRepair(job, suite, prepare, search_twin).run(state)
    result = search()
    if result.module is not None or not can_be_inside or not suite.target.keeps_state:
        return result
    if result.state.names or suite.reference.run.has_written:
        state = result.state if result.state.names else find_state(job, suite, PatchSet())
    if not state.names or state.is_out_of_reach:
        return result
    twin = StatefulRepair(job, suite, prepare, search_twin).run(state)
    return result if twin.module is None and _is_in_buffers(suite, state) else twin


def _is_in_buffers(suite: Suite, state: State) -> bool:
    buffers = dict(suite.reference.pristine.named_buffers(remove_duplicate=False)) if suite.target.keeps_state else {}
    return {*state.names, *state.flags} <= buffers.keys()


class StatefulRepair:
    def __init__(self, job: Job, suite: Suite, prepare: Prepare, search: Search) -> None:
        self._job, self._suite, self._prepare, self._search = job, suite, prepare, search
        self._is_inside = job.state == "inside"
        self._sequences, self._example = Sequences(job, suite), suite.reference.example.to(job.home)
        model = suite.reference.pristine
        if "forward" in vars(model):
            raise InputError("the model's `forward` has been replaced on the instance, so its state cannot be passed")
        if not self._is_inside and "state" in bound_arguments(model, job.args, job.kwargs):
            raise InputError('the model has an argument `state` of its own, which state="explicit" would take')

    def run(self, state: State) -> Result:
        if state.problem and state.is_out_of_reach:
            return self._refused(state.problem)
        if self._is_inside and not self._suite.target.keeps_state:
            return self._refused(not_kept(state.names, self._suite, PatchSet()))
        progress.stage("watching the state")
        results = []
        try:
            survey = Survey(self._job, self._suite, self._sequences, [*state.names, *state.flags], state.unmoved)
            for layout in survey.layouts():
                if self._is_inside and layout.dims:
                    raise CannotPass(next(iter(layout.dims))[0], "changes its shape, and a buffer cannot")
                result = self._with_layout(layout, survey)
                while layout.phases > 1 and (option := _remedy(result)) and option not in layout.options:
                    layout.options[option] = True
                    result = self._with_layout(layout, survey)
                results.append(result)
                if result.state.is_out_of_reach:
                    raise CannotPass(result.state.names[0], "holds more of it, outside the module")
                if more := [name for name in result.state.names if name not in survey.held]:
                    unmoved = [*state.unmoved, *result.state.unmoved]
                    return self.run(replace(state, names=[*state.names, *more], unmoved=unmoved))
                if result.module is not None:
                    return result
        except CannotPass as reason:
            message = f"the model keeps state between calls in {state.listed}, and {reason}"
            return self._refused(Obstacle(Kind.STATE, message, write_of(reason.path, self._suite, PatchSet())))
        return results[0]

    def _refused(self, obstacle: Obstacle) -> Result:
        report = base_report(self._job, self._suite, self._suite.spec)
        ending = Ending(Attempt(PatchSet(), self._suite.spec), Finding([obstacle]))
        return Result(_refusal(report, obstacle.public(PatchSet())), None, ending, self._suite)

    def _with_layout(self, layout: Layout, survey: Survey) -> Result:
        job, suite, example = self._job, self._suite, self._example
        twin, initial, later = layout.twin(suite.reference.copy(), example)
        spec = _by_name(suite.reference.pristine, example, suite.spec) | {"state": layout.spec(later)}
        inner = replace(
            job,
            module=twin,
            args=example.args,
            kwargs={**example.kwargs, "state": later},
            dynamic_shapes=spec if suite.spec or layout.dims else None,
            inputs=iter(self._reached_inputs(copy_module(twin), initial)),
            max_sizes={name: n for name, n in (job.max_sizes or {}).items() if name not in layout.paths} or None,
            outputs=None,
            state="reset",
            takes_state=True,
        )
        own = self._prepare(inner)
        own.objects = list(dict.fromkeys([*own.objects, *survey.objects]))
        own.state_attributes = {path.rpartition(".")[2] for path in survey.held}
        result = self._search(inner, own)
        if result.module is not None and own.has_left_layouts:
            raise CannotPass(
                layout.paths[0], "or other state takes another form on some inputs than in the first calls"
            )
        code = StateCode(layout, self._is_inside, bool(suite.reference.pristine._forward_hooks))
        result.report.assumptions = [each for each in result.report.assumptions if each != result.state.assumption]
        self._describe(result, code, initial)
        if result.module is not None and {*result.state.names} <= survey.held:
            self._finish(result, layout, initial)
        elif result.module is None and result.report.reason:
            result.report.reason += f"; the model keeps state between calls in {State(layout.paths).listed}"
        # Later calls run code that a first call does not.
        suite.calls, suite.objects = result.suite.calls, result.suite.objects
        return replace(result, suite=suite, state_code=code)

    def _reached_inputs(self, twin: nn.Module, initial: Any) -> list[tuple[Any, Any]]:
        """Return calls with the states that real sequences reach, to go beside the drawn ones."""
        reached = []
        for calls in self._sequences.usual():
            state = initial
            for sample in calls:
                reached.append((sample.args, {**sample.kwargs, "state": state}))
                try:
                    state = call(twin, sample, self._job.home, state=state)[1]
                except Exception:
                    break
        return reached

    def _finish(self, result: Result, layout: Layout, initial: Any) -> None:
        """Compare the module that is handed out, and its program, with the original over sequences of calls."""
        patches, finding = result.ending.attempt.patches, result.ending.finding
        program: Any = finding.program
        if self._is_inside:
            program = self._export_inside(result, layout)
        elif result.is_generated:
            program = self._export_padded(result, initial)
        if isinstance(program, Program):
            progress.stage("comparing sequences of calls")
            eager = _trimmed(result.module) if result.is_generated else result.module
            run = program.decomposed if self._is_inside else program.run  # only a module's buffers can be put back
            functions: Any = {"in eager mode": eager, f"in {program.target.describe()}": run}
            found = self._sequences.difference(functions, True, None if self._is_inside else initial)
            frames = write_of(layout.paths[0], self._suite, patches) if layout.paths else ()
            program = Obstacle(Kind.STATE, found, frames) if found else program
        if isinstance(program, Program):
            finding.program, result.report.exported_program = program, program.exported
        else:
            message = f"{program.message}; the model keeps state between calls in {State(layout.paths).listed}"
            _refusal(result.report, replace(program, message=message).public(patches))
            result.module, finding.holds = None, False

    def _export_inside(self, result: Result, layout: Layout) -> Program | Obstacle:
        attempt, report = result.ending.attempt, result.report
        builder = Builder(self._suite.reference.copy, result.suite.calls, attempt.patches)
        spec = {name: entry for name, entry in (attempt.spec or {}).items() if name != "state"} or None
        report.args, report.kwargs = self._example.args, self._example.kwargs
        report.dynamic_shapes, report.dynamic_shapes_code = spec, shapes_code(spec) if spec else ""
        return self._export(result, lambda: layout.twin(builder.build(), self._example, inside=True)[0], as_it_is)

    def _export_padded(self, result: Result, initial: Any) -> Program | Obstacle:
        if uneven := _padded_state(result, initial):
            return Obstacle(Kind.PADDING, f"`{uneven}` would come back padded, and so be no state for the next call")
        ((name, code),) = result.padded_files.items()
        code = result.padded_files[name] = code + _REGROUPED
        result.report.diff = new_file_diff(name, code)
        return self._export(result, lambda: with_padded_forward(result.suite.reference.copy(), code), _trimmed)

    def _export(self, result: Result, build: Callable[[], nn.Module], adapt: Adapt) -> Program | Obstacle:
        report, suite, result.module = result.report, result.suite, build()
        example, patches = Sample(report.args, report.kwargs), result.ending.attempt.patches
        return export(build, example, report.dynamic_shapes, self._job, suite.target, patches, suite, adapt)

    def _describe(self, result: Result, code: StateCode, initial: Any) -> None:
        report, layout, listed = result.report, code.layout, State(code.layout.paths).listed
        frames = write_of(layout.paths[0], self._suite, PatchSet()) if layout.paths else ()
        message = f"the model keeps state between calls in {listed}" if listed else "the model takes no `state`"
        blocker = Obstacle(Kind.STATE, message, frames).public(PatchSet(), PASS_STATE)
        where = "buffers under export" if self._is_inside else "the input and output `state`"
        report.blockers.insert(0, blocker)
        report.fixes.insert(0, Fix(PASS_STATE, f"the state becomes {where}", blocker.file, blocker.line))
        if result.module is None:
            return
        if report:
            decide(report, True)
        report.diff += "" if result.is_generated else new_file_diff(f"{STATEFUL_MODULE}.py", code.module())
        report.assumptions += [] if "restarts" in layout.options else _kept_sizes(layout, self._suite.shapes)
        counters = [key for key, kind in layout.options.get("numbers", {}).items() if kind == "int"]
        report.assumptions += [f"{State(counters).listed} must stay within int64"] * bool(counters)
        report.notes = [note for note in report.notes if not (self._is_inside and note.startswith("export with these"))]
        report.notes.append(f"{message}; sequences of calls were compared too")
        if not self._is_inside:
            report.initial_state = initial
            report.notes.append(f"to run it over a stream:\n{driver(self._job.target, initial)}")


def _remedy(result: Result) -> str:
    """Return the option of `_with_state` that may remove the blocker, if the `cond` over the phases is its cause."""
    finding = result.ending.finding
    if any(each.cause is Cause.STORED_CONSTANT for each in finding.obstacles):
        return "constants"
    return "unbacked" if finding.failure and finding.failure.error else ""


def _by_name(model: nn.Module, example: Sample, spec: Any) -> dict[str, Any]:
    """Return the spec as a dict, in which one more input can be named."""
    spec = spec or map_specs(model, example.args, example.kwargs, None, lambda leaf, entry: None)
    return spec if isinstance(spec, dict) else dict(zip(bound_arguments(model, example.args, example.kwargs), spec))


def _trimmed(function: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        padded, state = function(*args, **kwargs)
        return trim(*padded), state

    return run


def _padded_state(result: Result, initial: Any) -> str:
    """Return the key of a state tensor that the padded module returns larger than it is."""
    assert result.module is not None
    first = Sample(result.report.args, {**result.report.kwargs, "state": initial})
    (_, state), (_, shapes) = call(result.module, first, result.suite.reference.device)
    return next((key for key in state if list(state[key].shape) != shapes[key].tolist()), "")


def _kept_sizes(layout: Layout, shapes: Shapes) -> list[str]:
    axes = {at: None for each in layout.options.get("follows", {}).values() for at in each.values()}
    return [f"{shapes.axis_name(*at)} stays the same within a stream; the program raises otherwise" for at in axes]


def _refusal(report: Report, blocker: Blocker) -> Report:
    report.verdict, report.reason, report.notes = "refused", "a blocker remains", [BY_KIND[Kind.STATE]]
    report.blockers.append(blocker)
    return report
