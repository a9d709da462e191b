"""A list or dict that a branch or loop assigns into. The operator returns a new one, which others would miss."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from autofix.analysis.names import assigned_values, parameters, read
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines
from autofix.rewrite.variables import Variables

_LITERALS = (ast.List, ast.Dict, ast.ListComp, ast.DictComp)


def held_elsewhere(site: Site, region: ast.stmt, names: Iterable[str]) -> list[str]:
    """Return those of the containers that a caller, an attribute or another variable may hold too."""
    found = [name for name in dict.fromkeys(names) if not _is_private(site, region, name)]
    for node in site.everywhere(ast.Assign):
        held = {each.id for each in (*node.targets, node.value) if isinstance(each, ast.Name)}
        is_alias = isinstance(node.value, ast.Name) or len(node.targets) > 1
        if is_alias and held & {*found} and len(held & {*read(region)}) > 1:
            raise Decline(
                f"the code assigns into a container that it also reads by another name: `{ast.unparse(node)}`"
            )
    return found


def writing_back(site: Site, variables: Variables, names: Iterable[str], code: str) -> str:
    """Return the code, after which each of the containers is the one from before, with the new entries."""
    before, after = [], []
    for name in names:
        given = site.fresh(f"{name}_given")
        is_dict = type(variables.values[name][0]) is dict
        before.append(f"{given} = {name}")
        after += [f"{given}.update({name})" if is_dict else f"{given}[:] = {name}", f"{name} = {given}"]
    return lines(*before, code, *after)


def _is_private(site: Site, region: ast.stmt, name: str) -> bool:
    if name in parameters(site.function):
        # A branch or loop operator gives its body a container of its own.
        return site.is_added(site.function)
    values = assigned_values(site.function.body, name)
    is_repeated = any(isinstance(each, ast.For | ast.While) for each in site.ancestors(site.parents[region]))
    earlier = (use for use in site.reads_of(name) if is_repeated or extent(use)[0] < extent(region)[1])
    return bool(values) and all(_is_new(site, each) for each in values) and not any(_escapes(site, x) for x in earlier)


def _is_new(site: Site, value: ast.expr) -> bool:
    is_shared = len(getattr(site.parents[value], "targets", ())) > 1
    is_slice = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice)
    return not is_shared and (isinstance(value, (*_LITERALS, ast.BinOp)) or is_slice or site.calls(value, list, dict))


def _escapes(site: Site, use: ast.Name) -> bool:
    parent = site.parents[use]
    is_read = isinstance(parent, ast.Subscript | ast.Attribute | ast.For | ast.comprehension | ast.Compare | ast.Return)
    callee = site.resolve(parent.func) if isinstance(parent, ast.Call) else None
    return not is_read and str(getattr(callee, "__module__", "")).partition(".")[0] not in ("builtins", "torch")
