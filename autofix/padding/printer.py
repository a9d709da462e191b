"""Prints a traced graph as Python statements."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autofix.padding.graphs import CannotPad, shape_of, subgraph
from autofix.source.layout import block
from autofix.torch_private import tree_leaves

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


def statements_of(graph: GraphModule, unrolled: Iterator[bool]) -> tuple[list[str], list[str]]:
    """Return the code for each node, and the names of the results. `unrolled` tells the form of each `scan` in turn.

    A tensor is released after its last use, as it would be in the model's own code.
    """
    statements, last_use = [], {used: node for node in graph.graph.nodes for used in node.all_input_nodes}
    for node in graph.graph.nodes:
        if node.op == "get_attr" and not isinstance(subgraph(graph, node), GraphModule):
            raise CannotPad(None, "the padded form would need a stored constant")
        if node.op != "call_function":
            continue
        call = _call(node)
        if bodies := [each for each in node.all_input_nodes if each.op == "get_attr"]:
            name = "while" if len(bodies) > 1 else "unrolled" if next(unrolled) else "scan"
            statements += [_function(literal(each), subgraph(graph, each), unrolled) for each in bodies]
            call = f"run_{name}({', '.join(map(literal, node.args))})"
        statements.append(f"{literal(node)} = {call}")
        done = [used for used in node.all_input_nodes if last_use[used] is node and used.op != "placeholder"]
        if names := [literal(used) for used in done if shape_of(used)]:
            statements.append(f"del {', '.join(names)}")
    return statements, list(map(literal, tree_leaves(graph.graph.output_node().args[0])))


def _function(name: str, graph: GraphModule, unrolled: Iterator[bool]) -> str:
    statements, results = statements_of(graph, unrolled)
    is_single = isinstance(graph.graph.output_node().args[0], Node)
    parameters = ", ".join(map(literal, graph.graph.find_nodes(op="placeholder")))
    return block(f"def {name}({parameters})", *statements, f"return {', '.join(results)}{'' if is_single else ','}")
