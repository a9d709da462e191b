"""Says what to try about a blocker that no pattern removes."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import loads, own_nodes
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.frames import is_installed
from autofix.observe.facts import Facts, facts_of
from autofix.running.suite import Suite
from autofix.source.locate import Frame
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path
from autofix.torch_private.causes import Cause

BY_KIND = {
    Kind.DATA: "rewrite this line with tensor operations or torch.cond, or state the fact with torch._check",
    Kind.GUARD: "keep the size symbolic here, or narrow dynamic_shapes to what the condition allows",
    Kind.TRACE: "replace what export cannot trace here, or move it out of the model",
    Kind.MISMATCH: "run the smallest input above through the original and the program to see the difference",
    Kind.PADDING: 'use sizes="exact", which may keep data-dependent sizes',
    Kind.STATE: 'with state="explicit" the state is an input and an output; with state="reset", '
    "only a fresh module's first call must agree",
    Kind.TARGET: "write this operation in a form that the back end takes",
}
_BY_CAUSE = {
    Cause.NEEDS_BOOL: "if the test always comes out one way, say so with torch._check; otherwise compute both "
    "branches and pick with torch.where, or move each into a function for torch.cond",
    Cause.NEEDS_LENGTH: "Python counts or iterates over rows that the data selects; keep all rows and a mask instead",
    Cause.NEEDS_NUMBER: "keep this value a tensor, or pass it to the model as a constant argument",
    Cause.EFFECT: "a branch or loop body may change only its own variables; return the new value and store it outside",
    Cause.ALIASING: "return a clone from the branch or loop body, and not one of its inputs",
    Cause.CARRIED_METADATA: "give what the loop carries one shape and dtype: allocate it at its full size first",
    Cause.UNLIKE_RESULTS: "a variable may be None after one branch only; start it as a value, or test it with "
    "`is None` before each use",
    Cause.UNTRACED: "make this tensor with an operator, such as detach() or clone()",
}
_HOST_VALUES = (str, bytes, numpy.ndarray)
_FOLLOWED = ("torch", "math", "operator", "_operator", "itertools", "functools", "collections")


def advice(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> Iterator[str]:
    """Yield what to try, the most specific first."""
    if obstacle.kind in (Kind.DATA, Kind.TRACE, Kind.GUARD) and (host := _host_call(obstacle, suite, patches)):
        yield f"{host} runs on the host, and no exported program can hold it"
        yield _where_to_cut(obstacle.frames[0], suite, patches)
        return
    if obstacle.kind is Kind.TARGET and obstacle.operator:
        yield f"compute `{obstacle.operator}` outside the model and pass in its result, or write it in other operators"
    elif obstacle.kind is Kind.GUARD and obstacle.pins_a_size and obstacle.condition is not None:
        names = sorted(map(str, obstacle.condition.free_symbols))
        yield f"this line needs a concrete size; if one value will do, take {names[0]} out of dynamic_shapes"
    elif obstacle.kind is Kind.STATE:
        yield BY_KIND[Kind.STATE]
    else:
        yield _BY_CAUSE.get(obstacle.cause, BY_KIND[obstacle.kind])
    packages = [_package(frame) for frame in obstacle.frames]
    if len({*packages}) > 1 and packages[-1]:
        caller = obstacle.frames[max(place for place, name in enumerate(packages) if name != packages[-1])]
        line = patches.patch(caller.function.path).original_line(caller.line)
        place = f"{display_path(caller.function.path)}:{line}"
        yield f"the blocker is inside {packages[-1]}; plain torch in place of the call at {place} may be easier"


def _package(frame: Frame) -> str:
    path = frame.function.path
    return path.rpartition("-packages")[2].replace("\\", "/").split("/")[1] if is_installed(path) else ""


def _host_call(obstacle: Obstacle, suite: Suite, patches: PatchSet) -> str:
    """Name the outermost piece of the blocked statements that works on strings, files or another library's arrays."""
    for frame in obstacle.frames:
        if frame.function not in patches.patch(frame.function.path).original.functions:
            continue
        facts, body = facts_of(suite, patches, frame.function), patches.function(frame.function).body
        simple = (node for node in own_nodes(body) if isinstance(node, ast.stmt) and frame.within(node))
        parts = ast.iter_child_nodes([*simple][-1]) if any(map(frame.within, body)) else iter(())
        for node in (each for part in parts if isinstance(part, ast.expr) for each in ast.walk(part)):
            if isinstance(node, ast.Call) and (library := _foreign_library(node, facts)):
                return f"`{ast.unparse(node.func)}`, from {library},"
            if isinstance(node, ast.expr) and _is_host_value(node, facts):
                kind = facts.values(node)[0].type.__name__
                return f"`{ast.unparse(getattr(node, 'func', node))}`, which gives a {kind},"
    return ""


def _foreign_library(call: ast.Call, facts: Facts) -> str:
    """Return the package of a function that does not use torch, if the input decides what it is given."""
    callee: Any = facts.resolve(call.func)
    module = sys.modules.get(getattr(callee, "__module__", None) or "")
    package = module.__name__.partition(".")[0] if module else ""
    if not package or package in _FOLLOWED or package == "builtins" or all(map(facts.is_static, call.args)):
        return ""
    inside = (each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package)
    uses_torch = any(inspect.getattr_static(each, "torch", None) is torch for each in inside)
    return "" if uses_torch else package


def _is_host_value(node: ast.expr, facts: Facts) -> bool:
    return facts.is_a(node, _HOST_VALUES) and not facts.is_static(node)


def _where_to_cut(frame: Frame, suite: Suite, patches: PatchSet) -> str:
    """Split the outermost function into what export has traced, the host's part, and the rest."""
    function, patch = patches.function(frame.function), patches.patch(frame.function.path)
    facts, liveness, body = facts_of(suite, patches, frame.function), Liveness(function), function.body
    first = next((place for place, each in enumerate(body) if frame.within(each)), 0)

    def tensors(names: set[str]) -> list[str]:
        return sorted(names & {use.id for use in loads(body) if facts.is_tensor(use)})

    def span(start: int, stop: int) -> str:
        low, high = patch.original_line(body[start].lineno), patch.original_line(body[stop].end_lineno or 0)
        return f"line {low}" if low >= high else f"lines {low}-{high}"

    def listed(names: list[str]) -> str:
        return ", ".join(f"`{name}`" for name in names) or "its results"

    others = {use.id for use in loads(body) if not facts.is_tensor(use) and not facts.is_static(use)}
    last = next(place for place in range(first, len(body)) if not others & liveness.after[body[place]])
    has_head, has_tail = any(map(facts.is_tensor, own_nodes(body[:first]))), last + 1 < len(body)
    steps = [f"export {span(0, first - 1)}, which traced, and return {listed(tensors(liveness.before[body[first]]))}"]
    steps = [*steps * has_head, f"run {span(first, last)} outside the model"]
    if has_tail:
        steps.append(f"give {listed(tensors(liveness.after[body[last]]))} to a model of {span(last + 1, -1)}")
    return f"cut `{function.name}` in {display_path(frame.function.path)}: {'; '.join(steps)}"
