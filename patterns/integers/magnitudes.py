"""Tells where Python's integers may pass int64, which a tensor's do silently."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.effects import list_growth
from autofix.analysis.names import assigned_values, bound, parameters
from autofix.rewrite.site import Site

INT64_BITS = 63
SIZE_BITS = 20
"""What a size or a count is taken to need. The fuzzer tries the ends of their ranges."""
_NARROW_BITS = 32
_UNKNOWN = ast.Constant(None)
_WRAPPING = ast.Add | ast.Sub | ast.Mult
_SPLITS = ("split", "split_with_sizes")
_TAKE_SIZES = (*_SPLITS, "view", "reshape", "expand", "narrow", "new_zeros", "new_ones", "zeros", "ones", "arange")


def bits(site: Site, node: ast.expr, seen: frozenset[str] = frozenset()) -> int:
    """Return how many bits an integer's magnitude may need, or that of the items of a list or tensor."""
    facts = site.facts

    def of(*parts: ast.expr) -> int:
        return max((bits(site, each, seen) for each in parts), default=0)

    if facts.is_a(node, bool) or facts.dtype(node) == torch.bool or isinstance(node, ast.Compare):
        return 1
    if _gives_sizes(site, node):
        return SIZE_BITS
    if facts.is_tensor(node):
        is_whole = (dtype := facts.dtype(node)) and not dtype.is_floating_point
        return 8 * dtype.itemsize - dtype.is_signed if is_whole else INT64_BITS
    match node:
        case ast.Constant(value):
            return value.bit_length() if isinstance(value, int) else INT64_BITS
        case ast.Name(name) if name not in seen and (given := sources(site, name)):
            return min(max(bits(site, each, seen | {name}) for each in given), INT64_BITS)
        case ast.BinOp(left, op, right) if found := combined(op, of(left), of(right), right):
            return found
        case ast.UnaryOp(_, inner) | ast.Call(ast.Attribute(inner, "item" | "tolist")) | ast.ListComp(inner):
            return of(inner)
        case ast.GeneratorExp(inner) | ast.Subscript(inner) if not facts.is_a(inner, dict):
            return of(inner)
        case ast.IfExp(_, first, second):
            return of(first, second)
        case ast.List(parts) | ast.Tuple(parts):
            return of(*parts)
        case ast.Call(_, parts) if site.calls(node, int, abs, min, max, divmod, range, list, tuple, sorted, reversed):
            return of(*parts)
    if facts.is_a(node, int) and facts.is_static(node):
        return int(max(value.plain.bit_length() for value in facts.values(node)))
    return SIZE_BITS if facts.is_a(node, int) and not facts.follows_data(node) else INT64_BITS


def combined(op: ast.operator, left: int, right: int, operand: ast.expr) -> int | None:
    """Return the bits of a result from those of its operands, if that is known. `operand` is the right one."""
    match op, operand:
        case ast.Add() | ast.Sub(), _:
            # A small term is let pass, or each rounded quotient of lengths would need a check.
            return max(left, right) + (min(left, right) > _NARROW_BITS or max(left, right) < INT64_BITS)
        case ast.Mult(), _:
            return left + right
        case ast.Pow() | ast.LShift(), ast.Constant(int(count)):
            return left * count if isinstance(op, ast.Pow) else left + count
        case ast.FloorDiv() | ast.RShift() | ast.Mod(), _:
            return min(right if isinstance(op, ast.Mod) else left, INT64_BITS)
    return None


def _gives_sizes(site: Site, node: ast.expr) -> bool:
    """Tell whether it reads sizes, or holds lengths that the original splits a tensor by."""
    if site.calls(node, len) or site.facts.is_a(node, torch.Size) or site.operation(node, "size", "numel"):
        return True
    calls = (each for statement in site.function.body for each in site.header(statement) if isinstance(each, ast.Call))
    splits = (site.operation(each, *_SPLITS) for each in calls if site.runs_once(each))
    lengths = [each for call in splits if call for each in call.args[1:2]]
    texts = {ast.unparse(each).removesuffix(".tolist()") for each in lengths}
    is_kept = not isinstance(node, ast.Name) or len(assigned_values(site.function.body, node.id)) < 2
    return is_kept and ast.unparse(node) in texts


