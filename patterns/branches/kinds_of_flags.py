"""Tells whether later code could tell Python's bool from a tensor that holds one."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import MethodType

import torch

from autofix.analysis.names import argument, parameters
from autofix.analysis.purity import definition
from autofix.patterns.forms import is_tested
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Value, executed_functions


def shows_kind_of_flag(site: Site, node: ast.expr, seen: frozenset[ast.AST] = frozenset()) -> bool:
    """Tell whether later code could tell Python's bool from a tensor: `~True` is -2, and `True + True` is 2."""
    parent, uses = site.parents[node], list[tuple[Site, ast.expr]]()
    match parent:
        case ast.UnaryOp(ast.Invert()) | ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
            return True
        case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right):
            other = site.facts.values(right if left is node else left)
            if any(each.type is bool or each.dtype == torch.bool for each in other):
                if isinstance(op, ast.Add | ast.Sub):
                    return True
                uses = [(site, parent)] if isinstance(parent, ast.BinOp) else []
        case ast.BoolOp() | ast.IfExp():
            uses = [] if is_tested(site, node) else [(site, parent)]
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            uses = [(site, use) for use in site.reads_of(name)]
        case ast.Assign([ast.Attribute() | ast.Subscript()]) | ast.List() | ast.Tuple() | ast.Dict():
            return _uses_flags_as_numbers(site)  # it is not followed through what holds it
        case ast.Call(ast.Attribute(_, "append")):
            return _uses_flags_as_numbers(site)
        case ast.Call() | ast.keyword():
            uses = [*_reads_in_callee(site, node)]
        case ast.Return():
            for key, _ in site.suite.calls.callers.get(site.frame.function, ()):
                caller = site.beside(key)
                calls = (x for x in caller.everywhere(ast.Call) if _may_call(caller, x, site.function))
                uses += [(caller, call) for call in calls]
    return any(shows_kind_of_flag(home, use, seen | {node}) for home, use in uses if use not in seen)


def _uses_flags_as_numbers(site: Site) -> bool:
    """Tell whether any function that ran applies `~` to a single flag, or adds two flags."""
    for home in map(site.beside, executed_functions(site.suite, site.patches)):
        for node in home.everywhere(ast.expr):
            match node:
                case ast.UnaryOp(ast.Invert(), flag) if any(map(_is_single_flag, home.facts.values(flag))):
                    return True
                case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                    if all(any(map(_is_single_flag, home.facts.values(each))) for each in (left, right)):
                        return True
    return False


def _is_single_flag(value: Value) -> bool:
    return value.type is bool or (value.dtype == torch.bool and value.shape in ((), (1,)))


def _reads_in_callee(site: Site, operand: ast.expr) -> Iterator[tuple[Site, ast.expr]]:
    """Yield the reads of the parameter that takes this argument, if the call is of a function of the model's."""
    call = next(each for each in site.ancestors(site.parents[operand]) if isinstance(each, ast.Call))
    skipped = site.facts.is_a(call.func, MethodType | torch.nn.Module)
    for key in site.suite.calls.executed:
        function = site.patches.source(key.path).functions.get(key)
        if function and _may_call(site, call, function):
            for place, name in enumerate(parameters(function)[skipped:]):
                if argument(call, place, name) is operand:
                    callee = site.beside(key)
                    yield from ((callee, use) for use in callee.reads_of(name))


def _may_call(site: Site, call: ast.Call, function: ast.FunctionDef) -> bool:
    found = definition(site.facts.resolve(call.func))
    return found is not None and found[0].name == function.name
