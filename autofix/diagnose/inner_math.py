"""Finds the call of `math` that a branch or loop operator has traced. torch's error names no line."""

from __future__ import annotations

import ast
import math
from dataclasses import replace

from autofix.analysis.purity import resolver
from autofix.diagnose.obstacle import Obstacle
from autofix.observe.facts import facts_of
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet

_TRACED = (math.sin, math.cos, math.tan, math.asin, math.acos, math.atan, math.sinh, math.cosh, math.tanh, math.log2)


def at_math_call(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Obstacle:
    """Return the blocker at the first such call whose operand varies, or as it is if there is none."""
    for key, function in executed_functions(suite, patches).items():
        resolve = resolver(suite.globals.get(key.path, {}))
        for call in (each for each in ast.walk(function) if isinstance(each, ast.Call)):
            is_traced = any(resolve(call.func) is each for each in _TRACED)
            if is_traced and not all(map(facts_of(suite, patches, key).is_static, call.args)):
                message = f"a branch or loop operator cannot hold `{ast.unparse(call.func)}` of a traced number"
                return replace(obstacle, message=message, frames=(frame_of(key, call),))
    return obstacle
