"""Reads sizes and names off the nodes of an exported graph."""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from autofix.torch_private import is_unbacked, symbolic, tree_leaves, unreplaced

Node = Any
"""An fx node. Typed exactly, each of its arguments is a union of a dozen types that the operator's schema rules out."""


class CannotPad(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def operator_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def expression(value: Any) -> sympy.Basic | None:
    """The expression of a number, or of a node that holds one."""
    value = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
    return sympy.sympify(value) if isinstance(value, bool | int | float) else symbolic(value)


def shape_of(value: Any) -> list[Any]:
    value = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
    return [expression(size) for size in value.shape] if isinstance(value, torch.Tensor) else []


class InputSize(sympy.Symbol):
    """A size of an input that arrives padded. Like a data-dependent one, it is known only in a tensor."""


def is_dynamic(size: sympy.Basic | None) -> bool:
    return size is not None and any(isinstance(each, InputSize) or is_unbacked(each) for each in size.free_symbols)


def subgraph(graph: torch.fx.GraphModule, node: Node) -> Any:
    return operator.attrgetter(node.target)(graph)


def user_inputs(program: ExportedProgram) -> list[Node]:
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    return [node for node, spec in zip(placeholders, specs) if spec.kind.name == "USER_INPUT"]


def sizes_in(node: Node) -> list[sympy.Basic]:
    values = tree_leaves(node.meta.get("val"))
    found = [size for value in values for size in (*shape_of(value), expression(value))]
    return [size for size in found if size is not None]


def new_symbols(node: Node) -> set[sympy.Symbol]:
    """The data-dependent symbols that the node's result is, or has as a size."""
    sizes = sizes_in(node)
    if operator_name(node) == "_local_scalar_dense":
        sizes = [
            *(size.lhs if isinstance(size, sympy.Eq) else size for size in sizes),  # a flag is `Eq(u0, 1)`
            *getattr(unreplaced(node.meta["val"]), "free_symbols", ()),
        ]
    return {size for size in sizes if size.is_Symbol and is_unbacked(size)}


def outlasts_its_line(symbol: sympy.Symbol, origin: Node) -> bool:
    """Tell whether a later line uses a value that has this size. None does the count in `x[mask].unique()`."""
    line = origin.meta.get("stack_trace")

    def is_check(node: Node) -> bool:
        return node.op != "output" and all(map(is_check, node.users))

    own = (node for node in origin.graph.nodes if node.meta.get("stack_trace") == line and node.op != "output")
    holders = (node for node in own if any(symbol in size.free_symbols for size in sizes_in(node)))
    users = (user for node in holders for user in node.users if not is_check(user))
    return any(user.op == "output" or user.meta.get("stack_trace") != line for user in users)
