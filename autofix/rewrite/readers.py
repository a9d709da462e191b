"""The functions that some code may call, whether or not any input led there."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from autofix.analysis.effects import stored_into
from autofix.analysis.names import bound, parameters
from autofix.analysis.purity import definition
from autofix.observe.probes import executed_functions
from autofix.rewrite.site import Site, once_per_site
from autofix.rewrite.toolkit import FunctionId, function_of


class Callee(NamedTuple):
    node: ast.FunctionDef
    owner: type | None
    """The class that it is a method of."""
    key: FunctionId


class Reach:
    """Follows names, so `x.run` may be any `run` that the model's modules, their objects or a variable have."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._classes, self._members = _classes_and_members(site)
        self._seen: set[ast.AST] = set()
        self.ends: list[Any] = []
        """The layers and the library functions that were met so far."""

    def of(self, code: Iterable[ast.AST], names: Mapping[str, Any]) -> Iterator[Callee]:
        """Yield each function that the code may lead to, unless it came before. `names` are the code's globals."""
        return self.of_nodes([node for each in code for node in ast.walk(each)], names)

    def of_nodes(self, nodes: Collection[ast.AST], names: Mapping[str, Any]) -> Iterator[Callee]:
        """The same for nodes without their parts."""
        passed = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            yield from self.of_node(node, names, node in passed)

    def of_node(self, node: ast.AST, names: Mapping[str, Any], is_passed: bool) -> Iterator[Callee]:
        """The same for one node without its parts. A module `is_passed` if the code only takes an attribute of it."""
        for owner, value in self._meanings(node, names, is_passed):
            yield from self._of_value(value, owner)

    def _meanings(self, node: ast.AST, names: Mapping[str, Any], is_passed: bool) -> Iterator[tuple[Any, Any]]:
        values: list[Any] = []
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)):  # the second as `getattr` takes it
                yield from ((each, vars(each)[name]) for each in self._classes if name in vars(each))
                holder = names.get(ast.unparse(node.value)) if isinstance(node, ast.Attribute) else None
                tables = holder.__mro__ if inspect.isclass(holder) else [holder] if inspect.ismodule(holder) else []
                values = [*self._members.get(name, ()), *(vars(each).get(name) for each in tables)]
            case ast.Name(name):
                values = [names.get(name)]
            case ast.Call(ast.Name() as function):  # a variable that holds a module or a method
                values = [value.plain for value in self._site.facts.values(function)]
        for value in values:
            is_container = isinstance(value, torch.nn.ModuleList | torch.nn.ModuleDict)
            if is_container or not (is_passed and isinstance(value, torch.nn.Module)):
                yield None, value

    def _of_value(self, value: Any, owner: type | None) -> Iterator[Callee]:
        if type(value) in (list, tuple, dict):
            for item in filter(callable, value.values() if isinstance(value, dict) else value):
                yield from self._of_value(item, None)
        if isinstance(value, torch.nn.Module):
            for part in value.modules():
                self.ends.append(part)
                hooks = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
                methods = ((each, type(part)) for each in (part.forward, type(part).__call__))
                for each, kind in (*methods, *((hook, None) for hook in hooks)):
                    yield from self._of_value(each, kind)
            return
        value = value.func if isinstance(value, functools.partial) else value
        value = value.fget if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value) else value
        if not (inspect.isfunction(value) or inspect.iscode(value)) or definition(value) is None:
            self.ends += [value] if inspect.isroutine(value) else []
            return
        function = value if inspect.iscode(value) else inspect.unwrap(value)
        key = function_of(getattr(function, "__code__", function))
        node = self._site.patches.source(key.path).functions.get(key) if key else None
        if key and node is not None and node not in self._seen:
            self._seen.add(node)
            yield Callee(node, owner, key)
            yield from self.of(node.body, getattr(function, "__globals__", self._site.globals))


