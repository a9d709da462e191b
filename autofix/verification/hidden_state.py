"""Finds state that sequences of calls do not show: on branches that no input takes, and outside the module."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from autofix.analysis.names import bound, parameters, root_name
from autofix.analysis.purity import resolver
from autofix.analysis.reflection import may_read_by_name
from autofix.diagnose.outer_variables import outer_writes
from autofix.inputs.sample import Sample
from autofix.observe.attributes import FromValues, leaves_of, same_contents
from autofix.observe.facts import Facts, facts_of
from autofix.observe.probes import executed_functions
from autofix.rebuild.calls import CallGraph
from autofix.rebuild.closures import captured
from autofix.rebuild.state import reachable
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet

_GROWTH = ("append", "extend", "add", "update")


def unreached_uses(suite: Suite, patches: PatchSet) -> tuple[set[str], set[str]]:
    """Return the names of the attributes that are read, and of those written, only where no input's values led.

    A number read from a tensor counts as such a write too, since the inputs may all have given the same one.
    """
    read, written = set[str](), set[str]()
    for key, function in executed_functions(suite, PatchSet()).items():
        # Export stops at a test on values, so each function that holds one was edited.
        uses = list(_attribute_uses(function)) if key in patches.edited_functions() else []
        if uses and any(isinstance(node, ast.If | ast.IfExp | ast.While) for node in ast.walk(function)):
            facts = facts_of(suite, PatchSet(), key)
            for name, owner, is_write in uses:
                if not facts.reached(owner) and not _is_switched_off(function, owner, facts):
                    (written if is_write else read).add(name)
    return read, written | holders_of_read_numbers(suite)


def holders_of_read_numbers(suite: Suite) -> set[str]:
    """Return the names of the attributes that are given a number read from a tensor."""
    functions = executed_functions(suite, PatchSet()).items()
    targets = (each for key, function in functions for each in _given_read_numbers(suite, key, function))
    return {each.attr for each in targets if isinstance(each, ast.Attribute)}


def _given_read_numbers(suite: Suite, key: FunctionId, function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yield each attribute, outer variable or entry of one to which a function assigns a number read from a tensor."""
    nodes = list(ast.walk(function))
    callees = {getattr(n.func, "attr", getattr(n.func, "id", "")) for n in nodes if isinstance(n, ast.Call)}
    outer = set(outer_writes(function))
    for node in nodes if callees & {"item", "bool", "int", "float"} else ():
        match node:
            case ast.Assign([target], value) | ast.AugAssign(target, _, value) if (
                isinstance(target, ast.Attribute) or getattr(root_name(target), "id", "") in outer
            ):
                facts = facts_of(suite, PatchSet(), key)
                yield from [target] * (not facts.is_tensor(value) and facts.follows_data(value))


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
        for node in set(ast.walk(function)) - _grown(function):
            match node:
                case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                    names.add(name)
                case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
                    names.add(name)
    return names


def read_among(suite: Suite, attributes: set[str]) -> set[str]:
    """Return those of the attributes that the code reads, also by a name that it computes."""
    functions, found = executed_functions(suite, PatchSet()), attributes & names_read(suite)
    for name in attributes - found:
        homes = {key.path for key, each in functions.items() if any(x[0] == name for x in _attribute_uses(each))}
        if any(may_read_by_name(each, name, key.path in homes) for key, each in functions.items()):
            found.add(name)
    return found


def outside_state(suite: Suite, pairs: Sequence[tuple[Sample, Sample]]) -> list[str]:
    """Return the variables outside the module that the code reads, and that the second call of some pair changes.

    The two calls have the same sizes, so a cache that the sizes settle stays as it is. One that is computed from
    the inputs' values counts even if no call changes it.
    """
    names, assigned = names_read(suite), _names_assigned(suite)
    places = [(table, name) for table in outer_tables(suite, names) for name in sorted(names & table.keys())]
    places = [(table, name) for table, name in places if name in assigned or _is_mutable(table[name])]
    lasting = _lasting_locals(suite, names)

    def after(run: Callable[[Any], Any]) -> dict[tuple[Any, str], list[Any]]:
        found: dict[tuple[Any, str], Any] = {}

        def see(key: FunctionId, frame: FrameType) -> None:
            found.update({(key, name): frame.f_locals.get(name) for name in lasting.get(key, ())})

        run(CallGraph().recording(see) if lasting else contextlib.nullcontext())
        found |= {(id(table), name): table.get(name) for table, name in places}
        return {place: leaves_of(value) for place, value in found.items()}

    def left_by(sample: Sample) -> dict[tuple[Any, str], list[Any]]:
        found = after(functools.partial(suite.reference.run, sample))
        return {place: [*map(_frozen, leaves)] for place, leaves in found.items()}

    if not places and not lasting:
        return []
    for before, now in ((left_by(first), left_by(second)) for first, second in pairs):
        if changed := [place[1] for place in now if place in before and not same_contents(before[place], now[place])]:
            return list(dict.fromkeys(changed))
    # A running maximum may have risen so far that no input changes it any more.
    functions, watched = executed_functions(suite, PatchSet()), [name for _, name in left_by(pairs[0][0])]
    targets = (each for key, function in functions.items() for each in _given_read_numbers(suite, key, function))
    if numbers := [root.id for each in targets if (root := root_name(each)) and root.id in watched]:
        return list(dict.fromkeys(numbers))
    module, flow = suite.reference.copy(), FromValues()

    def followed(recording: Any) -> None:
        with recording:
            flow.run(module, suite.reference.example, suite.reference.device)

    return list(dict.fromkeys(name for (_, name), leaves in after(followed).items() if flow.reach(leaves)))


