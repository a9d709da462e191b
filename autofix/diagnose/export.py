"""Exports a module as the user will, and says what stood in the way."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram

from autofix import progress, torch_private
from autofix.diagnose.early_stop import EarlyStop, Stopped, turned_away, while_decomposing
from autofix.diagnose.guards import Guards
from autofix.diagnose.handlers import at_caught_call
from autofix.diagnose.inner_checks import inner_check
from autofix.diagnose.inner_math import at_math_call
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames, node_frames
from autofix.diagnose.outer_variables import keeping_outer_variables
from autofix.diagnose.replay import failing_node
from autofix.diagnose.roundings import with_roundings
from autofix.diagnose.untraced import at_its_source
from autofix.diagnose.untried import aim_at_guards
from autofix.errors import InputError, error_chain, raise_shortage
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.attributes import with_traced_numbers
from autofix.rebuild.builder import Builder
from autofix.rebuild.written import Written
from autofix.running.placement import CPU, callers_default
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import function_of
from autofix.source.patchset import PatchSet
from autofix.targets.base import Deployed, Exported, Rejected, Target, all_nodes, operator_of
from autofix.torch_private.causes import Cause, cause_of, summary, undecided_condition
from autofix.torch_private.contexts import forget_control_flow
from autofix.torch_private.stacks import error_stack, is_python_test
from autofix.torch_private.watch import ExportWatch

EXPORT_WORK = 100
"""What an export costs beside its traced nodes, counted in such nodes."""
VERIFYING_WEIGHT = 4
"""How much more a node costs if its program goes on to be decomposed and verified."""
WORTH_A_TRIAL = 200
"""Past that much work, running a program on a few inputs costs much less than decomposing it."""
Adapt = Callable[[Any], Any]
"""Wraps a module or program so that it returns what the original does."""
_TRACED_BACK = {Cause.UNTRACED: at_its_source, Cause.CAUGHT_CALL: at_caught_call, Cause.MATH_INSIDE: at_math_call}
"""Export notices these causes far from the line that is to blame."""


def as_it_is(function: Any) -> Any:
    return function


@dataclass
class Program:
    exported: ExportedProgram
    lowered: ExportedProgram
    deployed: Deployed
    guards: Guards
    target: Target
    adapt: Adapt
    untried: list[Obstacle] = field(default_factory=list)
    """Guards that exclude sizes which cost too much to try on the original."""
    is_as_written: bool = False
    stored_numbers: frozenset[str] = frozenset()
    """The attributes in which the trace left a number that follows the inputs."""

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        return self.adapt(self.deployed)

    @functools.cached_property
    def module(self) -> torch.fx.GraphModule:
        return self.lowered.module()

    @functools.cached_property
    def decomposed(self) -> Callable[..., Any]:
        return self.adapt(self.module)

    @functools.cached_property
    def undecomposed(self) -> Callable[..., Any]:
        return self.adapt(self.exported.module())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A failed export prints its partial graph and logs at length; the report says the same in short."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            with contextlib.redirect_stdout(io.StringIO()):
                yield
    finally:
        logging.disable(previous)


def export(
    build: Callable[[], nn.Module],
    example: Sample,
    spec: Any,
    job: Job,
    target: Target,
    patches: PatchSet,
    suite: Suite,
    adapt: Adapt = as_it_is,
    stops_at_guards: bool = False,
    written: Written | None = None,
    held: Program | None = None,
) -> Program | Obstacle:
    """Return the program on its target, or the first blocker. If the suite has no inputs yet, they are drawn after it.

    With `written`, the files' own code is exported. With `held`, that program is only handed to the target.
    """
    watch, weight, stored = ExportWatch(), 1, set[str]()

    @contextlib.contextmanager
    def fresh_module() -> Iterator[nn.Module]:
        module = suite.reference.copy() if written else build()  # export may leave traced values in its caches
        with (
            written.installed(module) if written else contextlib.nullcontext(),
            torch.set_grad_enabled(job.exports_with_grad),
            keeping_outer_variables(suite),
        ):
            yield module

    def deployed(exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        progress.stage(f"loading the program in {target.title}")
        return target.deploy(Exported(exported, lowered, example.fresh(), spec, build, fresh_module))

    try:
        if held:
            return replace(held, deployed=deployed(held.exported, held.lowered), target=target, adapt=adapt)
        progress.stage("exporting")
        if stops_at_guards:
            watch.checkpoint = EarlyStop(watch, suite, patches)
        with fresh_module() as module, target.exporting():
            exported = _traced(module, example, spec, job.strict, watch, stored.update)
        guards, untried = Guards(watch, suite.shapes, patches), []
        if stops_at_guards:
            suite.fill()
            untried = aim_at_guards(guards, suite, patches)
            if found := _before_decomposing(exported, guards, suite, patches, watch.work):
                return found
        progress.stage("decomposing")
        rest = target, adapt, untried, bool(written), frozenset(stored)
        weight = VERIFYING_WEIGHT
        guards = Guards(watch, suite.shapes, patches)
        watch.checkpoint = while_decomposing(watch, suite, patches) if stops_at_guards else lambda: None
        try:
            with watch.watching():
                lowered = exported.run_decompositions()
        except Exception as error:
            # If the back end fails too, torch's own error is the one that says where and why.
            with contextlib.suppress(Rejected):
                if not target.needs_lowered:
                    return Program(exported, exported, deployed(exported, exported), guards, *rest)
            if cause_of(error) is Cause.CHECK_INSIDE and (found := inner_check(exported, patches)):
                return found
            raise
        is_narrowed = stops_at_guards and guards.has_restated()
        guard = _guard_in_the_way(lowered, guards, suite, not suite.is_changed_by(patches)) if is_narrowed else None
        return guard or Program(exported, lowered, deployed(exported, lowered), guards, *rest)
    except Rejected as rejected:
        frames = node_frames(rejected.node, patches) if rejected.node else ()
        operator = operator_of(rejected.node) if rejected.node else ""
        return Obstacle(Kind.TARGET, str(rejected), frames, operator=operator)
    except InputError:
        raise
    except (Exception, Stopped) as error:
        raise_shortage(error)
        failure = error
    finally:
        suite.search_work += EXPORT_WORK + weight * watch.work
        forget_control_flow()

    guards = Guards(watch, suite.shapes, patches)
    if not suite.is_filled:
        progress.say(f"blocker: {(guards.pinned() or _blamed(failure, guards, [], patches)).public(patches)}")
        suite.fill()
        if isinstance(failure, Stopped) and not guards.pinning(case.sample for case in suite.cases):
            # The original takes no other size either, so the pin is not the whole story.
            return export(build, example, spec, job, target, patches, suite, adapt, stops_at_guards, written)
    return _traced_back(failure, guards, suite, patches, stops_at_guards)


def _traced_back(
    failure: Exception | Stopped, guards: Guards, suite: Suite, patches: PatchSet, stops_at_guards: bool
) -> Obstacle:
    """Return the blocker with its sources."""
    if stops_at_guards and cause_of(failure) is Cause.SIZE_GUARD:
        aim_at_guards(guards, suite, patches)  # a fix removes the guard, so it must hold where the guard does not
    samples = [case.sample for case in suite.cases]
    obstacle, earlier = _blamed(failure, guards, samples, patches), guards.tested_remainder(samples)
    # An error in the code that pads is mended first, so that the test may then be needless.
    callers = {frame.function for frame in obstacle.frames} if obstacle.kind is Kind.DATA else set()
    if earlier and callers.isdisjoint(frame.function for frame in earlier.frames[-1:]):
        obstacle = earlier
    if obstacle.kind is Kind.DATA and suite.space.equal_pairs(obstacle.twins):
        obstacle = replace(obstacle, sources=(*obstacle.frames, *obstacle.sources))  # mended best on entry
    return _TRACED_BACK.get(obstacle.cause, with_roundings)(obstacle, suite, patches)


def _traced(
    module: nn.Module,
    example: Sample,
    spec: Any,
    strict: bool,
    watch: ExportWatch,
    note_stored: Callable[[Iterator[str]], None] = lambda _: None,
) -> ExportedProgram:
    inputs = example.fresh()

    def note_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        watch.note_inputs(_in_order(example, args, kwargs))

    hook: contextlib.AbstractContextManager[Any] = (
        watch.noting_fakes_of(inputs.leaves)
        if strict
        else module.register_forward_pre_hook(note_inputs, with_kwargs=True)
    )
    # Export puts the attributes back when it is done. A twin's table of hooks takes no handle.
    hooks = {} if strict else {id(watch): lambda traced, *_: note_stored(with_traced_numbers(traced))}
    with hook, mock.patch.dict(module._forward_hooks, hooks), watch.watching(), callers_default(_device_of(example)):
        return torch.export.export(module, inputs.args, inputs.kwargs, dynamic_shapes=spec, strict=strict)


def _device_of(example: Sample) -> torch.device:
    return next((x.device for x in example.leaves if isinstance(x, torch.Tensor) and x.device != CPU), CPU)


def trace_alone(module: nn.Module, example: Sample, spec: Any, job: Job, suite: Suite) -> ExportedProgram | None:
    """Return torch's program without decomposing it, or None if export fails."""
    try:
        with torch.set_grad_enabled(job.exports_with_grad), keeping_outer_variables(suite):
            return _traced(module, example, spec, job.strict, ExportWatch())
    except Exception as error:
        raise_shortage(error)
        return None
    finally:
        forget_control_flow()


