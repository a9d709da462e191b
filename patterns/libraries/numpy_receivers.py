"""Finds the other functions that get an array or a numpy scalar from a function, and so would get its translation."""

from __future__ import annotations

import ast

import numpy

from autofix.analysis.purity import definition
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import FunctionId, Value


def receivers(site: Site) -> dict[Site, bool]:
    """Return each of them, directly or not, and whether it is a caller in the same file."""
    found, pending = {site.outer_key: True}, [site]
    for giver in pending:
        callers, others = _direct_receivers(giver)
        for key in (each for each in [*callers, *others] if each not in found):
            found[key] = found[giver.outer_key] and key in callers and key.path == site.source.path
            pending.append(site.beside(key))
    return {each: found[each.outer_key] for each in pending[1:]}


def _direct_receivers(site: Site) -> tuple[list[FunctionId], list[FunctionId]]:
    """Return the callers if it returns such a value, and the functions that it passes one to or stores one for."""
    calls, own = site.suite.calls, site.outer_key
    returns, called, stored = False, set[str](), set[str]()

    def holds_numpy(node: ast.expr) -> bool:
        return any(_is_numpys(value) for value in site.facts.values(node))

    for node in ast.walk(site.function):
        match node:
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                returns |= any(map(holds_numpy, [value, *getattr(value, "values", [])]))
            case ast.Assign(targets, value) if holds_numpy(value):
                stored |= {each.attr for each in targets if isinstance(each, ast.Attribute)}
            case ast.Call(callee, given, named) if any(map(holds_numpy, [*given, *(each.value for each in named)])):
                called |= {ast.unparse(callee)} if definition(site.facts.resolve(callee)) else set()

    def receives(key: FunctionId) -> bool:
        reads = (node for node in ast.walk(site.patches.function(key)) if isinstance(node, ast.Attribute))
        is_called = any((own, text) in calls.callers.get(key, ()) for text in called)
        return is_called or (bool(stored) and any(node.attr in stored for node in reads))

    outer = [key for key in calls.executed if "<" not in key.qualname]
    callers = {key for key, _ in calls.callers.get(own, ())} if returns else set()
    return [key for key in outer if key in callers], [*filter(receives, outer)]


def _is_numpys(value: Value) -> bool:
    return issubclass(value.type, numpy.ndarray | numpy.generic) or any(map(_is_numpys, value.items))
