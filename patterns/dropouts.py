"""Finds calls that draw, also those that do so in training mode alone, which no run in eval mode shows."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import torch

from autofix.patterns.order import has_side_effect
from autofix.rewrite.pattern import Decline
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site


def calls_a_layer(site: Site, *code: ast.AST) -> bool:
    return any(site.facts.is_a(each.func, torch.nn.Module) or has_dropout(site, each) for each in _calls(code))


def require_one_draw(site: Site, kept: Sequence[ast.AST], new: str) -> None:
    """Decline if the new code repeats a draw or a dropout of the kept code. Each would get its own numbers."""
    require_no_draw(site, [each for each in _calls(kept) if f"{site.code(each.func)}(" in new], "once for each reader")


def require_no_draw(site: Site, code: Sequence[ast.AST], runs: str) -> None:
    """Decline if the code may give another value each time, in either mode. `runs` is how often it would now run."""
    for call in (each for each in reversed(_calls(code)) if has_dropout(site, each) or has_side_effect(site, each)):
        raise Decline(f"`{ast.unparse(call)}` would run {runs}, and may give another value each time")


def has_dropout(site: Site, call: ast.Call) -> bool:
    """Tell whether the call, or any code that it may lead to, has a dropout or its like."""
    reach, callee = Reach(site), site.facts.resolve(call.func)
    functions = [each.node for each in reach.of_nodes([call, *ast.walk(call.func)], site.globals)]
    parts = callee.modules() if isinstance(callee, torch.nn.Module) else [callee]
    return any(map(_drops, (*parts, *reach.ends))) or any(map(_spells_dropout, (call, *_calls(functions))))


def has_training_mode(layers: Sequence[torch.nn.Module], code: Sequence[ast.AST]) -> bool:
    """Tell whether these layers, or this code, may compute otherwise in training mode."""
    asks = any(isinstance(node, ast.Attribute) and node.attr == "training" for each in code for node in ast.walk(each))
    return asks or any(_drops(each) or getattr(each, "track_running_stats", False) for each in layers)


def _calls(code: Sequence[ast.AST]) -> list[ast.Call]:
    return [node for each in code for node in ast.walk(each) if isinstance(node, ast.Call)]


def _drops(callee: Any) -> bool:
    if not isinstance(callee, torch.nn.Module):
        return _is_dropout_name(getattr(callee, "__name__", ""))
    is_dropout = any(each.__module__ == torch.nn.Dropout.__module__ for each in type(callee).__mro__)
    # A rate of 0 counts, since the patch outlives the setting. A recurrent layer drops only between its layers.
    has_rate = isinstance(getattr(callee, "dropout", None), int | float) and getattr(callee, "num_layers", None) != 1
    return is_dropout or has_rate or isinstance(callee, torch.nn.RReLU)


def _spells_dropout(call: ast.Call) -> bool:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    rates = (each.value for each in call.keywords if each.arg == "dropout_p")
    # A layer on `self` is judged by its class.
    return (owner != "self" and _is_dropout_name(name)) or any(getattr(each, "value", None) != 0 for each in rates)


def _is_dropout_name(name: str) -> bool:
    return "dropout" in name or name.startswith("rrelu")
