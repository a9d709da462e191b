"""A torch.compile back end for back ends that cannot take sizes as inputs."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from autofix.errors import InputError
from autofix.torch_private import named_backend, symbolic

Backend = Callable[..., Callable[..., Any]]


def compile_backend(inner: str | Backend) -> Backend:
    """A back end for `torch.compile` that hands `inner`, a back end or its name, a graph of tensor inputs only.

    Each size that torch.compile would pass as an input is read from a tensor's shape instead.
    """
    if isinstance(inner, str):
        try:
            inner = named_backend(inner)
        except Exception:
            known = ", ".join(torch.compiler.list_backends())
            raise InputError(f"there is no torch.compile back end named {inner!r}; there are {known}") from None
    if not callable(inner):
        raise InputError(f"inner must be a torch.compile back end or its name, not {type(inner).__name__}")
    compile_graph = inner

    def backend(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        module = GraphModule(module, copy.deepcopy(module.graph))  # Dynamo still reads its own graph's inputs
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        kept = [index for index, node in enumerate(placeholders) if not isinstance(_traced(node), torch.SymInt)]
        _read_sizes_from_tensors(module.graph, placeholders)
        module.recompile()
        compiled = compile_graph(module, [inputs[index] for index in kept], **options)
        return lambda *given: compiled(*(given[index] for index in kept))

    return backend


def _traced(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _read_sizes_from_tensors(graph: Graph, placeholders: list[Node]) -> None:
    tensors = [node for node in placeholders if isinstance(_traced(node), torch.Tensor)]
    sizes = [node for node in placeholders if isinstance(_traced(node), torch.SymInt)]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for size in (node for node in sizes if node.users):
            size.replace_all_uses_with(_computed(graph, size, tensors))  # type: ignore[arg-type]
    for size in sizes:
        graph.erase_node(size)


def _axes(tensors: list[Node]) -> Iterator[tuple[Any, Node, int, torch.SymInt]]:
    readers = ((torch.ops.aten.sym_size.int, torch.Tensor.size), (torch.ops.aten.sym_stride.int, torch.Tensor.stride))
    for reader, values in readers:
        for tensor in tensors:
            for axis, value in enumerate(values(_traced(tensor))):
                if isinstance(value, torch.SymInt):
                    yield reader, tensor, axis, value


def _computed(graph: Graph, size: Node, tensors: list[Node]) -> Node | int:
    """The size as `(scale * axis + offset) // divisor`, from the axis that gives the simplest such form."""
    wanted, axis_size = symbolic(_traced(size)), sympy.Dummy()
    assert wanted is not None
    if wanted.is_number:
        return int(wanted)
    for reader, tensor, axis, value in sorted(_axes(tensors), key=lambda found: symbolic(found[3]) != wanted):
        known = symbolic(value)
        assert known is not None
        if known == wanted:
            solved = axis_size
        elif len(known.free_symbols) == 1 and known.free_symbols == wanted.free_symbols and _is_linear(known, wanted):
            (symbol,) = known.free_symbols
            solved = wanted.subs(symbol, sympy.solve(known.subs(symbol, free := sympy.Dummy()) - axis_size, free)[0])
        else:
            continue
        top, divisor = sympy.fraction(sympy.together(solved))
        scale, offset = sympy.Poly(top, axis_size).all_coeffs()
        node = graph.call_function(reader, (tensor, axis))
        node.meta["example_value"] = value
        for step, number, idle in (
            (operator.mul, scale, 1),
            (operator.add, offset, 0),
            (operator.floordiv, divisor, 1),
        ):
            if number != idle:
                node, value = graph.call_function(step, (node, int(number))), step(value, int(number))
                node.meta["example_value"] = value
        return node
    source = getattr(size.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", size.name)
    raise InputError(
        f"the graph needs the number {name() if callable(name) else name}, which no tensor input's shape gives; "
        "pass it as a tensor, or keep it constant"
    )


def _is_linear(*sizes: sympy.Basic) -> bool:
    return all(size.is_polynomial() and sympy.degree(size) == 1 for size in sizes)
