"""Finds arithmetic between two selections. Export takes their lengths for equal, although one of 1 would broadcast."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import TypeGuard

import torch

from autofix.diagnose.guards import Guards
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.torch_private.causes import Cause


def untried_broadcasts(suite: Suite, patches: PatchSet, guards: Guards) -> Iterator[Obstacle]:
    """Yield each one that had one row at most on every input, so that no comparison shows how the lengths relate."""
    for frames, (key, function) in itertools.product(guards.equated(), executed_functions(suite, patches).items()):
        frame, nodes = frames[-1], ast.walk(function) if key.path == frames[-1].function.path else ()
        for node in (each for each in filter(_broadcasts, nodes) if frame.covers(each) and frame.within(each)):
            results = [value for run in record(suite, patches, {key: [node]}).get(node, []) for value in run]
            if results and all(0 in (shape := value.shape or ()) or shape[:1] == (1,) for value in results):
                message = "export takes two lengths for equal here, although a length of 1 would broadcast"
                yield Obstacle(Kind.MISMATCH, message, frames, cause=Cause.OPERATOR_GUARD, is_torchs_own=True)


def _broadcasts(node: ast.AST) -> TypeGuard[ast.expr]:
    match node:
        case ast.BinOp(_, op):
            return not isinstance(op, ast.MatMult)
        case ast.Call(ast.Attribute(_, name)):
            packet = getattr(torch.ops.aten, name, None)
            overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
            return any(torch.Tag.pointwise in each.tags for each in overloads)
    return isinstance(node, ast.Compare)
