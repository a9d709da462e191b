"""Finds expressions that compile under TorchScript, and give another value there than in Python."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.names import own_nodes
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Facts, PatchSet, facts_of_each, function_of


def other_meanings(site: Site, patches: PatchSet, function: Any) -> Iterator[str]:
    """Yield a doubt for each such expression in the function and its callees. The patches run them as Python."""
    if (entry := function_of(function.__code__)) is None:
        return
    calls = site.suite.calls
    keys = [key for key in calls.executed if entry in calls.routes_to({key})]
    keys += [each.key for each in Reach(site).of(patches.function(entry).body, function.__globals__)]
    for key, facts in facts_of_each(site.suite, patches, [*dict.fromkeys([entry, *keys])]).items():
        nodes = list(own_nodes(patches.function(key).body))
        tests = {part for node in nodes for test in _tests(node, facts) for part in _joined(test)}
        for node in nodes:
            match node:
                case ast.BoolOp() if node not in tests and not _is_flag(node, facts):
                    yield f"`{ast.unparse(node)}` is a bool in TorchScript, and one of its operands in Python"
                case ast.BinOp(_, ast.LShift(), places) if facts.is_a(node, int) and facts.follows_data(places):
                    yield f"`{ast.unparse(node)}` may wrap around in TorchScript, and does not in Python"
                case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                    if {_sequence(left, facts), _sequence(right, facts)} == {list, tuple}:
                        yield f"`{ast.unparse(node)}` compares items in TorchScript; in Python no shape equals a list"


def _tests(node: ast.AST, facts: Facts) -> list[ast.expr]:
    """Return the parts of which the node takes only the truth."""
    match node:
        case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test) | ast.UnaryOp(ast.Not(), test):
            return [test]
        case ast.Call(callee, operands) if facts.resolve(callee) is bool:
            return operands
    return []


def _joined(node: ast.expr) -> list[ast.expr]:
    return [node, *(part for each in node.values for part in _joined(each))] if isinstance(node, ast.BoolOp) else []


def _is_flag(node: ast.expr, facts: Facts) -> bool:
    match node:
        case ast.BoolOp(_, operands):
            return all(_is_flag(each, facts) for each in operands)
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
        case ast.Call(ast.Name("bool" | "isinstance") | ast.Attribute(_, "any" | "all")):
            return True
    return facts.always(node, lambda value: value.type is bool or value.dtype == torch.bool)


def _sequence(node: ast.expr, facts: Facts) -> type | None:
    """Return `list` or `tuple` if Python makes that of it, also where no input reached it."""
    match node:
        case ast.List() | ast.ListComp():
            return list
        case ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size"), [], []):
            return tuple
        case ast.Subscript(owner, ast.Slice()):
            return _sequence(owner, facts)
    return next((kind for kind in (list, tuple) if facts.is_a(node, kind)), None)
