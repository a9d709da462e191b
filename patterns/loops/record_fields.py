"""Tells which fields an item of a list has, and that they stay as they were when it was appended."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

from autofix.analysis.names import assigned_values, bound, loads, own_nodes, parameters, same
from autofix.analysis.purity import around_forward, definition
from autofix.rewrite.site import Site

Fields = dict[object, ast.expr]
_MOST_FIELDS = 16
_PLAIN = ("builtins", "torch.")
"""The modules whose decorators leave a result as it is."""


@dataclasses.dataclass(frozen=True)
class Record:
    keys: tuple[object, ...]
    is_tuple: bool = False
    attributes: tuple[str, ...] = ()
    """The name of each field, if they are read as attributes."""
    is_certain: bool = True
    """Whether the code shows these keys. Otherwise another setting may give more or fewer."""

    def field_of(self, reader: ast.AST) -> object | None:
        """Return the key of the field that this subscript or attribute reads."""
        match reader:
            case ast.Attribute(_, name, ast.Load()) if name in self.attributes:
                return self.keys[self.attributes.index(name)]
            case ast.Subscript(_, ast.Constant(key), ast.Load()) if self.is_tuple or not self.attributes:
                return key if key in self.keys else None
            case ast.Subscript(_, ast.UnaryOp(ast.USub(), ast.Constant(int(back))), ast.Load()) if self.is_tuple:
                return self.keys[-back] if self.is_certain and 0 < back <= len(self.keys) else None
        return None

    def reading(self, variable: str, key: object) -> str:
        return f"{variable}.{self.attributes[self.keys.index(key)]}" if self.attributes else f"{variable}[{key!r}]"


def table_fields(site: Site, node: ast.expr) -> Fields:
    """The values by key or position, if the code of a new dict, tuple or list shows them."""
    match node:
        case ast.List(parts):
            return spelled_fields(ast.Tuple(parts), site.facts.resolve)
        case ast.DictComp(key, value, [ast.comprehension(target, keys, [])]) if same(key, target):
            return dict.fromkeys(constants_in(site, keys), value)
        case ast.ListComp(value, [ast.comprehension(_, places, [])]):
            return dict.fromkeys(range(len(constants_in(site, places))), value)
    return spelled_fields(node, site.facts.resolve)


def constants_in(site: Site, node: ast.expr) -> Sequence[object]:
    """Return the items of a sequence that is written with constants alone, or else none."""
    match node:
        case ast.Tuple(parts) | ast.List(parts) if all(isinstance(each, ast.Constant) for each in parts):
            return [*map(ast.literal_eval, parts)]
        case ast.Call(_, [ast.Constant(int(count))], []) if site.calls(node, range) and count <= _MOST_FIELDS:
            return range(count)
    return ()


def spelled_fields(node: ast.expr | None, resolve: Callable[[ast.expr], Any]) -> Fields:
    """The values by position or key, if the expression spells out a tuple or a dict."""
    match node:
        case ast.Tuple(parts) if not any(isinstance(part, ast.Starred) for part in parts):
            return dict(enumerate(parts))
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {ast.literal_eval(key): value for key, value in zip(keys, values) if key}
        case ast.Call(callee, [], keywords) if resolve(callee) is dict and all(each.arg for each in keywords):
            return {each.arg: each.value for each in keywords}
    return {}


def record_of(site: Site, item: ast.expr) -> Record | None:
    """Return what the item is, if no field of it can be replaced later."""
    made = _last_value(site, item) if isinstance(item, ast.Name) else item
    record = made and (_made_by(made, site.facts.resolve) or _returned_by(site, made))
    if record and (record.is_tuple or not isinstance(item, ast.Name) or _stays_as_it_is(site, item)):
        return record
    kinds = {(each.type, each.length) for each in site.facts.values(item)}
    if len(kinds) != 1 or not issubclass((kind := kinds.pop())[0], tuple) or not kind[1]:
        return None
    return Record((*range(kind[1]),), True, _field_names(kind[0]), is_certain=False)


def _last_value(site: Site, use: ast.Name) -> ast.expr | None:
    """Return what an earlier statement of the same block has given the variable."""
    siblings = site.siblings(statement := site.statement_of(use))
    match next((each for each in siblings[: siblings.index(statement)][::-1] if use.id in bound(each)), None):
        case ast.Assign([ast.Name()], value) | ast.AnnAssign(ast.Name(), _, ast.expr() as value):
            is_shared = any(use.id in each.names for each in ast.walk(site.function) if isinstance(each, ast.Nonlocal))
            return None if is_shared else value
    return None


def _field_names(kind: type) -> tuple[str, ...]:
    """Return the attributes of a named tuple or a dataclass, unless code of its own may stand between."""
    if issubclass(kind, tuple):
        is_plain = isinstance(kind.__getitem__, type(tuple.__getitem__))
        return tuple(getattr(kind, "__match_args__", ())) if is_plain else ()
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__post_init__") or kind.__mro__[1:] != (object,):
        return ()
    names = tuple(each.name for each in dataclasses.fields(kind) if each.init)
    has_hooks = any(name in vars(kind) for name in ("__getattribute__", "__new__"))
    return () if has_hooks or any(isinstance(vars(kind).get(name), property) for name in names) else names


def _made_by(node: ast.expr, resolve: Callable[[ast.expr], Any]) -> Record | None:
    """Return the record that a display or a constructor makes."""
    if fields := spelled_fields(node, resolve):
        return Record((*fields,), isinstance(node, ast.Tuple))
    if isinstance(node, ast.Call) and inspect.isclass(kind := resolve(node.func)) and (names := _field_names(kind)):
        return Record((*range(len(names)),), True, names) if issubclass(kind, tuple) else Record(names, False, names)
    return None


def _returned_by(site: Site, call: ast.expr) -> Record | None:
    """Return the record that every `return` of the called function makes."""
    found = definition(callee := site.facts.resolve(call.func)) if isinstance(call, ast.Call) else None
    if not found or around_forward(callee) or len({each.type for each in site.facts.values(call)}) != 1:
        return None
    function, resolve = found
    decorators = (resolve(getattr(each, "func", each)) for each in function.decorator_list)
    if not all(str(getattr(each, "__module__", "")).startswith(_PLAIN) for each in decorators):
        return None
    values: list[ast.expr | None] = []
    for value in (each.value for each in own_nodes(function.body) if isinstance(each, ast.Return)):
        name = value.id if isinstance(value, ast.Name) and value.id not in parameters(function) else ""
        stores = [each for each in ast.walk(function) if isinstance(each, ast.Name) and bound(each) == [name]]
        is_plain = len(stores) == 1 and _is_only_read(function, name, lambda _, x: isinstance(x, ast.Return))
        is_plain = is_plain and any(stores == getattr(each, "targets", []) for each in own_nodes(function.body))
        values += assigned_values(function.body, name) if is_plain else [value]
    records = {_made_by(each, resolve) if each else None for each in values}
    is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(function.body))
    record = records.pop() if len(records) == 1 and not is_generator else None
    # Another instance may be built with a layer of another class.
    return record and dataclasses.replace(record, is_certain=not isinstance(callee, torch.nn.Module))


def _is_only_read(function: ast.FunctionDef, name: str, passes: Callable[[ast.Name, ast.AST], bool]) -> bool:
    """Tell whether each use of the variable reads a field, or `passes` with the node around it."""
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}

    def reads_field(use: ast.Name) -> bool:
        match parent := parents[use]:
            case ast.Attribute(_, method, ast.Load()) if hasattr(dict, method) or method.startswith("__"):
                return method in ("get", "items", "keys", "values")
            case ast.Subscript(owner, _, ast.Load()) | ast.Attribute(owner, _, ast.Load()):
                return owner is use and getattr(parents[parent], "func", None) is not parent
        return False

    return all(reads_field(use) or passes(use, parents[use]) for use in loads(function.body) if use.id == name)


def _stays_as_it_is(site: Site, item: ast.Name) -> bool:
    """Tell whether the variable goes only to the list, to the caller, and to functions that read its fields."""

    def passes(use: ast.Name, parent: ast.AST) -> bool:
        if use is item or isinstance(site.statement_of(use), ast.Return) and isinstance(parent, ast.Return | ast.Tuple):
            return True
        if not isinstance(parent, ast.Call) or any(isinstance(each, ast.Starred) for each in parent.args):
            return False
        found = definition(callee := site.facts.resolve(parent.func))
        if not found or not site.facts.values(parent.func) or found[0].decorator_list or around_forward(callee):
            return False
        is_bound = isinstance(callee, torch.nn.Module) or site.facts.is_a(parent.func, MethodType)
        names = [each.arg for each in (*found[0].args.posonlyargs, *found[0].args.args)][is_bound:]
        name = dict(zip(parent.args, names)).get(use)
        return name is not None and _is_only_read(found[0], name, lambda *_: False)

    return _is_only_read(site.function, item.id, passes)
