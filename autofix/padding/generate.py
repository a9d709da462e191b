"""Writes the padded form of an exported program as a Python module that imports only torch."""

from __future__ import annotations

import collections
import inspect
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from autofix import torch_private
from autofix.errors import raise_shortage
from autofix.inputs.space import InputSpace
from autofix.inputs.values import Integers
from autofix.objects.patch import code_of
from autofix.objects.registry import Registration
from autofix.padding import runtime
from autofix.padding.affine import ZERO, Affine, Unknown, unknown
from autofix.padding.bounds import Bounds
from autofix.padding.graphs import CannotPad, expression, operator_name, shape_of, user_inputs
from autofix.padding.interpreter import Interpreter, Rows
from autofix.padding.loops import Loops
from autofix.padding.needs import meets_padding
from autofix.padding.printer import literal, statements_of
from autofix.padding.sizes import Padded, Sizes
from autofix.padding.static import InputRanges, solved
from autofix.padding.table import chosen, rule_for
from autofix.padding.trips import is_whole
from autofix.source.layout import block, lines
from autofix.source.sizes import size_code
from autofix.targets.base import LOOP, Target, all_nodes

_HEADER = '''\
"""{name} with fixed-max padding, generated from its exported graph.

`padded(model)` returns a module that shares the model's weights and returns `(outputs, shapes)`. The leading block of
each output, of the size in `shapes`, is the model's result. If a maximum is exceeded or a check fails, `shapes` is -1.
{static}"""

import copy
import importlib
import inspect
import operator
import pickle

import torch

FORMAT_VERSION = 1
aten = torch.ops.aten
{tables}


'''
_STATIC = """
Every shape is a constant. `pad(args, kwargs)` pads the inputs to MAXIMA and adds their true `shapes`.
"""


def lowered_for_padding(exported: ExportedProgram, is_static: bool = False) -> ExportedProgram:
    """Decompose the program into operators that the table has."""
    table, aten = torch.export.default_decompositions(), torch.ops.aten
    # Decomposing these would merge batch and length axes, and each merge costs a compaction.
    for kept in (aten.linear, aten.matmul, aten.scaled_dot_product_attention, aten.unfold):
        table.pop(kept.default, None)
    lowered = exported.run_decompositions(table)
    for _ in range(3):
        operations = (node for node in all_nodes(lowered) if hasattr(node.target, "overloadpacket"))
        missing = {
            node.target
            for node in operations
            if expression(node) is None and not rule_for(node) and (is_static or meets_padding(node))
        }
        if not (more := torch_private.reference_decompositions(missing)):
            break
        table.update(more)
        try:
            lowered = exported.run_decompositions(table)
        except Exception as error:
            raise_shortage(error)
            break  # the operator is then declined by name
    return lowered


@dataclass(frozen=True)
class Form:
    """What a program is padded to."""

    maxima: Sequence[sympy.Symbol] = ()
    """The input sizes whose declared maxima stand in bounds, for where export cannot reason about tighter ones."""
    static: InputRanges | None = None
    guards: Sequence[sympy.Basic] = ()
    """With `static`: what the input sizes must satisfy beside their ranges."""
    has_slack: bool = False


