"""Writes the padded form of an exported program as a Python module that imports only torch."""

from __future__ import annotations

import collections
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from autofix import torch_private
from autofix.inputs.space import InputSpace
from autofix.inputs.values import Integers
from autofix.padding.bounds import ZERO, Affine, Bounds, Unknown, unknown
from autofix.padding.graphs import CannotPad, expression, shape_of
from autofix.padding.interpreter import Interpreter
from autofix.padding.sizes import Padded, Sizes
from autofix.source.layout import block, lines
from autofix.source.sizes import size_code
from autofix.targets.base import Target

_HEADER = '''\
"""{name} with fixed-max padding, generated from its exported graph.

`padded(model)` returns a module that shares the model's weights and returns `(outputs, shapes)`. The leading block of
each output, of the size in `shapes`, is the model's result. If a maximum is exceeded or a check fails, `shapes` is -1.
"""

import copy
import importlib
import operator

import torch

FORMAT_VERSION = 1
aten = torch.ops.aten


def padded(model):
    result = copy.copy(model)
    result.__class__ = type(type(model).__name__, (type(model),), {{"forward": forward}})
    return result


'''


def lowered_for_padding(exported: ExportedProgram) -> ExportedProgram:
    """Decomposing these would merge batch and length axes, and each merge costs a compaction."""
    table, aten = torch.export.default_decompositions(), torch.ops.aten
    for kept in (aten.linear, aten.matmul, aten.scaled_dot_product_attention):
        table.pop(kept.default)
    return exported.run_decompositions(table)


