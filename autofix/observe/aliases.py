"""Tells whether a copy may stand in for a view."""

from __future__ import annotations

import ast
import contextlib
import itertools
from typing import Any

import torch

from autofix.analysis.effects import changed_by
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.observe.facts import Facts
from autofix.observe.probes import probed
from autofix.running.emulation import as_if_exporting
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import extent
from autofix.source.patchset import PatchSet
from autofix.torch_private import tensor_version


def is_written_later(suite: Suite, patches: PatchSet, key: FunctionId, facts: Facts, node: ast.expr) -> bool:
    """Tell whether a tensor's memory, or a listed one's, is written later: anywhere, or by a line that did not run."""
    made: list[tuple[torch.Tensor, int]] = []

    def see(_: ast.AST, value: Any) -> None:
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor):
                made.append((each, tensor_version(each)))  # a view shares this counter with its base

    runner = probed(suite, patches, {key: [node]}, see)
    # A lowered branch hands its writes back whether it is taken or not.
    has_writes = any("writes" in each.needs for each in patches.files.values())
    reaching = [case for case, values in zip(suite.observed, facts.runs(node)) if values]
    cases = dict.fromkeys([*suite.observed[:3], *reaching[:1], *suite.witnesses])
    for case, is_exporting in itertools.product(cases, sorted({False, has_writes})):
        with as_if_exporting() if is_exporting else contextlib.nullcontext():
            runner(case.sample)
        if any(tensor_version(tensor) != version for tensor, version in made):
            return True
        made.clear()
    names = {root.id} if (root := root_name(node)) else set()
    for each in own_nodes(patches.function(key).body):
        if isinstance(each, ast.Assign) and node in ast.walk(each.value):
            names |= set(bound(each))
        elif isinstance(each, ast.stmt | ast.expr) and extent(each) > extent(node) and not facts.reached(each):
            roots = map(root_name, changed_by(each, facts, names))
            if any(root and root.id in names for root in roots):
                return True
    return False