class Generator:
    def __init__(self, lowered: ExportedProgram, space: InputSpace, given: Callable[[Node], int | None]) -> None:
        self._program, self._space = lowered, space
        self._placeholders = lowered.graph.find_nodes(op="placeholder")
        self._inputs, signature = user_inputs(lowered), lowered.graph_signature
        by_target = {spec.target or node.name: node for node, spec in zip(self._placeholders, signature.input_specs)}
        effects = [spec for spec in signature.output_specs if spec.kind.name != "USER_OUTPUT"]
        if any(spec.target not in by_target for spec in effects):
            raise CannotPad(
                None, "a model that prints, or has other effects than writes to tensors, has no padded form"
            )
        self._written = [by_target[spec.target or ""] for spec in effects]
        """The inputs and buffers that the model writes to. Their new values come first among the outputs."""
        self.loops = Loops()
        self._tensors = [node for node in self._placeholders if _is_tensor(node)]
        devices = [node.meta["val"].device for node in self._tensors]
        self._device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.bounds = Bounds(lowered.range_constraints, given)
        self.bounds.derive(lowered.graph_module, list(map(self._known_range, self._placeholders)))

    def _known_range(self, node: Node) -> Affine:
        """What the relations between inputs say about an input's values."""
        if node not in self._inputs:
            value = {**self._program.state_dict, **self._program.constants}.get(self._target(node))
            is_table = _is_tensor(node) and is_whole(node) and value.numel() and node not in self._written  # type: ignore[union-attr]
            return unknown(int(value.min()), int(value.max())) if is_table else unknown()  # type: ignore[union-attr]
        leaf = self._inputs.index(node)
        for packing in self._space.packings:
            if packing.leaf == leaf:
                total = shape_of(self._inputs[packing.axis[0]])[packing.axis[1]]
                if packing.kind in ("lengths", "grid"):
                    return unknown(0, total, total if packing.kind == "lengths" else None)
                return unknown(0, total, steps=Unknown(ZERO, total, total))
        values = self._space.values.get(leaf)
        if isinstance(values, Integers) and values.is_lengths and values.fits and shape_of(node):
            return unknown(0, shape_of(self._inputs[values.fits[0]])[values.fits[1]])
        return unknown(0, 1) if type(values).__name__ == "Mask" and {values.on, values.off} == {0, 1} else unknown()  # type: ignore[union-attr]

    def _target(self, node: Node) -> str:
        return self._program.graph_signature.input_specs[self._placeholders.index(node)].target or ""

    @property
    def has_open_loop(self) -> bool:
        """Tell whether the program has a loop that only the padding pass can give a fixed count."""
        return any(operator_name(node) in ("while_loop", "each_row") for node in all_nodes(self._program))

    def maxima(self) -> list[sympy.Symbol]:
        """Return the input sizes that have a declared maximum."""
        ranges = self._program.range_constraints.items()
        return [s for s, r in ranges if s.is_Symbol and not torch_private.is_unbacked(s) and r.upper < 2**40]

    def named(self, bound: sympy.Expr, as_code: bool = False) -> str:
        """A bound in the names of the dimensions, or as code that reads the inputs' shapes."""
        shapes = self._space.shapes
        names = {
            shape_of(self._inputs[leaf])[axis]: sympy.Symbol(shapes.axis_name(leaf, axis) if as_code else str(form))
            for (leaf, axis), form in reversed(shapes.axes.items())
            if shape_of(self._inputs[leaf])
        }
        return size_code(bound.xreplace({size: name for size, name in names.items() if size.is_Symbol}))

    def _padded_run(self, form: Form, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, known = dict(zip(self._tensors, tensors)), dict[sympy.Basic, Any]()
        for node, tensor in () if form.static else given.items():
            for size, actual in zip(shape_of(node), tensor.shape):
                known = solved(size, actual) | known if not size.free_symbols <= known.keys() else known
        sizes = Sizes(
            self.bounds.with_slack() if form.has_slack else self.bounds, known, self._device, form.maxima, form.static
        )
        if form.static:
            self._bind_shapes(sizes, form.static, form.guards, tensors[len(given) :])
        inputs = [
            Padded(given[node], sizes.shape_of(node)) if node in given else node.meta["val"]
            for node in self._placeholders
        ]
        on_inputs = len(sizes.holds)
        results = Interpreter(sizes, self.loops).run(self._program.graph_module, inputs)
        holds, written = sizes.all_hold(), []
        for node, new in zip(self._written, results):
            new_data = sizes.fit(new.data, sizes.shape_of(node)).detach()
            written.append(chosen(holds, new_data, given[node]) if sizes.holds else new_data)
        pairs = [_with_shape(sizes, each) for each in results[len(written) :] if each is not None]
        if len(sizes.holds) > on_inputs and not any(data.dim() for data, _ in pairs):
            raise CannotPad(None, "every output is a scalar, so `shapes` has no place to show an overflow")
        shapes = [(shape + 1) * holds.long() - 1 if sizes.holds else shape for _, shape in pairs]
        return [*written, *(data for data, _ in pairs), *shapes]

    def _bind_shapes(
        self, sizes: Sizes, static: InputRanges, guards: Sequence[sympy.Basic], shapes: Sequence[torch.Tensor]
    ) -> None:
        """Read the input sizes from `shapes`, and require of them what the exported program's own guards would."""
        names, vectors = self._space.shapes.names, dict(zip(static.maxima, shapes))
        others = []
        for (leaf, axis), size in sorted(static.axes.items(), key=lambda each: not each[1].is_Symbol):
            size, actual = sizes.read(size), vectors[names[leaf]][axis]
            others += [(size, actual)] * (sizes.knows(size) or not size.is_Symbol)
            for symbol, value in solved(size, actual).items():
                sizes.bind(symbol, value)
        sizes.holds += [sizes.true(size) == actual for size, actual in others]
        for symbol, (least, most) in static.ranges.items():
            sizes.holds += [sizes.true(sizes.read(symbol)) >= least, sizes.true(sizes.read(symbol)) <= most]
        sizes.holds += [sizes.true(sizes.read(guard)) for guard in guards if guard.free_symbols]

    def _stand_ins(self, static: InputRanges | None) -> list[torch.Tensor]:
        traced = [node.meta["val"] for node in self._tensors]
        if static is None:
            return traced
        layouts = [([static.most(size) for size in shape_of(each)], each.dtype) for each in traced]
        layouts += [([len(shape)], torch.long) for shape in static.maxima.values()]
        return torch_private.static_stand_ins(layouts, self._device)

    def module_code(self, model: nn.Module, form: Form, target: Target, objects: Sequence[Registration] = ()) -> str:
        traced, static = self._stand_ins(form.static), form.static
        self.loops = Loops(LOOP not in target.lacks)
        graph = torch_private.trace_again(lambda *values: self._padded_run(form, *values), traced)
        if target.respells:
            graph = torch_private.trace_again(lambda *values: _Respelling(graph, target).run(*values), traced)
        constants: dict[str, str] = {}
        sources = {node: self._source(model, node, constants) for node in self._tensors}
        moved = [f"{code}.to(_device)" if self._device_rank(node) else code for node, code in sources.items()]
        moved += [f"shapes[{name!r}].to(_device)" for name in static.maxima] if static else []
        statements, results = statements_of(graph, iter(self.loops.unrolled))
        writes, results = list(zip(self._written, results)), results[len(self._written) :]
        halves = results[: len(results) // 2], results[len(results) // 2 :]
        body = lines(
            *self._fixed_inputs(),
            f"_device = {sources[min(sources, key=self._device_rank)]}.device",
            *(
                f"{literal(at)} = {code}"
                for at, code in zip(graph.graph.find_nodes(op="placeholder"), moved)
                if at.users
            ),
            *statements,
            *(f"{sources[node]}.copy_({new})" for node, new in writes),
            f"return {', '.join(self._tree(iter(half)) for half in halves)}",
        )
        tables = ["CONSTANTS = {" + "".join(f"\n    {name!r}: {code}," for name, code in constants.items()) + "}"]
        tables += [f"MAXIMA = {static.maxima}"] if static else []
        header = _HEADER.format(name=type(model).__name__, static=_STATIC if static else "", tables=lines(*tables))
        helpers: list[Any] = [runtime.padded, runtime._with_own_state, *[runtime.pad] * bool(static)]
        helpers += [runtime.run_unrolled] * bool(self.loops.unrolled)
        helpers += [each for each in (runtime.run_scan, runtime.run_while) if f"{each.__name__}(" in body]
        forward = block(f"def forward({self._signature(model, bool(static))})", body)
        return header + "\n\n".join([*map(inspect.getsource, helpers), *_registering(objects), forward]) + "\n"

    def _device_rank(self, node: Node) -> int:
        """The weights tell the model's device best. Lengths and constants are often kept on the host."""
        if node in self._inputs:
            return 1 if node.meta["val"].is_floating_point() else 2
        return 3 if self._target(node) in self._program.constants else 0

    def _source(self, model: nn.Module, node: Node, constants: dict[str, str]) -> str:
        """Return the code that reads an input or a weight. A constant that the model lacks joins `constants`."""
        if node in self._inputs:
            return self._space.shapes.names[self._inputs.index(node)]
        target = self._target(node)
        constant: Any = self._program.constants.get(target)
        try:
            if constant is None or isinstance(operator.attrgetter(target)(model), torch.Tensor):
                return f"operator.attrgetter({target!r})(self)"
        except AttributeError:
            pass
        name = f"_padded_constant{len(constants)}"
        flat = f"torch.tensor({literal(constant.flatten().tolist())}, dtype={constant.dtype})"
        constants[name] = f"{flat}.reshape({list(constant.shape)})"
        return f"self.{name}"

    def _signature(self, model: nn.Module, is_static: bool) -> str:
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
        if is_static and "shapes" in given:
            raise CannotPad(None, "a static module takes `shapes`, and the model has an input of that name")
        # State goes last, so that a back end's flat inputs have one order however the call is written.
        keywords = sorted([*keywords, *["shapes"] * is_static], key=lambda name: name == "state")
        return ", ".join(["self", *names[:leading], *["*"] * bool(keywords), *keywords])

    def _fixed_inputs(self) -> Iterator[str]:
        for name, leaf, node in zip(self._space.shapes.names, self._space.shapes.example.leaves, self._inputs):
            if not _is_tensor(node):
                if getattr(expression(node), "free_symbols", None):
                    raise CannotPad(None, f"the dynamic number `{name}` has no padded form; pass it as a tensor")
                yield block(
                    f"if {name} != {literal(leaf)}",
                    f"raise ValueError({f'this module was generated for {name} = {leaf!r}'!r})",
                )

    def _tree(self, results: Iterator[str]) -> str:
        outputs = iter(self._program.graph.output_node().args[0][len(self._written) :])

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
            if spec.type.__module__ == "torch.return_types":
                return f"{_class_code(spec.type)}([{', '.join(parts)}])"
            if isinstance(spec.context, tuple):  # an object with constant attributes
                build = f"torch.utils._pytree.SUPPORTED_NODES[{_class_code(spec.type)}].unflatten_fn"
                return f"{build}([{', '.join(parts)}], pickle.loads({pickle.dumps(spec.context)!r}))"
            keys = spec.context[0] if spec.context and isinstance(spec.context[0], list) else spec.context
            table = "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(keys, parts)) + "}"
            return table if spec.type is dict else f"{_class_code(spec.type)}(**{table})"

        return code(self._program.call_spec.out_spec)


class _Respelling(torch.fx.Interpreter):
    def __init__(self, graph: GraphModule, target: Target) -> None:
        super().__init__(graph)
        self._target = target

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _Respelling(super().get_attr(target, args, kwargs), self._target).run

    def run_node(self, node: Node) -> Any:
        is_operation = hasattr(node.target, "overloadpacket")
        result = self._target.respell(node, *self.fetch_args_kwargs_from_env(node)) if is_operation else None
        return super().run_node(node) if result is None else result


def _with_shape(sizes: Sizes, result: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(result, Rows):
        return result.data, result.shapes
    if not isinstance(result, Padded):
        result = Padded(sizes.true(sympy.sympify(result)), [])
    if not result.shape:
        return result.data, torch.zeros(0, dtype=torch.long, device=sizes.device)
    return result.data, torch.stack([sizes.true(size) for size in result.shape])


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def _registering(objects: Sequence[Registration]) -> list[str]:
    """Return the code that registers the classes of the inputs and results, where the process has not yet."""
    helpers, calls = dict[str, str](), []
    for each in (each for each in objects if "<locals>" not in each.cls.__qualname__):
        code, needed = code_of(each, "_kind")
        helpers |= needed
        calls += [
            f"_kind = {_class_code(each.cls)}",
            block("if _kind not in torch.utils._pytree.SUPPORTED_NODES", code),
        ]
    return [*helpers.values(), lines(*calls) + "\n"] if calls else []


def _class_code(kind: type) -> str:
    return f"importlib.import_module({kind.__module__!r}).{kind.__qualname__}"