class Generator:
    def __init__(self, lowered: ExportedProgram, space: InputSpace, given: Callable[[Node], int | None]) -> None:
        self._program, self._space = lowered, space
        self._placeholders = lowered.graph.find_nodes(op="placeholder")
        specs = lowered.graph_signature
        if any(spec.kind.name != "USER_OUTPUT" for spec in specs.output_specs):
            raise CannotPad(None, "a model that writes to its inputs or buffers has no padded form")
        self._inputs = [
            node for node, spec in zip(self._placeholders, specs.input_specs) if spec.kind.name == "USER_INPUT"
        ]
        self.bounds = Bounds(lowered.range_constraints, given)
        self.bounds.analyse(lowered.graph_module, map(self._known_range, self._placeholders))

    def _known_range(self, node: Node) -> Affine:
        """What the relations between inputs say about an input's values."""
        if node not in self._inputs:
            value = {**self._program.state_dict, **self._program.constants}.get(self._target(node))
            is_table = isinstance(value, torch.Tensor) and value.numel() and not value.is_floating_point()
            return unknown(int(value.min()), int(value.max())) if is_table else unknown()  # type: ignore[union-attr]
        leaf = self._inputs.index(node)
        for packing in self._space.packings:
            if packing.leaf == leaf:
                total = shape_of(self._inputs[packing.axis[0]])[packing.axis[1]]
                if packing.kind in ("lengths", "grid"):
                    return unknown(0, total, total if packing.kind == "lengths" else None)
                return unknown(0, total, steps=Unknown(ZERO, total, total))
        values = self._space.values.get(leaf)
        if isinstance(values, Integers) and values.is_lengths and values.fits:
            return unknown(0, shape_of(self._inputs[values.fits[0]])[values.fits[1]])
        return unknown(0, 1) if type(values).__name__ == "Mask" and {values.on, values.off} == {0, 1} else unknown()  # type: ignore[union-attr]

    def _target(self, node: Node) -> str:
        return self._program.graph_signature.input_specs[self._placeholders.index(node)].target or ""

    def maxima(self) -> dict[Any, Any]:
        """The declared maximum of each input size that has one."""
        ranges = self._program.range_constraints.items()
        return {
            s: sympy.Integer(r.upper)
            for s, r in ranges
            if s.is_Symbol and not torch_private.is_unbacked(s) and r.upper < 2**40
        }

    def named(self, bound: sympy.Expr, as_code: bool = False) -> str:
        """A bound in the names of the dimensions, or as code that reads the inputs' shapes."""
        shapes = self._space.shapes
        names = {
            shape_of(self._inputs[leaf])[axis]: sympy.Symbol(shapes.axis_name(leaf, axis) if as_code else str(form))
            for (leaf, axis), form in reversed(shapes.axes.items())
            if shape_of(self._inputs[leaf])
        }
        return size_code(bound.xreplace({size: name for size, name in names.items() if size.is_Symbol}))

    def _padded_run(self, maxima: Mapping[Any, Any], *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        inputs = [
            Padded(next(given), shape_of(node)) if _is_tensor(node) else node.meta["val"] for node in self._placeholders
        ]
        known: dict[sympy.Basic, Any] = {}
        for value in (each for each in inputs if isinstance(each, Padded)):
            for size, actual in zip(value.shape, value.data.shape):
                if len(size.free_symbols) == 1:
                    (symbol,) = size.free_symbols
                    scale, offset = int(size.coeff(symbol)), int(size.subs(symbol, 0))
                    known.setdefault(symbol, actual if size == symbol else (actual - offset) // scale)
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
        sizes = Sizes(self.bounds, known, device, dict(maxima))
        outputs = [each for each in Interpreter(sizes).run(self._program.graph_module, inputs) if each is not None]
        outputs = [
            each if isinstance(each, Padded) else Padded(sizes.true(sympy.sympify(each)), []) for each in outputs
        ]
        holds = torch.stack(sizes.holds).long().min() if sizes.holds else sizes.true(sympy.Integer(1))
        shapes = [
            torch.stack([sizes.true(size) for size in each.shape]) if each.shape else holds.new_zeros(0)
            for each in outputs
        ]
        if sizes.holds and not any(each.shape for each in outputs):
            raise CannotPad(None, "every output is a scalar, so `shapes` has no place to show an overflow")
        return [*(each.data for each in outputs), *((shape + 1) * holds - 1 for shape in shapes)]

    def module_code(self, model: nn.Module, maxima: Mapping[Any, Any], target: Target | None = None) -> str:
        tensors = [node for node in self._placeholders if _is_tensor(node)]
        traced = [node.meta["val"] for node in tensors]
        graph = torch_private.trace_again(lambda *values: self._padded_run(maxima, *values), traced)
        if target and target.respells:
            graph = torch_private.trace_again(lambda *values: _Respelling(graph, target).run(*values), traced)
        sources = [self._source(model, node) for node in tensors]
        first = self._space.shapes.names[next(index for index, node in enumerate(self._inputs) if _is_tensor(node))]
        statements, results = _statements(graph, sources)
        half = len(results) // 2
        returned = ", ".join(self._tree(iter(part)) for part in (results[:half], results[half:]))
        body = lines(*self._fixed_inputs(), f"_device = {first}.device", *statements, f"return {returned}")
        return _HEADER.format(name=type(model).__name__) + block(f"def forward({self._signature(model)})", body) + "\n"

    def _source(self, model: nn.Module, node: Node) -> str:
        if node in self._inputs:
            return self._space.shapes.names[self._inputs.index(node)]
        target = self._target(node)
        constant: Any = self._program.constants.get(target)
        try:
            if constant is None or isinstance(operator.attrgetter(target)(model), torch.Tensor):
                return f"operator.attrgetter({target!r})(self)"
        except AttributeError:
            pass
        flat = f"torch.tensor({_literal(constant.flatten().tolist())}, dtype={constant.dtype}, device=_device)"
        return f"{flat}.reshape({list(constant.shape)})"

    def _signature(self, model: nn.Module) -> str:
        example = self._space.shapes.example
        parameters = [
            each
            for each in inspect.signature(model.forward).parameters.values()
            if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        if len(parameters) < len(example.args):
            raise CannotPad(None, "a forward that takes *args has no padded form")
        names = [each.name for each in parameters]
        leading = max([len(example.args), *(names.index(name) + 1 for name in example.kwargs if name in names)])
        given = {*names[: len(example.args)], *example.kwargs}
        leading = next((index for index, name in enumerate(names[:leading]) if name not in given), leading)
        keywords = [name for name in example.kwargs if name not in names[:leading]]
        return ", ".join(["self", *names[:leading], *["*"] * bool(keywords), *keywords])

    def _fixed_inputs(self) -> Iterator[str]:
        for name, leaf, node in zip(self._space.shapes.names, self._space.shapes.example.leaves, self._inputs):
            if not _is_tensor(node):
                if getattr(expression(node), "free_symbols", None):
                    raise CannotPad(None, f"the dynamic number `{name}` has no padded form; pass it as a tensor")
                yield block(
                    f"if {name} != {_literal(leaf)}",
                    f"raise ValueError({f'this module was generated for {name} = {leaf!r}'!r})",
                )

    def _tree(self, results: Iterator[str]) -> str:
        outputs = iter(self._program.graph.output_node().args[0])

        def code(spec: Any) -> str:
            if spec.is_leaf():
                return "None" if next(outputs) is None else next(results)
            parts = [code(child) for child in spec.children()]
            if spec.type in (tuple, list):
                return (
                    f"[{', '.join(parts)}]"
                    if spec.type is list
                    else f"({''.join(part + ', ' for part in parts).rstrip()})"
                )
            if spec.type is collections.namedtuple:
                return f"{_class_code(spec.context)}({', '.join(parts)})"
            keys = spec.context[0] if spec.context and isinstance(spec.context[0], list) else spec.context
            table = "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(keys, parts)) + "}"
            return table if spec.type is dict else f"{_class_code(spec.type)}(**{table})"

        return code(self._program.call_spec.out_spec)


class _Respelling(torch.fx.Interpreter):
    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(nn.Module(), graph=graph)
        self._target = target

    def run_node(self, node: Node) -> Any:
        is_operation = hasattr(node.target, "overloadpacket")
        result = self._target.respell(node, *self.fetch_args_kwargs_from_env(node)) if is_operation else None
        return super().run_node(node) if result is None else result


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def _class_code(kind: type) -> str:
    return f"importlib.import_module({kind.__module__!r}).{kind.__qualname__}"


def _literal(value: Any) -> str:
    if isinstance(value, Node):
        return f"_{value.name.lstrip('_')}" + "_" * value.name.startswith("_")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return "_device" if isinstance(value, torch.device) else repr(value)


def _statements(graph: Graph, sources: list[str]) -> tuple[list[str], list[str]]:
    """One line for each node. A tensor is released after its last use, as it would be in the model's own code."""
    statements = [
        f"{_literal(node)} = {source}"
        for node, source in zip(graph.find_nodes(op="placeholder"), sources)
        if node.users
    ]
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "get_attr":
            raise CannotPad(None, "the padded form would need a stored constant")
        if node.op == "call_function":
            target: Any = node.target
            module = {"_operator": "operator", "builtins": "", "math": "importlib.import_module('math')"}.get(
                target.__module__, "torch"
            )
            name = (
                f"torch.ops.{target}".replace("torch.ops.aten.", "aten.")
                if hasattr(target, "overloadpacket")
                else f"{module}.{target.__name__}".lstrip(".")
            )
            keywords = [
                f"{key}={_literal(value)}"
                for key, value in node.kwargs.items()
                if key != "pin_memory" and value is not None
            ]
            statements.append(f"{_literal(node)} = {name}({', '.join([*map(_literal, node.args), *keywords])})")
            if done := [
                _literal(used)
                for used in node.all_input_nodes
                if last_use[used] is node and used.op != "placeholder" and shape_of(used)
            ]:
                statements.append(f"del {', '.join(done)}")
    return statements, [_literal(each) for each in graph.output_node().args[0]]  # type: ignore[union-attr]
