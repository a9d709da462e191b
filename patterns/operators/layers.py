"""Gives torch's own layers another form under export, also where an `nn.Sequential` holds them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import nn

from autofix.patterns.operators import runtime_layers
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import has_own_call


def is_blocked(site: Site, call: ast.Call) -> bool:
    return site.is_innermost and (site.node is call or (site.frame.column is None and site.frame.covers(call)))


def calls_layer(site: Site, call: ast.Call, kinds: Collection[type], form: Callable[..., Any]) -> bool:
    """Tell whether the call runs a layer of these classes, and does not have that form for them yet."""
    layer, *forms = _parts(site, call)
    has_form = any(ast.unparse(each).startswith(form.__name__) for each in forms)
    return not has_form and any(type(each) in kinds for each in _layers(site, layer))


def spell_layers(
    site: Site, edit: Edit, calls: Sequence[ast.Call], kinds: Collection[type], form: Callable[..., Any]
) -> Edit:
    for call in calls:
        layer, *forms = _parts(site, call)
        if any(type(each) in (nn.Sequential, *kinds) and has_own_call(each) for each in _layers(site, layer)):
            raise Decline(f"`{ast.unparse(layer)}` has a hook, which its other form would not run")
        operands = [*map(site.code, (layer, *forms)), site.helper(form)]
        edit.replace(call.func, f"{site.helper(runtime_layers._spelled_out)}({', '.join(operands)})")
    return edit


def _parts(site: Site, call: ast.Call) -> list[ast.expr]:
    """Return what is called, and then the forms that earlier fixes gave it."""
    is_spelled = isinstance(call.func, ast.Call) and site.calls_helper(call.func, "_spelled_out")
    return getattr(call.func, "args", []) if is_spelled else [call.func]


def _layers(site: Site, callee: ast.expr) -> Iterator[Any]:
    found = [value.plain for value in site.facts.values(callee)]
    for each in found:
        found += each if type(each) is nn.Sequential else ()
        yield each