def sources(site: Site, name: str) -> list[ast.expr]:
    """Return each expression that gives the variable a value, or an item."""
    found = assigned_values(site.function.body, name)
    for node in ast.walk(site.function):
        if isinstance(node, ast.For | ast.comprehension):
            found += _iterated(site, node.target, node.iter, name)
        elif (growth := list_growth(node, site.facts)) and growth[0].id == name:
            found.append(growth[1])
        elif isinstance(node, ast.AugAssign | ast.NamedExpr) and name in bound(node.target):
            found.append(_UNKNOWN)
    return [*found, _UNKNOWN] if found and name in parameters(site.function) else found


def _iterated(site: Site, target: ast.expr, items: ast.expr, name: str) -> list[ast.expr]:
    if isinstance(target, ast.Tuple) and site.calls(items, zip, enumerate):
        parts = items.args if site.calls(items, zip) else [ast.Constant(2**SIZE_BITS - 1), items.args[0]]
        return [each for pair in zip(target.elts, parts) for each in _iterated(site, *pair, name)]
    return [items] if name in bound(target) else []


def shows_wrapping(site: Site, node: ast.expr, in_slices: bool = True, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether a result that is right only modulo 2**64 could be told from the whole one.

    Sums and products keep that remainder, and the original raises where a size or an integer tensor gets more.
    Without `in_slices`, the ends of a slice are taken to fit if only sums, products and variables lead there.
    """
    facts, parent = site.facts, site.parents.get(node)
    match parent:
        case ast.BinOp(left, ast.Mult(), right) if facts.is_a(right if left is node else left, list | tuple):
            return False
        case ast.BinOp(_, op) if isinstance(op, _WRAPPING) and facts.is_a(parent, int | list | tuple):
            return shows_wrapping(site, parent, in_slices, seen)
        case ast.UnaryOp(ast.USub()) | ast.List() | ast.Tuple() | ast.ListComp() | ast.GeneratorExp():
            return shows_wrapping(site, parent, True, seen)
        case ast.IfExp(test) if test is not node:
            return shows_wrapping(site, parent, True, seen)
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name), ast.Add()):
            return _shows_in(site, name, in_slices, seen)
        case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend")):
            return _shows_in(site, name, in_slices, seen)
        case ast.Slice():
            return in_slices
        case ast.Subscript(owner, index) if index is node and facts.is_tensor(owner):
            return False
        case ast.Attribute(_, "append" | "extend"):
            return False
        case ast.Call() if site.calls(parent, torch.tensor, torch.as_tensor, torch.LongTensor):
            return facts.dtype(parent) not in (torch.long, torch.int)
        case ast.Call():
            return not (site.calls(parent, len) or site.operation(parent, *_TAKE_SIZES))
    return True


def only_ends_slices(site: Site, node: ast.expr, room: int = 2**22, seen: frozenset[str] = frozenset()) -> bool:
    """Tell whether all values from 2**62 on give the same slices and nothing else, and likewise their negatives.

    Divided by `room`, they are still past the end of any tensor.
    """
    match parent := site.parents.get(node):
        case ast.Slice(step=step):
            return step is not node
        case ast.Assign([ast.Name(name)]):
            uses = site.reads_of(name)
            return name not in seen and all(only_ends_slices(site, use, room, seen | {name}) for use in uses)
        case ast.BinOp(_, ast.FloorDiv(), ast.Constant(int(divisor))) if 0 < divisor <= room:
            return only_ends_slices(site, parent, room // divisor, seen)
        case ast.Call(_, [_, _, *_], []) if site.calls(parent, min, max):
            return only_ends_slices(site, parent, room, seen)
        case ast.UnaryOp(ast.USub()) | ast.IfExp() if getattr(parent, "test", None) is not node:
            return only_ends_slices(site, parent, room, seen)
    return False


def _shows_in(site: Site, name: str, in_slices: bool, seen: frozenset[str]) -> bool:
    return name not in seen and any(shows_wrapping(site, use, in_slices, seen | {name}) for use in site.reads_of(name))
