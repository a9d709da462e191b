"""Finds state that sequences of calls do not show: on branches that no input takes, and outside the module."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from autofix.diagnose.divergence import executed_functions
from autofix.inputs.sample import Sample
from autofix.observe.attributes import leaves_of, same_contents
from autofix.observe.facts import Facts, facts_of
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet

_GROWTH = ("append", "extend", "add", "update")


def unreached_uses(suite: Suite, patches: PatchSet) -> tuple[set[str], set[str]]:
    """Return the names of the attributes that are read, and of those written, only where no input's values led."""
    read, written = set[str](), set[str]()
    for key, function in executed_functions(suite, PatchSet()).items():
        # Export stops at a test on values, so each function that holds one was edited.
        uses = list(_attribute_uses(function)) if key in patches.edited_functions() else []
        if uses and any(isinstance(node, ast.If | ast.IfExp | ast.While) for node in ast.walk(function)):
            facts = facts_of(suite, PatchSet(), key)
            for name, owner, is_write in uses:
                if not facts.reached(owner) and not _is_switched_off(function, owner, facts):
                    (written if is_write else read).add(name)
    return read, written


def _attribute_uses(function: ast.FunctionDef) -> Iterator[tuple[str, ast.expr, bool]]:
    """Yield each attribute's name, the object that it is taken from, and whether it is assigned."""
    for node in ast.walk(function):
        match node:
            case ast.Attribute(ast.Name() | ast.Attribute() as owner, name, context):
                yield name, owner, not isinstance(context, ast.Load)
            case ast.Call(ast.Attribute(owner, "register_buffer"), [ast.Constant(str(name)), *_]):
                yield name, owner, True
            case ast.Call(ast.Name("getattr" | "setattr" as verb), [owner, ast.Constant(str(name)), *_]):
                yield name, owner, verb == "setattr"


def _is_switched_off(function: ast.FunctionDef, node: ast.expr, facts: Facts) -> bool:
    """Tell whether a setting, such as `self.training`, keeps the code from running."""
    holders = [each for each in ast.walk(function) if isinstance(each, ast.If | ast.IfExp) and node in ast.walk(each)]
    tests = [each.test for each in holders if facts.reached(each.test)]
    return bool(tests) and facts.is_static(tests[-1])


def names_read(suite: Suite) -> set[str]:
    """Return the variables and attributes that the code reads, other than to add to them."""
    names = set()
    for function in executed_functions(suite, PatchSet()).values():
        nodes = list(ast.walk(function))
        grown = {each.value for each in nodes if isinstance(each, ast.Attribute) and each.attr in _GROWTH}
        grown |= {each.value for each in nodes if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)}
        for node in (each for each in nodes if each not in grown):
            match node:
                case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                    names.add(name)
                case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
                    names.add(name)
    return names


def outside_state(suite: Suite, pairs: Sequence[tuple[Sample, Sample]]) -> list[str]:
    """Return the globals and class attributes that the code reads, and that the second call of some pair changes.

    The two calls have the same sizes, so a cache that the sizes settle stays as it is.
    """
    names = names_read(suite)
    places = [(table, name) for table in _outer_tables(suite, names) for name in sorted(names & table.keys())]
    assigned = _names_assigned(suite)
    places = [(table, name) for table, name in places if name in assigned or _is_mutable(table[name])]

    def after(sample: Sample) -> list[list[Any]]:
        suite.reference.run(sample)
        return [[_frozen(leaf) for leaf in leaves_of(table.get(name))] for table, name in places]

    for first, second in pairs if places else ():
        states = zip(places, after(first), after(second))
        if changed := [name for (_, name), before, now in states if not same_contents(before, now)]:
            return list(dict.fromkeys(changed))
    return []


def _names_assigned(suite: Suite) -> set[str]:
    nodes = [node for function in executed_functions(suite, PatchSet()).values() for node in ast.walk(function)]
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return stored.union(*(node.names for node in nodes if isinstance(node, ast.Global)))


def _is_mutable(value: Any) -> bool:
    is_code = isinstance(value, ModuleType) or (callable(value) and not isinstance(value, nn.Module))
    return not is_code and not isinstance(value, int | float | str | property | None)


def _outer_tables(suite: Suite, names: set[str]) -> list[Mapping[str, Any]]:
    """Return the namespaces of the model's files, of its classes, and of the classes and modules that it names."""
    owners = {type(part) for part in suite.reference.pristine.modules()}
    named = [table[name] for table in suite.globals.values() for name in names & table.keys()]
    classes = {base for each in (*owners, *named) if isinstance(each, type) for base in each.__mro__}
    modules = {each for each in named if isinstance(each, ModuleType)}
    own = [each for each in classes if not each.__module__.startswith(("torch", "builtins"))]
    plain = [each for each in modules if each.__name__.partition(".")[0] not in ("torch", "numpy", "sys", "os")]
    return [*suite.globals.values(), *map(vars, own), *map(vars, plain)]


def _frozen(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) and not isinstance(leaf, nn.Parameter) else leaf
