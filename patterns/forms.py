"""Tells whether later code could notice that a program gives one shape and dtype where the original has several."""

from __future__ import annotations

import ast
from collections.abc import Iterable

import numpy
import torch

from autofix.analysis.purity import is_new_tensor
from autofix.patterns.failures import may_be_selected
from autofix.patterns.integers.magnitudes import SIZE_BITS, bits
from autofix.rewrite.site import Site

ELEMENTWISE = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_NARROW = {torch.uint8, torch.int8, torch.int16}


def mixed_forms(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that `where` broadcasts and promotes the options, or nothing."""
    facts, parts = site.facts, list(options)
    ranks = {facts.rank(each) or 0 for each in parts}
    dtypes = {facts.dtype(each) for each in parts if facts.is_tensor(each)}
    numbers = [bits(site, each) for each in parts if facts.is_number(each)]
    room = 0 if dtypes & _NARROW else 31 - min(max(numbers, default=0), SIZE_BITS)
    if numbers and dtypes & {*_NARROW, torch.int32} and may_wrap(site, choice, room):
        return f"`{ast.unparse(choice)}` is a narrow tensor or Python's integer, and only the tensor wraps around"
    if (len(ranks) > 1 or len(dtypes) > 1) and shows_form(site, choice):
        return f"the operands of `{ast.unparse(choice)}` differ in shape or dtype, and the program has one for all"
    return ""


def may_wrap(site: Site, node: ast.expr, room: int, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether the value goes into integer arithmetic that may add more than `room` bits to it."""
    match parent := site.parents.get(node):
        case ast.Assign([ast.Name(name)]) if name not in seen:
            return any(may_wrap(site, use, room, seen | {name}) for use in site.reads_of(name))
        case ast.BinOp(left, op, right) if not isinstance(op, ast.FloorDiv | ast.Mod) and _is_whole(site, parent):
            other = right if left is node else left
            if (room > 0 and site.facts.is_tensor(other)) or site.facts.is_a(other, numpy.integer):
                return False  # the original computes in that operand's dtype too
            added = {ast.Mult: bits(site, other), ast.Pow: room, ast.LShift: room}.get(type(op), 1)
            return room <= added or may_wrap(site, parent, room - added, seen)
        case ast.UnaryOp(op) if not isinstance(op, ast.Not):
            return _is_whole(site, parent) and (room <= 0 or may_wrap(site, parent, room, seen))
    return isinstance(parent, ast.AugAssign) and (room <= 0 or isinstance(parent.op, ast.Mult | ast.Pow | ast.LShift))


def _is_whole(site: Site, node: ast.expr) -> bool:
    return site.facts.is_integral(node) or site.facts.is_a(node, int | numpy.integer)


def shared_option(site: Site, choice: ast.expr, options: Iterable[ast.expr]) -> str:
    """Return why it matters that the program's choice is a copy, and Python's one of the options itself, or nothing."""
    tensors = (each for each in options if site.facts.is_tensor(each) and not _is_used_up(site, choice))
    held = [each for each in tensors if not is_new_tensor(each, site.facts.resolve)]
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
            # A size that values decide may be 1, and then it broadcasts nothing.
            is_like = is_like and not (any(x.shape for x in facts.values(node)) and _may_shrink(site, other, node))
            return (not is_like or ast.unparse(other) in seen) and shows_form(site, parent, may_be_number, seen)
        case ast.UnaryOp(ast.USub()) | ast.Compare():
            return shows_form(site, parent, may_be_number, seen)
        case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test):
            return test is not node
    return may_be_number or not (parent and site.calls(parent, int, float))


def _may_shrink(site: Site, tensor: ast.expr, beside: ast.expr) -> bool:
    """Tell whether values may decide the tensor's size along an axis that the other operand has too."""
    rank = max(len(each.shape or ()) for each in site.facts.values(beside))
    # The axis that inputs were seen to change is the selected one.
    leading = range(-(site.facts.rank(tensor) or 0), -rank)
    return may_be_selected(tensor, site) and not any(site.facts.length_varies(tensor, axis) for axis in leading)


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
