"""A number or a 0-d tensor on the CPU may meet any tensor, but a branch or loop operator wants one type and device."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

import torch

from autofix.analysis.names import assigned_values, bound, loads, own_nodes
from autofix.patterns.forms import shows_form
from autofix.rewrite.pattern import EXPORTING
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import block
from autofix.rewrite.variables import Variables

_FACTORIES = (torch.tensor, torch.as_tensor, torch.zeros, torch.ones, torch.full, torch.scalar_tensor)


def _is_host_scalar(site: Site, node: ast.AST | None) -> bool:
    if not isinstance(node, ast.Call) or not site.calls(node, *_FACTORIES) or site.facts.rank(node) != 0:
        return False
    return not any(each.arg == "device" for each in node.keywords) and not any(map(site.facts.is_tensor, node.args))


def move_scalars(
    site: Site, region: ast.stmt, code: Sequence[ast.stmt], names: Collection[str], replace: dict[ast.AST, str]
) -> str:
    """Under export, put such scalars on the model's device where they become `names`, or the result of `code`.

    Those that `code` makes are added to `replace`. Return the statement to put before the region for the others.
    """
    inside, facts = list(own_nodes(code)), site.facts
    made = [node.value for node in inside if isinstance(node, ast.Return)]
    made += [value for name in names for value in assigned_values(code, name)]
    made = [value for value in made if _is_host_scalar(site, value)]
    given = [(name, value) for name in names for value in assigned_values(site.function.body, name)]
    earlier = {name: None for name, x in given if x.lineno < region.lineno and _is_host_scalar(site, x)}
    tensors = [x for x in loads(code) if x.id not in bound(code) and x.id in site.local_names and facts.rank(x)]
    if not tensors:
        return ""
    device = f"{min(tensors, key=lambda each: not getattr(facts.dtype(each), 'is_floating_point', False)).id}.device"
    for value in filter(None, made):
        scalar = replace.get(value) or site.code(value, replace)
        replace[value] = f"{atom(scalar)}.to(device={device} if {EXPORTING} else None)"
    at_hand = Variables(site, region).tensors if earlier else set()
    moves = [f"{name} = {name}.to({device})" for name in earlier if name in at_hand]
    return block(f"if {EXPORTING}", *moves) if moves else ""


def numbers_as_tensors(
    site: Site, code: Sequence[ast.AST], options: Sequence[ast.expr], uses: Sequence[ast.expr]
) -> dict[ast.AST, str]:
    """Return a tensor under export for the constant among two options, if the other is a tensor of floats.

    That must be 0-d, or a row whose `uses` broadcast the constant anyway. The samples only suggest whose dtype and
    shape it takes: `torch.cond` fails on branches that differ in dtype or rank.
    """
    facts, (other, number) = site.facts, sorted(options, key=_is_small_constant)
    dtype, at_hand = facts.dtype(other), Variables(site, site.statement_of(other)).tensors.difference(bound(code))
    if not _is_small_constant(number) or not dtype or not dtype.is_floating_point:
        return {}
    if facts.rank(other) == 0:
        like, shape = next((x.id for x in loads(code) if x.id in at_hand and facts.dtype(x) == dtype), ""), "()"
    else:
        like, shape = ("", "") if any(shows_form(site, use) for use in uses) else _row_of(site, other)
    text = site.code(number)
    return {number: f"({like}.new_full({shape}, {text}) if {EXPORTING} else {text})"} if like in at_hand else {}


def _row_of(site: Site, node: ast.expr) -> tuple[str, str]:
    """For `x[t]` or `x[:, t]`, return the variable and the code of the result's shape."""
    match node:
        case ast.Subscript(ast.Name(name), index) if site.facts.is_a(index, int):
            return name, f"{name}.shape[1:]"
        case ast.Subscript(ast.Name(name), ast.Tuple([ast.Slice(None, None, None), index])) if site.facts.is_a(
            index, int
        ):
            return name, f"({name}.shape[0], *{name}.shape[2:])"
    return "", ""


def _is_small_constant(node: ast.expr) -> bool:
    """Tell whether it is a number that even bfloat16 holds exactly."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return _is_small_constant(operand)
        case ast.Constant(int() | float() as value):
            return not isinstance(value, bool) and value < 64 and value % 0.25 == 0
    return False
