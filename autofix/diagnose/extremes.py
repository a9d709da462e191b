"""Finds calls of Python's `min` and `max` to which export gives another meaning."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import Facts, Value, record
from autofix.observe.probes import executed_functions, observable
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


def extremes_of_floats(suite: Suite, patches: PatchSet, surely: bool) -> Iterator[Obstacle]:
    """Yield each call on floats. With `surely`, only if one from the data is not first, where a NaN loses."""
    calls = {key: found for key, each in executed_functions(suite, patches).items() if (found := _calls_in(each))}
    if surely:
        calls = {key: found for key in calls if (found := [call for call in calls[key] if len(call.args) > 1])}
    nodes = {key: [part for call in found for part in observable(call)] for key, found in calls.items()}
    seen = record(suite, patches, nodes) if nodes else {}
    for key, found in calls.items():
        facts = Facts(suite, patches, key, seen)
        for call in found:
            floats = [each for each in call.args[surely:] if any(map(_is_float, facts.values(each)))]
            if any(not surely or facts.is_tensor(each) or facts.follows_data(each) for each in floats):
                yield Obstacle(Kind.MISMATCH, "export gives this call another meaning for NaN", (frame_of(key, call),))


def _calls_in(function: ast.FunctionDef) -> list[ast.Call]:
    return [node for node in ast.walk(function) if isinstance(node, ast.Call) and is_extreme(node)]


def is_extreme(code: ast.AST) -> bool:
    return getattr(getattr(code, "func", None), "id", "") in ("min", "max")


def _is_float(value: Value) -> bool:
    return value.type is float or (value.is_tensor and value.dtype.is_floating_point)
