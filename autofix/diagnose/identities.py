"""Finds tests of which object a tensor is, where a fix has chosen it and export gives a copy."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autofix.analysis.names import bound, loads
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.probes import executed_functions, probed_module
from autofix.running.emulation import as_if_exporting
from autofix.running.suite import Suite
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import tree_leaves


def compared_copies(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield an `is`, `id`, lookup or test for a parameter that asks which tensor a helper's result is."""
    functions = executed_functions(suite, patches) if suite.is_changed_by(patches) else {}
    callees = {
        key: [x for x in loads(f.body) if x.id in patches.patch(key.path).helpers] for key, f in functions.items()
    }
    chosen = {key: _results(function, callees[key]) for key, function in functions.items()}
    tests = {
        each: key
        for key, function in functions.items()
        for each in ast.walk(function)
        if _sides(each) and (not _is_lookup(each) or _names(each) & chosen[key])
    }
    if not tests:
        return
    owners = {side: test for test in tests for side in _sides(test)}
    nodes = {key: [*callees[key], *(x for x, test in owners.items() if tests[test] == key)] for key in functions}
    values: dict[ast.AST, Any] = {}
    found: list[ast.AST] = []

    def change(node: Any, value: Any) -> Any:
        if node not in owners:
            return choices.of_results(value)
        values[node] = value
        first, second = _sides(test := owners[node])
        if node is second:
            pair = values.get(first), value
            if choices.may_be_key(*pair) if _is_lookup(test) else choices.may_be(*pair):
                found.append(test)
        return value

    module = probed_module(suite, patches, {key: each for key, each in nodes.items() if each}, change)
    runner = suite.reference.runner(module)
    for sample in [suite.reference.example, *(case.sample for case in suite.witnesses[-2:])]:
        choices = _Choices()
        with as_if_exporting():
            runner(sample)
        if found:
            break
    # Where no input went, any test of a helper's result counts.
    unreached = (test for test in tests if not _is_lookup(test) and not values.keys() & _sides(test))
    found += [test for test in unreached if _names(test) & chosen[tests[test]]]
    for test in found[:1]:
        message = "under export this tensor is a copy of the one that was chosen; keep the choice in a flag"
        yield Obstacle(Kind.MISMATCH, message, (frame_of(tests[test], test),))


def _results(function: ast.FunctionDef, callees: list[ast.Name]) -> set[str]:
    """Return the variables that are assigned what a helper returns."""
    assignments = (each for each in ast.walk(function) if isinstance(each, ast.Assign))
    return {*bound(each for each in assignments if getattr(each.value, "func", None) in callees)}


def _names(test: ast.AST) -> set[str]:
    return {side.id for side in _sides(test) if isinstance(side, ast.Name)}


def _is_lookup(node: ast.AST) -> bool:
    """Tell whether it is a test that asks for a key, and does not compare two objects."""
    match node:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Call(ast.Name("isinstance")):
            return False
    return True


def _sides(node: ast.AST) -> list[ast.expr]:
    """Return the two operands in the order of evaluation."""
    match node:
        case ast.Call(ast.Name("id" | "hash") as function, [subject]):
            return [function, subject]
        case ast.Subscript(table, ast.Name() as key) | ast.Call(ast.Attribute(table, "get"), [ast.Name() as key, *_]):
            return [table, key]
        case ast.Compare(ast.Name() as key, [ast.In() | ast.NotIn()], [table]):
            return [key, table]
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
            return [] if isinstance(left, ast.Constant) or isinstance(right, ast.Constant) else [left, right]
        case ast.Call(ast.Name("isinstance"), [subject, ast.Name("Parameter") | ast.Attribute(_, "Parameter") as kind]):
            return [subject, kind]
    return []


class _Choices:
    """Follows which tensors each result of a helper may be in eager mode."""

    def __init__(self) -> None:
        self._options: dict[torch.Tensor, set[torch.Tensor]] = {}

    def of_results(self, helper: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            options = set[torch.Tensor]().union(*map(self._of, _tensors_in((args, kwargs))))
            result = helper(*args, **kwargs)
            for each in filter(torch.is_tensor, tree_leaves(result)):
                self._options[each] = self._of(each) | options
            return self.of_results(result) if callable(result) and not isinstance(result, torch.nn.Module) else result

        return call

    def _of(self, tensor: torch.Tensor) -> set[torch.Tensor]:
        return self._options.get(tensor, {tensor})

    def may_be_key(self, *operands: Any) -> bool:
        """Tell whether one operand is a chosen tensor, and the other one something that finds it by identity."""
        is_chosen = any(torch.is_tensor(each) and len(self._of(each)) > 1 for each in operands)
        return is_chosen and any(each is id or each is hash or _has_tensor_keys(each) for each in operands)

    def may_be(self, tensor: Any, other: Any) -> bool:
        """Tell whether a choice may make the tensor that other one, or give it that class."""
        if not torch.is_tensor(tensor) or tensor is other:
            return False
        if other is torch.nn.Parameter:
            return len({isinstance(each, other) for each in self._of(tensor)}) > 1
        return torch.is_tensor(other) and not self._of(tensor).isdisjoint(self._of(other))


def _has_tensor_keys(table: Any) -> bool:
    return isinstance(table, dict | set) and any(map(torch.is_tensor, table))


def _tensors_in(operands: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors among the operands, and among the variables that a branch or loop body reads."""
    for leaf in tree_leaves(operands):
        held = list(leaf) if isinstance(leaf, torch.nn.ParameterList) else [leaf]
        for cell in getattr(leaf, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # not bound yet
                held += tree_leaves(cell.cell_contents)
        yield from filter(torch.is_tensor, held)