def guards_at_failure(suite: Suite, patches: PatchSet, sample: Sample, spec: Any) -> Guards | None:
    """Trace the model on an input that it rejects. Return the guards that lead there, or None if it does not fail."""
    watch, module = ExportWatch(), Builder(suite.reference.copy, suite.calls, patches).build()
    try:
        with keeping_outer_variables(suite):
            _traced(module, sample.to(suite.reference.device), spec, False, watch)
    except Exception as error:
        raise_shortage(error)
        if cause_of(error) is not Cause.SIZE_GUARD and undecided_condition(error) is None:
            return Guards(watch, suite.shapes, patches)
    finally:
        forget_control_flow()
    return None


def _blamed(error: Exception | Stopped, guards: Guards, samples: list[Sample], patches: PatchSet) -> Obstacle:
    if isinstance(error, Stopped):
        return error.obstacle
    if cause_of(error) is Cause.SIZE_GUARD:
        return guards.culprit(samples, str(error))
    # A size that was pinned earlier is the cause of much that fails later.
    obstacle = guards.pinning(samples) or _from_error(error, guards, patches)
    return obstacle if obstacle.frames else guards.violated_by(guards.binding(samples)) or obstacle


def _before_decomposing(
    exported: ExportedProgram, guards: Guards, suite: Suite, patches: PatchSet, work: int
) -> Obstacle | None:
    """Finding a blocker now saves decomposing a program that cannot hold."""
    if guard := _guard_in_the_way(exported, guards, suite, not suite.is_changed_by(patches)):
        return with_roundings(guard, suite, patches)
    return _check_in_the_way(exported, guards, suite, patches) if work > WORTH_A_TRIAL else None


