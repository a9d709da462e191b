"""What each expression of a function held, over runs that vary both shapes and values."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from autofix.analysis.item_flow import field_of, item_flow
from autofix.analysis.names import bound, paired, parameters
from autofix.analysis.purity import definition, resolver
from autofix.observe.probes import executed_functions, observable, probed
from autofix.running.suite import Case, Suite
from autofix.source.files import Function, FunctionId
from autofix.source.patchset import PatchSet
from autofix.torch_private import is_view

VALUES_PER_RUN = 48
ITEMS_KEPT = 8
FACTS_KEPT = 12
COSTLY_SECONDS_PER_OPERATION = 2e-4
_SPENT: Iterator[Any] = iter(())
_READS_VALUES = {"item", "tolist", "numpy"}
_METADATA = {
    "shape",
    "size",
    "dim",
    "ndim",
    "dtype",
    "device",
    "numel",
    "nelement",
    "is_floating_point",
    "requires_grad",
    "is_cuda",
    "is_contiguous",
}


@dataclass(frozen=True)
class Value:
    """A summary that holds no tensor."""

    type: type
    dtype: Any = None
    shape: tuple[int, ...] | None = None
    plain: Any = None
    """A number, string, dtype, class, function or module, as it was. For any iterator, an empty one."""
    length: int | None = None
    items: tuple[Value, ...] = ()
    is_view: bool = field(default=False, compare=False)
    is_sparse: bool = False

    @property
    def is_tensor(self) -> bool:
        return issubclass(self.type, torch.Tensor)

    @property
    def is_number(self) -> bool:
        return issubclass(self.type, int | float | numpy.number | numpy.bool_)


Run = dict[ast.AST, list[Value]]


def summarise(value: Any, depth: int = 0) -> Value:
    if isinstance(value, torch.Tensor | numpy.ndarray):
        shape = None if getattr(value, "is_nested", False) else tuple(value.shape)
        is_shared = is_view(value) if isinstance(value, torch.Tensor) else value.base is not None
        return Value(type(value), value.dtype, shape, is_view=is_shared, is_sparse=getattr(value, "is_sparse", False))
    if isinstance(value, list | tuple | range):
        items = tuple(summarise(item, depth + 1) for item in value[:ITEMS_KEPT]) if depth < 2 else ()
        return Value(type(value), length=len(value), items=items)
    if isinstance(value, dict | set | torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.ParameterList):
        return Value(type(value), length=len(value))
    plain = int | float | str | numpy.generic | torch.dtype | torch.device | torch.nn.Module | type(torch)
    plain |= logging.Logger | logging.LoggerAdapter
    if isinstance(value, plain):
        return Value(type(value), plain=value)
    if callable(value) and not isinstance(getattr(value, "__self__", None), torch.Tensor | list | dict | tuple):
        function = getattr(value, "__func__", value)
        is_fresh = "<locals>" in getattr(function, "__qualname__", "<locals>")
        return Value(type(value), plain=getattr(function, "__code__", None) if is_fresh else function)
    return Value(type(value), plain=_SPENT if isinstance(value, Iterator) else None)


class _Recorder:
    """Runs each input once, with the nodes watched."""

    def __init__(self, suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, Collection[ast.AST]]) -> None:
        self.functions = {key: patches.function(key) for key in nodes}
        self.nodes, self.has_failed = {*itertools.chain(*nodes.values())}, False
        self._runs: dict[Case, Run] = {}
        self._runner = probed(suite, patches, nodes, self._see)

    def _see(self, node: ast.AST, value: Any) -> None:
        values = self._current.setdefault(node, [])
        # A late iteration may bring the first float, and the dtype of a rewrite depends on that.
        is_new_kind = isinstance(value, int | float) and not any(each.type is type(value) for each in values)
        if len(values) < VALUES_PER_RUN or is_new_kind:
            values.append(summarise(value))

    def runs(self, cases: list[Case]) -> list[Run]:
        for case in (each for each in cases if each not in self._runs):
            self._current: Run = {}
            self.has_failed |= self._runner(case.sample).error is not None
            self._runs[case] = self._current
        return [self._runs[case] for case in cases]


def record(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, Collection[ast.AST]]
) -> dict[Any, list[list[Value]]]:
    """For each node, its values in each observed run."""
    wanted = list(itertools.chain(*nodes.values()))
    is_costly = suite.reference.cost.seconds > COSTLY_SECONDS_PER_OPERATION * suite.reference.cost.operations
    runs = _shared_runs(suite, patches, wanted) if is_costly else None
    runs = runs or _Recorder(suite, patches, nodes).runs(suite.observed)
    return {node: [run.get(node, []) for run in runs] for node in wanted if any(node in run for run in runs)}


def _shared_runs(suite: Suite, patches: PatchSet, wanted: list[ast.AST]) -> list[Run] | None:
    """Watch all of the code at once, for a model whose arithmetic costs far more than that."""
    functions, is_patched = executed_functions(suite, patches), bool(patches.files)
    shared = suite.recorders.get(is_patched)
    if shared is None or shared.functions != functions:
        nodes = {key: list(observable(function)) for key, function in functions.items()}
        shared = suite.recorders[is_patched] = _Recorder(suite, patches, nodes)
    runs = shared.runs(suite.observed) if shared.nodes.issuperset(wanted) and not shared.has_failed else None
    return None if shared.has_failed else runs


def facts_of(suite: Suite, patches: PatchSet, key: FunctionId) -> Facts:
    asked = (patches if patches.files else None, key, *suite.observed)
    if asked not in suite.recorded:
        suite.recorded = dict(list(suite.recorded.items())[-FACTS_KEPT:]) | {asked: Facts(suite, patches, key)}
    return suite.recorded[asked]


def facts_of_each(suite: Suite, patches: PatchSet, keys: Iterable[FunctionId]) -> dict[FunctionId, Facts]:
    """Observe several functions in the same runs."""
    nodes = {key: list(observable(patches.function(key))) for key in keys}
    seen = record(suite, patches, nodes) if nodes else {}
    return {key: Facts(suite, patches, key, {n: seen[n] for n in own if n in seen}) for key, own in nodes.items()}


def _gives_a_value(helper: Any) -> bool:
    """Tell whether a function of the model's may turn a tensor's value into a number, though no input changes it."""
    if (found := definition(helper)) is None:
        return False
    for node in ast.walk(found[0]):
        match node:
            case ast.Call(ast.Attribute(_, name)) if name in _READS_VALUES:
                return True
            case ast.Call(ast.Name("int" | "float" | "bool"), [argument]):
                words = {getattr(each, "attr", getattr(each, "id", "")) for each in ast.walk(argument)}
                if words.isdisjoint({"len", *_METADATA}) and words & {*parameters(found[0])} - {"self"}:
                    return True
    return False


class Facts:
    """That a value is static is a hypothesis: it means that no observed input changed the value."""

    def __init__(
        self, suite: Suite, patches: PatchSet, key: FunctionId, seen: dict[Any, list[list[Value]]] | None = None
    ) -> None:
        self._function: Function = patches.function(key)
        self._path, self._traced = key.path, set[ast.Name]()
        self._flow = item_flow(tuple(executed_functions(suite, patches).values()))
        self._seen = record(suite, patches, {key: list(observable(self._function))}) if seen is None else seen
        self._input_sizes = [tuple(suite.shapes.sizes_of(case.sample).values()) for case in suite.observed]

    def knowing(self, unbacked: Collection[str]) -> Facts:
        """Return the facts, given that a trace found data in these variables. No input may have changed them."""
        uses = (each for each in self._seen if isinstance(each, ast.Name) and each.id in unbacked)
        if not (missed := {each for each in uses if self.is_number(each) and self.is_static(each)}):
            return self
        twin = copy.copy(self)
        twin._traced = missed
        for cached in ("_dynamic_names", "_data_names"):
            vars(twin).pop(cached, None)
        return twin

    def runs(self, node: ast.AST) -> list[list[Value]]:
        if isinstance(node, ast.Constant):
            return [[summarise(node.value)] for _ in self._input_sizes]
        return self._seen.get(node, [])

    def values(self, node: ast.AST) -> list[Value]:
        return [value for run in self.runs(node) for value in run]

    def with_item(self, node: ast.expr, place: int) -> ast.expr:
        """Return a copy of an expression that gave tuples. The facts of the copy are those of one of their items."""
        twin = copy.copy(node)
        self._seen[twin] = [[value.items[place] for value in run] for run in self.runs(node)]
        return twin

    def reached(self, node: ast.AST) -> bool:
        return any(self.runs(inner) for inner in ast.walk(node) if not isinstance(inner, ast.Constant))

    def always(self, node: ast.AST, holds: Callable[[Value], Any]) -> bool:
        values = self.values(node)
        return bool(values) and all(map(holds, values))

    def only(self, node: ast.AST, read: Callable[[Value], Any]) -> Any:
        """What `read` gives for every value, or None if they disagree."""
        found = {read(value) for value in self.values(node)}
        return found.pop() if len(found) == 1 else None

    def is_tensor(self, node: ast.AST) -> bool:
        return self.always(node, lambda value: value.is_tensor)

    def is_number(self, node: ast.AST) -> bool:
        return self.always(node, lambda value: value.is_number)

    def is_a(self, node: ast.AST, kinds: Any) -> bool:
        return self.always(node, lambda value: issubclass(value.type, kinds))

    def is_integral(self, node: ast.AST) -> bool:
        """A Python int or bool, or a tensor of either."""
        return self.always(node, lambda v: not v.dtype.is_floating_point if v.is_tensor else issubclass(v.type, int))

    def dtype(self, node: ast.AST) -> Any:
        """An empty vector says nothing, since `torch.tensor([])` is float32 whatever the list holds at other times."""
        dtypes = {value.dtype for value in self.values(node) if value.shape != (0,)}
        return dtypes.pop() if len(dtypes) == 1 else None if dtypes else self.only(node, lambda value: value.dtype)

    def rank(self, node: ast.AST) -> int | None:
        """An empty vector stands in for an empty tensor of any rank, as it does in `torch.cat`."""
        shapes = {value.shape for value in self.values(node)}
        ranks = {None if shape is None else len(shape) for shape in shapes - {(0,)} or shapes}
        return ranks.pop() if len(ranks) == 1 else None

    def constant(self, node: ast.AST) -> Any:
        return self.only(node, lambda value: value.plain)

    def resolve(self, node: ast.expr) -> Any:
        """Return the function or module that an expression names, with its owner, also on a line that did not run."""
        if isinstance(node, ast.Attribute) and (owner := self.resolve(node.value)) is not None:
            return resolver({"owner": owner})(ast.Attribute(ast.Name("owner"), node.attr))
        if not isinstance(node, ast.Name) or self.values(node):
            plain = next((value.plain for value in self.values(node) if value.plain is not None), None)
            return plain if plain is not None or not isinstance(node, ast.Name) else self._unshadowed.get(node.id)
        uses = (each for each in self._seen if isinstance(each, ast.Name) and each.id == node.id)
        return self.resolve(use) if (use := next(uses, None)) else self._unshadowed.get(node.id)

    @functools.cached_property
    def globals(self) -> Mapping[str, Any]:
        """The globals of the function's file; empty if it is no imported module, as a notebook's cell is not."""
        modules = (vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        return next((each for each in modules if each.get("__file__") == self._path), {})

    @functools.cached_property
    def _unshadowed(self) -> dict[str, Any]:
        return {**vars(builtins), **self.globals} | dict.fromkeys(
            [*parameters(self._function), *bound(self._function.body)]
        )

    def varies(self, node: ast.AST, read: Callable[[Value], Any] = lambda value: value) -> bool:
        """Whether inputs change it. Differences between layers or loop rounds within each run do not count."""
        return len({frozenset(map(read, run)) for run in self.runs(node) if run}) > 1

    def length_varies(self, node: ast.AST, axis: int = 0) -> bool:
        return self.varies(node, lambda value: value.shape[axis] if value.shape else value.length)

    def is_static(self, node: ast.AST) -> bool:
        """Whether export sees a plain Python value here."""
        return not self._any_source(node, self._dynamic_names, self._is_dynamic)

    def follows_data(self, node: ast.AST) -> bool:
        """Whether a Python value, or a tensor's shape, depends on tensor values and not just on input sizes."""
        return self._any_source(node, self._data_names, self._is_from_data)

    def _is_dynamic(self, node: ast.AST) -> bool:
        values = self.values(node)
        if any(value.is_tensor or value.type is numpy.ndarray for value in values):
            return True
        return self._reads_values(node) or (self.varies(node) and not self.is_a(node, torch.nn.Module))

    def _is_from_data(self, node: ast.AST) -> bool:
        by_sizes = defaultdict(set)
        for sizes, run in zip(self._input_sizes, self.runs(node)):
            if run:
                by_sizes[sizes].add(frozenset(run))
        return self._reads_values(node) or any(len(found) > 1 for found in by_sizes.values())

    def _reads_values(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(_, name)) if name in _READS_VALUES:
                return True
            case ast.Call(ast.Name("int" | "float" | "bool"), [argument]):
                return self.is_tensor(argument)
            case ast.Call(callee, operands, keywords) if self.is_number(node):
                given = [*operands, *(each.value for each in keywords)]
                return any(map(self.is_tensor, given)) and _gives_a_value(self.resolve(callee))
            case ast.Attribute() | ast.Subscript() if field_of(node) in self._flow.fields:
                return self.is_number(node)
            case ast.Name(name) if name in self._flow.arguments.get(self._function, ()):
                return self.is_number(node)
        return node in self._traced

    def _any_source(self, node: ast.AST, names: frozenset[str], is_source: Callable[[ast.AST], bool]) -> bool:
        if is_source(node):
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and self.is_number(node) and ast.unparse(node) in names:
            return True
        if self.is_tensor(node) or (self.values(node) and self._is_opaque(node)):
            return False
        if isinstance(node, ast.Name):
            return node.id in names and (self.is_number(node) or not self.values(node))
        if isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return False
        parts = [node.left, *node.comparators] if isinstance(node, ast.Compare) else ast.iter_child_nodes(node)
        if isinstance(node, ast.BoolOp):
            parts = [value for value in node.values if self.reached(value) or not self.reached(node)]
        return any(self._any_source(part, names, is_source) for part in parts)

    def _is_opaque(self, node: ast.AST) -> bool:
        """An observed value that says all there is: a tensor's metadata, or a test of an object's type."""
        match node:
            case ast.Attribute() | ast.Subscript(ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size"))):
                return True
            case ast.Call(ast.Attribute(_, name)):
                return name in _METADATA or name in ("is_exporting", "is_tensor", "get", "pop")
            case ast.Call(ast.Name(name)):
                return name not in ("int", "float", "bool", "min", "max", "abs", "round", "sum", "any", "all")
        return False

    @functools.cached_property
    def _dynamic_names(self) -> frozenset[str]:
        return self._spread(self._is_dynamic)

    @functools.cached_property
    def _data_names(self) -> frozenset[str]:
        return self._spread(self._is_from_data)

    def _spread(self, is_source: Callable[[ast.AST], bool]) -> frozenset[str]:
        """Variables, attributes and entries assigned from a source. They may have kept one value by chance."""
        names: frozenset[str] = frozenset()
        assignments = [
            (ast.unparse(place), value)
            for node in ast.walk(self._function)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
            for place, value in paired(target, node.value)
            if not self.is_tensor(value)
        ]
        while True:
            more = names | {name for name, value in assignments if self._any_source(value, names, is_source)}
            if more == names:
                return names
            names = more
