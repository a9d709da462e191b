"""Prints a traced graph as Python statements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from autofix.padding.graphs import CannotPad, shape_of

_MODULES = {"_operator": "operator", "builtins": "", "math": "importlib.import_module('math')"}


def literal(value: Any) -> str:
    if isinstance(value, Node):
        return f"_{value.name.lstrip('_')}" + "_" * value.name.startswith("_")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return "_device" if isinstance(value, torch.device) else repr(value)


def _call(node: Node) -> str:
    target: Any = node.target
    if hasattr(target, "overloadpacket"):
        name = f"torch.ops.{target}".replace("torch.ops.aten.", "aten.")
    else:
        name = f"{_MODULES.get(target.__module__, 'torch')}.{target.__name__}".lstrip(".")
    given = {key: value for key, value in node.kwargs.items() if key != "pin_memory" and value is not None}
    return f"{name}({', '.join([*map(literal, node.args), *(f'{k}={literal(v)}' for k, v in given.items())])})"


def statements_of(graph: Graph, sources: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return one line for each node, and the names of the results.

    A tensor is released after its last use, as it would be in the model's own code.
    """
    placeholders = graph.find_nodes(op="placeholder")
    statements = [f"{literal(node)} = {source}" for node, source in zip(placeholders, sources) if node.users]
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "get_attr":
            raise CannotPad(None, "the padded form would need a stored constant")
        if node.op == "call_function":
            statements.append(f"{literal(node)} = {_call(node)}")
            done = [used for used in node.all_input_nodes if last_use[used] is node and used.op != "placeholder"]
            if names := [literal(used) for used in done if shape_of(used)]:
                statements.append(f"del {', '.join(names)}")
    return statements, [literal(each) for each in graph.output_node().args[0]]  # type: ignore[union-attr]