def _guard_in_the_way(exported: ExportedProgram, guards: Guards, suite: Suite, is_original: bool) -> Obstacle | None:
    sample = turned_away(guards, suite, is_original)
    is_refused = sample is not None and suite.reference.runner(exported.module())(sample).error is not None
    return guards.violated_by([sample]) if sample and is_refused else None


def _check_in_the_way(exported: ExportedProgram, guards: Guards, suite: Suite, patches: PatchSet) -> Obstacle | None:
    """Return an operator's run-time check that turns away an input with a size of 1. Decomposing would keep it."""
    if not suite.is_changed_by(patches) or "_assert_scalar" not in map(operator_of, all_nodes(exported)):
        return None
    runner, firsts = suite.reference.runner(module := exported.module()), dict[frozenset[str], Sample]()
    # In the verifier's order, so that the blocker is the one that it would find.
    for sample in (case.sample for case in suite.cases if not case.sample.traits):
        firsts.setdefault(suite.shapes.ones_of(sample), sample)
    for sample in (each for ones, each in firsts.items() if ones):
        if (error := runner(sample).error) is not None:
            found = failing_node(module, guards, sample.to(runner.device), patches, error)
            return found if found.cause is Cause.OPERATOR_GUARD else None
    return None


def _in_order(example: Sample, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return Sample(args, {name: kwargs.get(name) for name in example.kwargs}).leaves


def _from_error(error: Exception, guards: Guards, patches: PatchSet) -> Obstacle:
    stack = error_stack(error)
    frames = model_frames(stack, patches)
    sizes = _traced_sizes(error)
    symbols = {symbol for names in sizes.values() for size in names.values() for symbol in size.free_symbols}
    condition, cause = undecided_condition(error, symbols), cause_of(error)
    if cause is Cause.PENDING_UNBACKED and not frames:
        message = "export makes a size from tensor values here, and then loses track of it"
        return Obstacle(Kind.TRACE, message, guards.maker_of_pending(str(error)), cause=cause)
    if condition is None and cause is not Cause.NEEDS_BOOL:
        return Obstacle(Kind.TRACE, f"export fails: {summary(error)}", frames, cause=cause)
    condition = guards.watch.unhinted.get(condition, condition)
    if condition in (sympy.true, sympy.false):  # only the example's sizes have settled it
        condition = None
    needs_number = condition is not None and not isinstance(condition, sympy.Rel | sympy.logic.boolalg.BooleanFunction)
    need = "Python needs a number" if needs_number else "export must decide a condition"
    sources = () if condition is None or is_python_test(stack) else guards.remainders(condition)
    message = f"{need} that depends on tensor values"
    twins = guards.undecided_dimensions()
    obstacle = Obstacle(Kind.DATA, message, frames, condition, twins=twins, sources=sources, cause=cause)
    obstacle = replace(obstacle, operator=guards.watch.undecided_in)
    traced_by_dynamo = any(getattr(link, "real_stack", None) for link in error_chain(error))
    return obstacle if traced_by_dynamo else replace(obstacle, sizes=sizes)


def _traced_sizes(error: Exception) -> dict[FunctionId, dict[str, sympy.Basic]]:
    sizes: dict[FunctionId, dict[str, sympy.Basic]] = {}
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if is_model_code(code.co_filename) and code.co_flags & inspect.CO_OPTIMIZED and (key := function_of(code)):
            for name, value in entry.tb_frame.f_locals.items():
                whole, items = (f"{name}.shape", value.shape) if isinstance(value, torch.Tensor) else (name, value)
                is_listed = type(items) in (list, tuple) or whole != name
                parts = {f"{whole}[{n}]": size for n, size in enumerate(items)} if is_listed else {name: value}
                traced = {text: torch_private.symbolic(part) for text, part in parts.items()}
                sizes.setdefault(key, {}).update({k: v for k, v in traced.items() if v is not None and v.free_symbols})
        entry = entry.tb_next
    return sizes
