"""Copies a module's closures, weak references and builtin methods, which `deepcopy` leaves tied to the original."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from autofix.rebuild.state import reachable

_WEAK: dict[type, Any] = {weakref.ref: weakref.ref, **dict.fromkeys(weakref.ProxyTypes, weakref.proxy)}
_UNCOPIED = (*_WEAK, BuiltinMethodType)


def held_functions(held: Sequence[Any]) -> list[FunctionType]:
    """Return the functions in these containers and partials, and those that they close over."""
    values = [x for each in held if isinstance(each, dict) for x in each.values()]
    values += [x for each in held if isinstance(each, list | tuple) for x in each]
    values += [each.func for each in held if isinstance(each, functools.partial)]
    found = list(dict.fromkeys(each for each in values if isinstance(each, FunctionType)))
    for function in found:
        inner = dict.fromkeys(each for each in captured(function) if isinstance(each, FunctionType))
        found += [each for each in inner if each not in found]
    return found


def captured(function: FunctionType) -> Iterator[Any]:
    """Yield its defaults and the variables of its closure."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        yield from contents_of(cell)


def contents_of(cell: CellType) -> list[Any]:
    with contextlib.suppress(ValueError):  # the variable is not bound
        return [cell.cell_contents]
    return []


def _referent(weak: Any) -> Any:
    return weak() if type(weak) is weakref.ref else weak.__repr__.__self__


class TiedCopy:
    """A deep copy in which whatever referred to a part of the original refers to the copy of that part."""

    def __init__(self, held: Sequence[Any], memo: dict[int, Any]) -> None:
        """`held` is the original, and then all that it holds."""
        self._held, self._memo = held, memo
        self._own = {id(x) for x in held if memo.get(id(x)) is not x and not isinstance(x, tuple | Enum)}

    def _is_own(self, value: Any) -> bool:
        if type(value) in _WEAK:
            return id(_referent(value)) in self._own
        return id(value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value) in self._own

    def _moved(self, value: Any) -> Any:
        if not self._is_own(value):
            return value
        if type(value) in _WEAK:
            return _WEAK[type(value)](self._moved(_referent(value)))
        if isinstance(value, BuiltinMethodType):
            return getattr(self._moved(value.__self__), value.__name__)
        return copy.deepcopy(value, self._memo)

    def make(self) -> Any:
        functions, tied = held_functions(self._held), list[FunctionType]()
        while more := [x for x in functions if not self._is_own(x) and any(map(self._is_own, captured(x)))]:
            tied += more
            self._own.update(map(id, more))
        old = [cell for each in tied for cell in each.__closure__ or () if any(map(self._is_own, contents_of(cell)))]
        cells = {id(cell): CellType() for cell in old}
        for each in tied:
            closure = tuple(cells.get(id(cell), cell) for cell in each.__closure__ or ())
            twin = FunctionType(each.__code__, each.__globals__, closure=closure)
            self._memo[id(each)] = functools.update_wrapper(twin, each)
        references = [table[key] for table, key in self._references(self._held)]
        self._memo.update({id(each): each for each in references})
        result = copy.deepcopy(self._held[0], self._memo)
        for cell in old:
            cells[id(cell)].cell_contents = self._moved(cell.cell_contents)
        for each in tied:
            twin = self._memo[id(each)]
            twin.__defaults__ = each.__defaults__ and tuple(map(self._moved, each.__defaults__))
            twin.__kwdefaults__ = {name: self._moved(x) for name, x in (each.__kwdefaults__ or {}).items()} or None
            twin.__dict__ = {name: self._moved(x) for name, x in vars(each).items()}
        for table, key in self._references(reachable(result)) if references else ():
            if id(table) not in self._own:  # a `__deepcopy__` may hand on the original's
                table[key] = self._moved(table[key])
        return result

    def _references(self, held: Sequence[Any]) -> list[tuple[dict[Any, Any], Any]]:
        items = ((each, key, x) for each in held if isinstance(each, dict) for key, x in each.items())
        return [(table, key) for table, key, x in items if type(x) in _UNCOPIED and self._is_own(x)]
