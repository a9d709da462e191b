"""Keeps closures and shared containers in step with a block that moves into a function of its own."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from autofix.analysis.closures import closures_by_holder, late_reads
from autofix.analysis.effects import changed_by, effects_of
from autofix.analysis.liveness import jumps, needed_by
from autofix.analysis.names import assigned_values, bound, declared, loads, own_nodes, parameters, root_name
from autofix.patterns.borrowed import require_alike_iterations
from autofix.patterns.held_closures import held_closures
from autofix.patterns.regions import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines
from autofix.rewrite.variables import Variables

_NEW = (ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.BinOp)
_READERS = (len, list, tuple, dict, sum, min, max, sorted, torch.stack, torch.cat)


def require_own_variables(site: Site, region: Sequence[ast.stmt] | Sequence[ast.expr]) -> None:
    """Decline if the block runs an earlier closure that shares a variable with it. The block gets its own of each.

    It hands back what a closure reads later, unless only a callee's code shows where that closure is kept.
    """
    plain, holders = closures_by_holder(site.function), held_closures(site)
    nodes, own = list(own_nodes(region)), set(bound(region))
    stores = [
        each for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store) and each.id in own
    ]
    written = (root_name(each) for node in nodes for each in changed_by(node, site.facts, set()))
    stores += [each for each in written if each and each.id != "self"]
    loops = [set(ast.walk(each)) for each in nodes if isinstance(each, ast.For | ast.While)]

    def may_precede(store: ast.Name, use: ast.Name) -> bool:
        statement = site.statement_of(store)
        end = extent(statement if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) else store)[1]
        return end <= extent(use)[0] or any({store, use} <= loop for loop in loops)

    inside = loads(region)
    for use in loads(site.function.body) if holders else ():
        known = set() if use in inside else plain.get(use.id, set())
        for closure in sorted(holders.get(use.id, set()) - known - {*nodes}, key=extent):
            seen = {each.id for each in late_reads(closure)}
            shared = [each.id for each in stores if each.id in seen and may_precede(each, use)]
            if shared := shared + sorted(declared(getattr(closure, "body", []), ast.Nonlocal)):
                raise Decline(f"`{use.id}` shares `{shared[0]}` with a block that would get a variable of its own")


class SharedContainers:
    """The lists and dicts that a block assigns into, and that other code may hold. An operator hands back new ones."""

    def __init__(self, site: Site, region: Sequence[ast.stmt], variables: Variables) -> None:
        self._site, self._region, self._variables = site, region, variables
        self._helpers = site.patches.patch(site.source.path).helpers
        stores = effects_of(region, site.facts, variables.tensors).other
        names = [name for node in stores if (name := variables.container_assigned_by(node))]
        assignments = [each for each in own_nodes(region) if isinstance(each, ast.Assign)]
        refills = (each for each in assignments if site.calls_helper(each.value, runtime._refilled.__name__))
        names += [name for name in bound(refills) if name in needed_by(region, set())]
        self.names: list[str] = []
        for name in dict.fromkeys(names):
            if (aliases := self._aliases(name)) is None:
                continue
            is_rebound = not all(map(self._is_lowered, assigned_values(region, name)))
            is_read = any(ast.unparse(each) in aliases for each in own_nodes(region) if isinstance(each, ast.expr))
            if is_rebound or is_read or jumps(region, ast.Return):
                raise Decline(f"other code may hold `{name}`, and would miss what the block assigns into it")
            self.names.append(name)

    def around(self) -> tuple[str, str]:
        """Return the code that goes before the block, and after it."""
        site = self._site
        held = {name: site.fresh(f"shared_{name}") for name in self.names}
        refills = (f"{name} = {site.helper(runtime._refilled)}({held[name]}, {name})" for name in held)
        return lines(*(f"{held[name]} = {name}" for name in held)), lines(*refills)

    def _is_lowered(self, value: ast.expr) -> bool:
        return isinstance(value, ast.Call) and ast.unparse(value.func) in self._helpers

    def _is_new(self, value: ast.expr) -> bool:
        return isinstance(value, _NEW) or self._site.calls(value, list, dict) or self._is_lowered(value)

    def _aliases(self, name: str) -> set[str] | None:
        """Return the function's other ways to the container, or None if nothing else can hold it."""
        site, function, inside = self._site, self._site.function, set(loads(self._region))
        loops = [each for each in site.ancestors(self._region[0]) if isinstance(each, ast.For | ast.While)]
        end = extent(loops[-1] if loops else self._region[-1])[1]
        others = [each for each in assigned_values(function.body, name) if not self._is_new(each)]
        for each in own_nodes(function.body):
            if isinstance(each, ast.Assign) and len(each.targets) > 1 and name in bound(each):
                others += each.targets
            elif isinstance(each, ast.For) and name in bound(each.target):
                others.append(each.iter)
        for use in site.reads_of(name):
            if use not in inside and extent(use)[0] < end and not self._only_reads(use):
                statement = site.statement_of(use)
                receiver = getattr(getattr(getattr(statement, "value", None), "func", None), "value", use)
                others += getattr(statement, "targets", [receiver])
        # The caller of a function that a fix made has refilled what it passed.
        is_given = name in parameters(function) or name not in bound(function.body)
        if not others and (site.is_added(function) or not is_given):
            return None
        parts = [part for each in others for part in getattr(each, "elts", [each])]
        roots = {root.id for each in parts if (root := root_name(each))} - {*parameters(function)[:1]}
        paths = {ast.unparse(each) for each in parts if isinstance(each, ast.Attribute)}
        return paths | {each for each in roots - {name} if self._may_hold(each)}

    def _may_hold(self, name: str) -> bool:
        plain = torch.Tensor | int | float
        return not all(isinstance(each, plain) for each in self._variables.values.get(name, []))

    def _only_reads(self, use: ast.Name) -> bool:
        parent = self._site.parents[use]
        is_looked_into = isinstance(parent, ast.Subscript | ast.Attribute | ast.Starred | ast.Compare | ast.Return)
        is_walked = isinstance(parent, ast.For | ast.comprehension)
        return is_looked_into or is_walked or self._site.calls(parent, *_READERS) or self._is_lowered(parent)


def in_step(site: Site, loop: ast.For | ast.While, edit: Edit) -> Edit:
    """Complete an edit that replaces a loop by an operator."""
    require_own_variables(site, [loop])
    require_alike_iterations(site, loop, stays_a_loop=True)
    before, after = SharedContainers(site, [loop], Variables(site, loop)).around()
    return edit.insert_before(loop, before).insert_after(loop, after) if before else edit