@once_per_site
def _classes_and_members(site: Site) -> tuple[list[type], dict[str, list[Any]]]:
    """Return the classes of the modules, their attributes and the variables, and the attributes' values by name."""
    parts = list(site.suite.reference.pristine.modules())
    held = (value for part in parts for value in vars(part).values())
    local = (value.type for name in site.everywhere(ast.Name) for value in site.facts.values(name)[:1])
    classes = {base: None for each in (*map(type, (*parts, *held)), *local) for base in each.__mro__}
    members: dict[str, list[Any]] = {}
    for part in parts:
        for name, value in (*part.named_children(), *vars(part).items()):
            members.setdefault(name, []).append(value)
    return list(classes), members


@once_per_site
def functions_in_use(site: Site) -> list[ast.FunctionDef]:
    """Return the functions that ran, and all that they may call."""
    reach, found = Reach(site), []
    for key in site.suite.calls.executed:
        if function := site.patches.source(key.path).functions.get(key):
            callees = reach.of(function.body, site.suite.globals.get(key.path, {}))
            found += [function, *(each.node for each in callees)]
    return list(dict.fromkeys(found))


def left_behind(
    site: Site, callees: Collection[ast.FunctionDef], is_given_containers: bool, carried: Collection[str] = ()
) -> str:
    """Return an attribute or container that these functions change and later code reads, or nothing.

    That code, which may be their own next call, can tell how often they ran, and on what.
    `carried` are attributes for which a fix passes variables.
    """
    changed = [(each, place) for each in callees for place in stored_into(each) if _last_name(place) not in carried]
    others = [each for each in functions_in_use(site) if each not in callees] if changed else []
    nodes = (node for each in others for node in ast.walk(each) if isinstance(node, ast.Name | ast.Attribute))
    read = {_last_name(node) for node in nodes if isinstance(node.ctx, ast.Load)}
    for function, place in changed:
        name, signature = _last_name(place), function.args
        if isinstance(place, ast.Name) and name in parameters(function):
            is_seen = is_given_containers and name not in (x.arg for x in (signature.vararg, signature.kwarg) if x)
        else:
            is_seen = name in read and (isinstance(place, ast.Attribute) or name not in bound(function.body))
        is_seen = is_seen or (isinstance(place, ast.Attribute) and _is_read_next_time(site, name, callees, others))
        if is_seen and (name in site.suite.state_attributes or not _settles_itself(site, function, place, others)):
            return ast.unparse(place)
    return ""


def _is_read_next_time(
    site: Site, name: str, callees: Collection[ast.FunctionDef], others: list[ast.FunctionDef]
) -> bool:
    """Tell whether the functions read back an attribute that may be more than a cache.

    It may if the model has state, if other code sets it too, or if a call reads what the last one left.
    """
    if not any(_is_loaded(x) for each in callees for x in mentions(each, name)):
        return False
    if site.suite.state_attributes or any(name == _last_name(x) for each in others for x in stored_into(each)):
        return True
    return any(_reads_last_value(each, name) for each in callees)


def _reads_last_value(function: ast.FunctionDef, name: str) -> bool:
    """Tell whether a store builds on the attribute, or replaces it after a read and with no test, as no cache does."""
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(target) if any(mentions(target, name)):
                return True
            case ast.Assign([target], value) if any(mentions(target, name)):
                earlier = function.body[: function.body.index(node)] if node in function.body else []
                if any(x for each in (value, *earlier) for x in mentions(each, name) if _is_loaded(x)):
                    return True
    return False


def _is_loaded(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _settles_itself(
    site: Site, function: ast.FunctionDef, place: ast.Name | ast.Attribute, others: list[ast.FunctionDef]
) -> bool:
    """Tell whether a method without arguments, which has run, is the attribute's only writer.

    It then either changes nothing, as one that fills in a default does, or the attribute is found as state.
    """
    is_own = isinstance(place, ast.Attribute) and [ast.unparse(place.value)] == parameters(function)
    has_run = function in executed_functions(site.suite, site.patches).values()
    written = (each for other in others for each in stored_into(other))
    return is_own and has_run and _last_name(place) not in map(_last_name, written)


def _last_name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


def mentions(code: ast.AST, attribute: str) -> Iterator[ast.Attribute | ast.Constant]:
    """Yield each use of an attribute of that name, and each string by which `getattr` could take it."""
    for node in ast.walk(code):
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)) if name == attribute:
                yield node
