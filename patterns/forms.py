"""Tells whether later code could notice that a program gives one shape and dtype where the original has several."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import MethodType

import torch

from autofix.analysis.names import argument, parameters
from autofix.analysis.purity import definition, viewed
from autofix.rewrite.site import Site

ELEMENTWISE = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_NARROW = {torch.uint8, torch.int8, torch.int16}


def mixed_forms(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that `where` broadcasts and promotes the options, or nothing."""
    facts, parts = site.facts, list(options)
    ranks = {facts.rank(each) or 0 for each in parts}
    dtypes = {facts.dtype(each) for each in parts if facts.is_tensor(each)}
    if any(map(facts.is_number, parts)) and dtypes & _NARROW and _may_wrap(site, choice):
        return f"`{ast.unparse(choice)}` is a narrow tensor or Python's integer, and only the tensor wraps around"
    if (len(ranks) > 1 or len(dtypes) > 1) and shows_form(site, choice):
        return f"the operands of `{ast.unparse(choice)}` differ in shape or dtype, and the program has one for all"
    return ""


def _may_wrap(site: Site, node: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether the value goes into integer arithmetic."""
    match parent := site.parents.get(node):
        case ast.Assign([ast.Name(name)]) if name not in seen:
            return any(_may_wrap(site, use, seen | {name}) for use in site.reads_of(name))
        case ast.BinOp(_, op) | ast.UnaryOp(op):
            return not isinstance(op, ast.FloorDiv | ast.Mod | ast.Not) and site.facts.is_integral(parent)
    return isinstance(parent, ast.AugAssign)


def shared_option(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that the program's choice is a copy, and Python's one of the options itself, or nothing."""
    held = [each for each in options if viewed(each) and site.facts.is_tensor(each) and not _is_used_up(site, choice)]
    # The samples may never have chosen the option that a write to the result would reach.
    if written := next((each for each in held if site.is_written_later(each) or site.is_written_later(choice)), None):
        return f"`{ast.unparse(choice)}` may be `{ast.unparse(written)}` itself, which is written in place; clone it"
    return ""


def _is_used_up(site: Site, node: ast.expr) -> bool:
    """Tell whether the tensor's values are read at once, before anything could write to it, and it is then dropped."""
    match site.parents.get(node):
        case ast.BinOp(_, _, right):
            return right is node or isinstance(right, ast.Constant | ast.Name)
        case ast.Assign([ast.Subscript(ast.Name() as owner, index)]):
            return site.facts.is_tensor(owner) and not any(isinstance(each, ast.Call) for each in ast.walk(index))
    return False


def shows_form(site: Site, node: ast.expr, may_be_number: bool = False, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether a value with fewer axes or a narrower dtype, in the place of this one, may change a result.

    With `may_be_number` that value is the 0 of an empty sum, and a use that raises on it shows nothing.
    """
    facts, parent = site.facts, site.parents.get(node)
    if may_be_number and raises_on(site, node, is_none=False):
        return False
    match parent:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            uses = () if name in seen else site.reads_of(name)
            return any(shows_form(site, use, may_be_number, seen | {name}) for use in uses)
        case ast.BinOp(left, op, right) if isinstance(op, ELEMENTWISE):
            other = right if left is node else left
            if may_be_number and isinstance(op, ast.Div) and site.calls(right, len):
                return False  # a mean, which divides by 0
            is_like = facts.is_tensor(other) and facts.runs(other) == facts.runs(parent)
            return (not is_like or ast.unparse(other) in seen) and shows_form(site, parent, may_be_number, seen)
        case ast.UnaryOp(ast.USub()) | ast.Compare():
            return shows_form(site, parent, may_be_number, seen)
        case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test):
            return test is not node
    return may_be_number or not (parent and site.calls(parent, int, float))


def shows_dtype(site: Site, node: ast.expr) -> bool:
    """Tell whether integers in the place of these floats may change a result."""
    match parent := site.parents[node]:
        case ast.Assign([ast.Name(name)]):
            return any(shows_dtype(site, use) for use in site.reads_of(name) if use.lineno > parent.lineno)
        case ast.Subscript(owner, _, ast.Load()) if owner is node:
            return shows_dtype(site, parent)
        case ast.Attribute(_, name) if isinstance(call := site.parents[parent], ast.Call):
            keeps = name in ("unsqueeze", "view", "reshape", "cpu", "to")
            is_cast = name == "to" and any(site.facts.is_a(each, torch.dtype) for each in call.args)
            return not is_cast and (shows_dtype(site, call) if keeps else name not in ("float", "mean", "softmax"))
        case ast.BinOp(left, op, right) if isinstance(op, ELEMENTWISE):
            return not isinstance(op, ast.Div) and site.facts.dtype(right if left is node else left) != torch.float32
    return True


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
        case ast.Call() | ast.keyword():
            uses = [*_reads_in_callee(site, node)]
        case ast.Return():
            for key, _ in site.suite.calls.callers.get(site.frame.function, ()):
                caller = site.beside(key)
                calls = (x for x in caller.everywhere(ast.Call) if _may_call(caller, x, site.function))
                uses += [(caller, call) for call in calls]
    return any(shows_kind_of_flag(home, use, seen | {node}) for home, use in uses if use not in seen)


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


def is_tested(site: Site, use: ast.AST) -> bool:
    """Tell whether only the value's truth matters."""
    parent = site.parents[use]
    if isinstance(parent, ast.BoolOp):
        return is_tested(site, parent)
    return getattr(parent, "test", None) is use or isinstance(getattr(parent, "op", None), ast.Not)


def raises_on(site: Site, use: ast.expr, is_none: bool) -> bool:
    """Tell whether this use raises if it gets None, or else a Python number."""
    match site.parents[use]:
        case ast.Attribute(_, member):
            return not hasattr(None if is_none else 0, member) and not hasattr(0.0, member)
        case ast.Subscript(owner) | ast.Assign([ast.Tuple()], owner):
            return owner is use
        case ast.BinOp(_, op):
            return isinstance(op, ast.MatMult) or (is_none and isinstance(op, ELEMENTWISE))
        case ast.Call(function, [first, *_]) if first is use:
            callee = site.facts.resolve(function)
            name = getattr(callee, "__name__", "")
            is_operator = hasattr(torch.Tensor, name) and callee is getattr(torch, name, None)
            return type(callee) in (torch.nn.Linear, torch.nn.LayerNorm) or (is_none and is_operator)
        case ast.List() | ast.Tuple() as parts:
            return site.calls(site.parents[parts], torch.cat, torch.stack)
    return False