def shared_with_globals(suite: Suite, original: nn.Module) -> list[str]:
    """Return the globals that the code names, and that share something with the module which the code writes to.

    A copy of the module has its own, so it would not do what the original does.
    """
    held = reachable(original)
    ids = {id(each) for each in held}
    named, written = dict[str, Any](), set[int]()
    for key, function in executed_functions(suite, PatchSet()).items():
        nodes, own = list(ast.walk(function)), {*parameters(function), *bound(function.body)}
        table = {name: value for name, value in suite.globals.get(key.path, {}).items() if name not in own}
        named |= {each.id: table[each.id] for each in nodes if isinstance(each, ast.Name) and each.id in table}
        stores = (each for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
        written |= {id(resolver(table)(each)) for each in (*_grown(function), *(x.value for x in stores))}
        attributes = {each.attr for each in _grown(function) if isinstance(each, ast.Attribute)}
        written |= {id(each[name]) for each in held if type(each) is dict for name in attributes if name in each}
    shared = ids & written
    parts = {name: [*captured(x)] if isinstance(x, FunctionType) else [x] for name, x in named.items() if shared}
    return [name for name, values in parts.items() if shared.intersection(map(id, reachable(values)))]


def _lasting_locals(suite: Suite, names: set[str]) -> dict[FunctionId, list[str]]:
    """Return the `nonlocal` variables of functions that were made before the call, and the mutable defaults."""
    functions, found = executed_functions(suite, PatchSet()), {}
    for key, function in functions.items():
        given = function.args
        defaults = [*zip(given.args[::-1], given.defaults[::-1]), *zip(given.kwonlyargs, given.kw_defaults)]
        own = [each.arg for each, value in defaults if isinstance(value, ast.List | ast.Dict | ast.Set)]
        # If a caller may pass its own container, that one holds this call's values.
        own = [name for name in own if name in _filled(function) and not _is_passed(key, name, functions)]
        maker = key.qualname.rpartition(".<locals>")[0]
        if maker and FunctionId(key.path, maker) not in functions:
            own += [name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names]
            own += sorted(_filled(function) - {*parameters(function), *bound(function.body)})
        found[key] = [name for name in own if name in names]
    return {key: own for key, own in found.items() if own}


def _is_passed(key: FunctionId, name: str, functions: Mapping[FunctionId, ast.FunctionDef]) -> bool:
    function = functions[key]
    place = [each for each in parameters(function) if each != "self"].index(name)
    for call in (node for each in functions.values() for node in ast.walk(each) if isinstance(node, ast.Call)):
        is_own = ast.unparse(call.func).rpartition(".")[2] == function.name
        if any(each.arg == name for each in call.keywords) or (is_own and len(call.args) > place):
            return True
    return False


def _filled(function: ast.FunctionDef) -> set[str]:
    """Return the containers, by name, that the function adds to or stores in."""
    return {each.id for each in _grown(function) if isinstance(each, ast.Name)}


def _grown(function: ast.FunctionDef) -> set[ast.expr]:
    nodes = list(ast.walk(function))
    grown = {each.value for each in nodes if isinstance(each, ast.Attribute) and each.attr in _GROWTH}
    return grown | {each.value for each in nodes if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)}


def _names_assigned(suite: Suite) -> set[str]:
    nodes = [node for function in executed_functions(suite, PatchSet()).values() for node in ast.walk(function)]
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return stored.union(*(node.names for node in nodes if isinstance(node, ast.Global)))


def _is_mutable(value: Any) -> bool:
    is_code = isinstance(value, ModuleType) or (callable(value) and not isinstance(value, nn.Module))
    return not is_code and not isinstance(value, int | float | str | property | None)


def outer_tables(suite: Suite, names: set[str]) -> list[Mapping[str, Any]]:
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
