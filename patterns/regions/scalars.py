"""A number or a 0-d tensor on the CPU may meet any tensor, but a branch or loop operator wants one type and device."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

import torch

from autofix.analysis.names import assigned_values, bound, loads, own_nodes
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


def numbers_as_tensors(site: Site, code: Sequence[ast.AST], options: Sequence[ast.expr]) -> dict[ast.AST, str]:
    """Return, for each constant among the options, a tensor under export, if the others are 0-d tensors of floats.

    The samples only suggest whose dtype it takes. `torch.cond` fails on branches that differ in dtype.
    """
    facts, assigned = site.facts, bound(code)
    numbers = [each for each in options if _is_small_constant(each)]
    others = [each for each in options if each not in numbers]
    dtypes = {facts.dtype(each) if facts.rank(each) == 0 else None for each in others}
    if len(dtypes) != 1 or not getattr(dtype := dtypes.pop(), "is_floating_point", False):
        return {}
    at_hand = Variables(site, site.statement_of(options[0])).tensors.difference(assigned)
    like = next((x.id for x in loads(code) if x.id in at_hand and facts.dtype(x) == dtype), None)
    texts = {each: site.code(each) for each in numbers if like}
    return {each: f"({like}.new_full((), {text}) if {EXPORTING} else {text})" for each, text in texts.items()}


def _is_small_constant(node: ast.expr) -> bool:
    """Tell whether it is a number that even bfloat16 holds exactly."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return _is_small_constant(operand)
        case ast.Constant(int() | float() as value):
            return not isinstance(value, bool) and value < 64 and value % 0.25 == 0
    return False
