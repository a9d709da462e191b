"""Watches a model's state over sequences of calls, and works out how it becomes tensors.

The sequences only propose. Tracing shows that each layout leads to a known one, and the fuzzer draws the tensors.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.objects.registry import Registration, register_objects, trace_counters
from autofix.observe.attributes import contents
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.streaming import runtime
from autofix.streaming.sharing import written_while_shared
from autofix.torch_private import tree_map_only
from autofix.torch_private.specs import NamedAxis
from autofix.verification.sequences import Calls, Sequences, call
from autofix.verification.state import SIZED_BY_VALUES, sized_by_values

MOST_PHASES, FEW_PHASES = 17, 4
Axis = tuple[str, int]
_PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device, type(...), enum.Enum)


class CannotPass(Exception):
    """The state has no form as tensors. The message says why."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"`{path}` {reason}")
        self.path = path


@dataclass
class Layout:
    paths: list[str]
    calls: int
    """After that many calls on the example, every layout has appeared and every dynamic size is at least 2."""
    options: dict[str, Any] = field(default_factory=dict)
    """The other arguments of `_with_state`."""
    dims: dict[Axis, Any] = field(default_factory=dict)
    phases: int = 1

    def twin(self, model: nn.Module, example: Sample, inside: bool = False) -> tuple[nn.Module, Any, Any]:
        """Return the model with its state as tensors, the first state, and one to export with."""
        return runtime._with_state(
            model, example.args, example.kwargs, self.paths, self.calls, **self.options, inside=inside
        )

    def spec(self, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {key: {axis: dim for (at, axis), dim in self.dims.items() if at == key} or None for key in state}


@dataclass
class _Moment:
    """The state after some calls."""

    attributes: dict[str, Any]
    number: int
    last: Sample | None


class _Joins(TorchFunctionMode):
    def __init__(self, module: nn.Module, paths: Sequence[str]) -> None:
        super().__init__()
        self._module, self._paths = module, paths
        self.found: dict[str, tuple[str, int]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for path, items in runtime._attributes(self._module, self._paths).items():
            if function in (torch.cat, torch.stack) and args and (args[0] is items or _is_copy(args[0], items)):
                self.found[path] = function.__name__, [*args[1:], *(kwargs or {}).values(), 0][0]
        return function(*args, **(kwargs or {}))


class Survey:
    def __init__(
        self, job: Job, suite: Suite, sequences: Sequences, paths: Sequence[str], unmoved: Sequence[str]
    ) -> None:
        """The numbers in the `unmoved` attributes become tensors even if no call here changes them."""
        self._suite, self._steady, self._max_sizes = suite, sequences.steady, job.max_sizes or {}
        self._may_grow = job.state == "explicit" and job.sizes == "exact"
        self._restarting, self._unmoved = sequences.restarting(), unmoved
        self.objects: list[Registration] = []
        example, usual = suite.reference.example, list(sequences.usual())
        self.paths = list(paths)
        self._find_objects(usual[0][:4])
        self._shared = self._find_shared(example)
        self.held = {*self.paths, *self._shared}
        self.paths = [path for path in self.paths if path not in self._shared]
        repeated = [example] * max(suite.reference.budget.scaled(MOST_PHASES + 1, 6), len(usual[0]))
        if paths_of_one := written_while_shared(self._walk(usual[0][:4])):
            reason = "shares memory with `{}` that a call writes to; keep a `clone()` in one of them"
            raise CannotPass(paths_of_one[0], reason.format(paths_of_one[1]))
        self._own = list(self._moments(repeated))
        self._all = [*self._own, *(each for calls in usual for each in self._moments(calls))]
        self._joined = self._find_joined(example)
        self._selected = sized_by_values(suite, self.paths)

    def _walk(self, calls: Calls) -> Iterator[dict[str, Any]]:
        module = self._suite.reference.copy()
        first = dict(module.named_modules(remove_duplicate=False))

        def attributes() -> dict[str, Any]:
            now = dict(module.named_modules(remove_duplicate=False))
            for owner in (path.rpartition(".")[0] for path in self.paths):
                if owner not in now or now[owner] is not first.get(owner):
                    raise CannotPass(owner, "is a submodule that a call makes or replaces; build it in `__init__`")
            return runtime._attributes(module, self.paths)

        yield attributes()
        for sample in calls:
            try:
                call(module, sample, self._suite.reference.device)
            except Exception:
                return  # the stream is full, or does not take these sizes in this order
            yield attributes()

    def _find_objects(self, calls: Calls) -> None:
        before = None
        for attributes in self._walk(calls):
            self.objects += [each for each in register_objects(attributes) if each not in self.objects]
            trace_counters(before, attributes)
            before = _without_values(attributes)

    def _find_shared(self, example: Sample) -> dict[str, str]:
        """Return each attribute that holds the very container that an earlier one of the state does."""
        call(module := self._suite.reference.copy(), example, self._suite.reference.device)
        own = reversed(runtime._attributes(module, self.paths).items())
        holders = {id(value): path for path, value in own if not isinstance(value, (*_PLAIN, torch.Tensor, tuple))}
        every = runtime._attributes(module, contents(module)).items()
        return {path: holders[id(value)] for path, value in every if holders.get(id(value), path) != path}

    def _find_joined(self, example: Sample) -> dict[str, tuple[Any, ...]]:
        """Return the lists that grow with every call and the long deques, with how the model joins their items."""
        module, ends = self._suite.reference.copy(), [each.attributes for each in self._own[-2:]]
        lists = [path for path in self.paths if all(type(each.get(path)) is list for each in ends)]
        growing = [path for path in lists if len(ends[0][path]) < len(ends[-1][path])]
        queues = {path: each.maxlen for path, each in ends[0].items() if type(each) is deque and each.maxlen}
        queues = {path: most for path, most in queues.items() if most >= FEW_PHASES and self._is_only_stacked(path)}
        with _Joins(module, [*growing, *(queues if self._may_grow else ())]) as joins:
            for _ in range(2 * bool(growing or queues)):
                call(module, example, self._suite.reference.device)
        return {path: (*how, queues[path]) if path in queues else how for path, how in joins.found.items()}

    def _is_only_stacked(self, path: str) -> bool:
        """Tell whether the code names the attribute only to append to it, and in `torch.stack(list(...))`."""
        name, functions = path.rpartition(".")[2], executed_functions(self._suite, PatchSet()).values()
        nodes, allowed = [node for function in functions for node in ast.walk(function)], set()
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(use, "append")) | ast.Call(
                    ast.Attribute(_, "stack"), [ast.Call(ast.Name("list" | "tuple"), [use]), *_]
                ):
                    allowed.add(use)
        return all(node in allowed for node in nodes if name in (getattr(node, "attr", 0), getattr(node, "value", 0)))

    def _moments(self, calls: Calls) -> Iterator[_Moment]:
        for number, attributes in enumerate(self._walk(calls)):
            yield _Moment(_without_values(attributes), number, calls[number - 1] if number else None)

    def layouts(self) -> Iterator[Layout]:
        """Yield the ways to try. In the last, counters that take a few values are constants of the phases."""
        values: dict[str, dict[int, set[Any]]] = defaultdict(lambda: defaultdict(set))
        for moment in self._all:
            for key, leaf in runtime._as_tensors(moment.attributes, {"joined": self._joined})[1][1]:
                if isinstance(leaf, int | float):
                    values[key][moment.number].add(leaf)
                elif not isinstance(leaf, _PLAIN):
                    raise CannotPass(
                        self._path_of(key), f"holds a {type(leaf).__name__}, which no tensor can stand for"
                    )
        numbers, counted = {}, set()
        for key, by_call in values.items():
            kind = type(next(iter(by_call[max(by_call)])))
            seen = {each for found in by_call.values() for each in found if type(each) is kind}
            is_counted = all(len(found) == 1 for found in by_call.values())
            if len(seen) > 1 and not (kind is bool and is_counted):
                numbers[key] = kind.__name__
                counted |= {key} if is_counted and kind is int and len(seen) < len(by_call) else set()
            elif self._path_of(key) in self._unmoved:
                numbers[key] = kind.__name__
        if self._restarting:
            layout = self._layout(numbers, self._steady | self._restarting)
            if len({at for axes in layout.options.get("follows", {}).values() for at in axes.values()}) == 1:
                yield replace(layout, options={**layout.options, "restarts": True})
        yield self._layout(numbers, self._steady)
        with contextlib.suppress(CannotPass):
            if counted:
                yield self._layout({key: kind for key, kind in numbers.items() if key not in counted}, self._steady)

    def _path_of(self, key: str) -> str:
        return max((path for path in self.paths if f"{key}.".startswith(f"{path}.")), key=len, default=key)

    def _layout(self, numbers: dict[str, str], followed: set[str]) -> Layout:
        plan = {"numbers": numbers, "joined": self._joined}
        later = [(each, runtime._as_tensors(each.attributes, plan)[0]) for each in self._all if each.number]
        follows, sizes = self._follows(later, followed), _sizes(later)
        start = runtime._as_tensors(self._own[0].attributes, plan)[0]
        first: dict[str, Any] = {
            key: list(x.shape)
            for key, x in start.items()
            if key in follows or any((x.dim(), x.dtype) != (y[key].dim(), y[key].dtype) for _, y in later if key in y)
        }
        layouts = [runtime._as_tensors(each.attributes, plan)[1] for each in self._all if each.number]
        if first or runtime._as_tensors(self._own[0].attributes, plan)[1] not in layouts:
            # The first call is traced apart anyway, and its numbers may be what keeps it from what is not set yet.
            constants = runtime._as_tensors(self._own[0].attributes, {"joined": self._joined})[1][1]
            first |= {key: leaf for key, leaf in constants if key in numbers and key in start}
        parts = [runtime._as_tensors(each.attributes, plan, None if each.number else first) for each in self._all]
        layouts = self._distinct([layout for _, layout in parts])
        sizes = _sizes([(moment, tensors) for moment, (tensors, _) in zip(self._all, parts)])
        dynamic = {axis: trace for axis, trace in sizes.items() if len({*trace} - {None}) > 1}
        if unseen := self._selected - {(self._path_of(key), axis) for key, axis in dynamic}:
            raise CannotPass(min(unseen)[0], SIZED_BY_VALUES)
        for calls in range(1, len(self._own)):
            latest = {key: x for tensors, _ in parts[: calls + 1] for key, x in tensors.items()}
            has_all = all(each in [layout for _, layout in parts[: calls + 1]] for each in layouts)
            if has_all and all(latest[key].shape[axis] > 1 for key, axis in dynamic):
                break
        else:
            path = self._path_of(next(iter(dynamic))[0]) if dynamic else self.paths[0]
            raise CannotPass(path, "takes a form on other inputs that it never has on the example; give a larger one")
        options = {**plan, "follows": follows, "first": first, "shared": self._shared}
        options = {name: value for name, value in options.items() if value}
        return Layout(self.paths, calls, options, self._dims(dynamic), len(layouts))

    def _distinct(self, layouts: Sequence[Any]) -> list[Any]:
        found: list[Any] = []
        for layout in layouts:
            found += [] if layout in found else [layout]
            if len(found) > MOST_PHASES:
                changed = next((key for key, leaf in found[-1][1] if (key, leaf) not in found[-2][1]), self.paths[0])
                reason = f"still changes its length or form after {MOST_PHASES} calls; keep it in one tensor"
                raise CannotPass(self._path_of(changed), reason)
        return found

    def _follows(
        self, later: Sequence[tuple[_Moment, Any]], followed: set[str]
    ) -> dict[str, dict[int, tuple[int, int]]]:
        """Return the axes of the state that have the size of an input's axis, among the `followed` ones."""
        axes = [at for at, form in self._suite.shapes.axes.items() if form.symbol in followed]
        found: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for (key, axis), trace in _sizes(later).items():
            pairs = [(moment.last, size) for (moment, _), size in zip(later, trace) if size is not None and moment.last]
            same = (at for at in axes if all(last.size(*at) == size for last, size in pairs))
            if len({size for _, size in pairs}) > 1 and (at := next(same, None)):
                found[key][axis] = at
        return dict(found)

    def _dims(self, dynamic: Mapping[Axis, tuple[int | None, ...]]) -> dict[Axis, Any]:
        """Return a dimension for each axis, which `max_sizes` may bound by its attribute's path.

        Axes that were always equal share a name, and are drawn alike. Export ties them only where the model does.
        """
        dims: dict[Any, Any] = {}
        for (key, axis), trace in dynamic.items():
            bounds = (self._max_sizes.get(self._path_of(at)) for (at, _), each in dynamic.items() if each == trace)
            name = re.sub(r"\W", "_", f"state_{key}_{axis}")
            dims.setdefault(trace, NamedAxis(name, 0 if 0 in trace else None, min(filter(None, bounds), default=None)))
        return {axis: dims[trace] for axis, trace in dynamic.items()}


def _is_copy(given: Any, items: Any) -> bool:
    return type(items) is deque and [*map(id, given)] == [*map(id, items)]


def _without_values(attributes: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="meta"), attributes)


def _sizes(moments: Sequence[tuple[_Moment, Mapping[str, torch.Tensor]]]) -> dict[Axis, tuple[int | None, ...]]:
    """Return the size of each axis at each moment; None where there is no such axis."""
    axes = {(key, axis): None for _, tensors in moments for key, x in tensors.items() for axis in range(x.dim())}
    return {
        (key, axis): tuple(x[key].shape[axis] if key in x and axis < x[key].dim() else None for _, x in moments)
        for key, axis in axes
    }
