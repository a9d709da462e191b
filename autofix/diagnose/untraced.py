"""Finds where the model makes a tensor out of export's sight. Export notices only at the end, and names no line."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from autofix.analysis.names import own_nodes
from autofix.analysis.purity import resolver
from autofix.diagnose.obstacle import Obstacle
from autofix.observe.facts import record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet

_MAKERS = (copy.copy, copy.deepcopy, torch.autograd.Variable, torch.nn.Parameter, torch.autograd.grad)


def at_its_source(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Obstacle:
    """Return the blocker at the first expression that ran and makes such a tensor, or as it is if there is none."""
    functions = executed_functions(suite, patches)
    suspects = {key: list(_suspects(suite, key, function)) for key, function in functions.items()}
    seen = record(suite, patches, {key: nodes for key, nodes in suspects.items() if nodes})
    for key, nodes in suspects.items():
        for node in nodes:
            values = [part for run in seen.get(node, []) for value in run for part in (value, *value.items)]
            if any(value.is_tensor or value.length for value in values):
                message = f"export does not trace the tensor that `{ast.unparse(getattr(node, 'func', node))}` makes"
                return replace(obstacle, message=message, frames=(frame_of(key, node),))
    return obstacle


def _suspects(suite: Suite, key: FunctionId, function: ast.FunctionDef) -> Iterator[Any]:
    resolve = resolver(suite.globals.get(key.path, {}))
    nodes = list(own_nodes(function.body))
    eager_only = [
        node.orelse for node in nodes if isinstance(node, ast.IfExp) and "torch.compiler" in ast.unparse(node)
    ]
    for node in nodes:
        match node:
            case ast.Attribute(_, "data", ast.Load()) if node not in eager_only:
                yield node
            case ast.AugAssign(ast.Attribute(owner, "data")):
                yield owner
            case ast.Call(callee) if any(resolve(callee) is each for each in _MAKERS):
                yield node
