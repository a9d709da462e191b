"""Follows the number that `item()` gives into other functions: as an argument, an attribute or a container's entry."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from autofix.analysis.names import argument, bound, paired, parameters, root_name

_KEEPING = ("int", "float", "bool", "min", "max", "abs", "round")
_PASSING = ("list", "tuple", "sorted", "reversed", "zip", "enumerate", "iter", "next", "sum")


class ItemFlow:
    """Goes by names, so a field stands for every attribute and key that is so called."""

    def __init__(self, functions: tuple[ast.FunctionDef, ...]) -> None:
        self.fields, self._functions = set[str](), functions
        self._variables = {function: set[str]() for function in functions}
        self.arguments = {function: set[str]() for function in functions}
        """For each function, the parameters that get such a number."""
        stores = {function: self._stores(function) for function in functions}
        is_growing = any(self._is_read(value, set()) for each in stores.values() for _, value in each)
        while is_growing:
            before = self._count()
            for function in functions:
                self._follow(function, stores[function])
            is_growing = self._count() > before

    def _count(self) -> int:
        return sum(map(len, (self.fields, *self._variables.values())))

    def _stores(self, function: ast.FunctionDef) -> list[tuple[ast.AST, ast.expr]]:
        return _stores(function)

    def _follow(self, function: ast.FunctionDef, stores: list[tuple[ast.AST, ast.expr]]) -> None:
        for place, value in stores:
            if not self._is_read(value, self._variables[function]):
                continue
            if isinstance(place, ast.Name):
                self._variables[function].add(place.id)
            elif isinstance(place, ast.Call):
                for callee, name in self._receivers(function, place, value):
                    self.arguments[callee].add(name)
                    self._variables[callee].add(name)
            elif field := field_of(place):
                self.fields.add(field)

    def _is_read(self, value: ast.AST, variables: set[str]) -> bool:
        match value:
            case ast.Call(ast.Attribute(_, name)):
                return name == "item"
            case ast.Call(ast.Name(name), operands):
                return name in _KEEPING and any(self._is_read(each, variables) for each in operands)
            case ast.Name(name):
                return name in variables
            case ast.BinOp() | ast.UnaryOp() | ast.IfExp() | ast.Compare():
                return any(self._is_read(each, variables) for each in ast.iter_child_nodes(value))
        return isinstance(value, ast.Attribute | ast.Subscript) and field_of(value) in self.fields

    def _receivers(
        self, caller: ast.FunctionDef, call: ast.Call, given: ast.expr
    ) -> Iterator[tuple[ast.FunctionDef, str]]:
        """Yield each function that the call may run, with its parameter for that argument."""
        name, root = ast.unparse(call.func).rpartition(".")[2], root_name(call.func)
        callees = [each for each in self._functions if each.name == name]
        if not callees and root and root.id in (*parameters(caller), *bound(caller.body)):
            is_layer = not isinstance(call.func, ast.Attribute) or root.id == "self"
            callees = [each for each in self._functions if is_layer and each.name == "forward" and each is not caller]
        for callee in callees:
            names = [each for each in parameters(callee) if each not in ("self", "cls")]
            yield from ((callee, each) for place, each in enumerate(names) if argument(call, place, each) is given)


class ListFlow(ItemFlow):
    """Also follows lists, tuples and results. One such number in a list stands for all of its items."""

    def reaches(self, function: ast.FunctionDef, value: ast.expr) -> bool:
        return self._is_read(value, self._variables[function])

    def _stores(self, function: ast.FunctionDef) -> list[tuple[ast.AST, ast.expr]]:
        found = [*_stores(function)]
        for node in ast.walk(function):
            match node:
                case ast.For(target, items) | ast.comprehension(target, items) | ast.NamedExpr(target, items):
                    found.append((target, items))
                case ast.Call(ast.Attribute(owner, "append" | "extend" | "insert"), [*_, item]):
                    found.append((owner, item))
                case ast.Return(ast.expr() as result) | ast.Yield(ast.expr() as result):
                    found.append((ast.Constant(f"{function.name}()"), result))
        return [(part, value) for place, value in found for part in _parts(place)]

    def _is_read(self, value: ast.AST, variables: set[str]) -> bool:
        inner: list[ast.expr] = []
        match value:
            case ast.Call(ast.Attribute(_, "tolist")):
                return True
            case ast.List(items) | ast.Tuple(items) | ast.BoolOp(_, items):
                inner = items
            case ast.Call(ast.Name(name), items) if name in _PASSING:
                inner = items
            case ast.Starred(item) | ast.Subscript(item) | ast.ListComp(item) | ast.GeneratorExp(item):
                inner = [item]
            case ast.Call(ast.Attribute(item, "pop" | "copy")):
                inner = [item]
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if f"{name}()" in self.fields:
                return True
        return any(self._is_read(each, variables) for each in inner) or super()._is_read(value, variables)


item_flow = functools.lru_cache(maxsize=16)(ItemFlow)


def _parts(place: ast.AST) -> list[ast.AST]:
    """Return the targets of an unpacking, and the list for one of its entries."""
    match place:
        case ast.Tuple(targets) | ast.List(targets):
            return [part for each in targets for part in _parts(each)]
        case ast.Starred(inner) | ast.Subscript(inner) if not field_of(place):
            return _parts(inner)
    return [place]


def field_of(place: ast.AST) -> str:
    match place:
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))) | ast.Constant(str(name)):
            return name
    return ""


@functools.lru_cache(maxsize=1024)
def _stores(function: ast.FunctionDef) -> list[tuple[ast.AST, ast.expr]]:
    """Return each value with the target, key or call that takes it."""
    found: list[tuple[ast.AST, ast.expr]] = []
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets, value):
                found += [pair for each in targets for pair in paired(each, value)]
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                found.append((target, value))
            case ast.Dict(keys, values):
                found += [(key, value) for key, value in zip(keys, values) if key]
            case ast.Call(callee, operands, keywords):
                found += [(node, each) for each in (*operands, *(each.value for each in keywords))]
                if isinstance(callee, ast.Name) and (callee.id == "dict" or callee.id[0].isupper()):
                    found += [(ast.Constant(each.arg), each.value) for each in keywords]
    return found
