"""Finds tests of a type that a traced number or tensor answers otherwise."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args

import numpy
import torch

from autofix.analysis.item_flow import ListFlow
from autofix.analysis.names import bound, parameters, read
from autofix.analysis.purity import Resolve, resolver
from autofix.diagnose.frozen import deciding
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.observe.facts import Facts, Value, facts_of, record
from autofix.observe.probes import executed_functions
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet

_SYMBOLS: dict[type, type] = {int: torch.SymInt, float: torch.SymFloat}


class _TypeTest(NamedTuple):
    test: ast.expr
    subject: ast.expr
    is_of_flag: bool = False
    passes_it_on: bool = False
    """Whether the code that the test chooses gets the subject from it, as in `match` and `singledispatch`."""
    is_sure: bool = True
    """Whether the source shows that a traced number fails it."""


def typed_values(suite: Suite, patches: PatchSet, is_strict: bool) -> Iterator[Obstacle]:
    """Yield each test of the type of a traced number or flag, as `is True` is. Export has a symbol.

    A test of a size counts only if it leads to other arithmetic, and not under Dynamo, where a size is an `int`.
    """
    functions, message = executed_functions(suite, patches), "under export this value is no Python number"
    scopes = {key: vars(builtins) | suite.globals.get(key.path, {}) for key in functions}
    tests = {key: found for key, each in functions.items() if (found := [*_tests_for_numbers(each, scopes[key])])}
    seen = record(suite, patches, {key: [x.subject for x in found] for key, found in tests.items()}) if tests else {}
    tried: dict[FunctionId, list[ast.expr]] = defaultdict(list)
    flow = ListFlow(tuple(functions.values()) if tests else ())
    for key, found in tests.items():
        for test, subject, is_of_flag, passes_it_on, is_sure in found:
            is_measured = is_of_flag and _may_be_measured(functions[key], subject)
            facts = facts_of(suite, patches, key) if is_measured else Facts(suite, patches, key, seen)
            if not any(value.type is bool if is_of_flag else value.is_number for value in facts.values(subject)):
                continue
            is_size = not is_of_flag and not is_strict and facts.varies(subject, _number_in)
            is_traced = not facts.is_static(subject) if is_measured else facts.follows_data(subject)
            is_traced = is_traced and (is_measured or _reads_values(functions))
            is_traced = is_traced or flow.reaches(functions[key], subject)
            if (is_traced and is_sure) or (is_size and passes_it_on):
                yield Obstacle(Kind.MISMATCH, message, (frame_of(key, test),))
            elif is_size or (is_traced and not is_strict):
                tried[key].append(subject)
    for frame in deciding(suite, patches, tried, _as_symbol):
        yield Obstacle(Kind.MISMATCH, message, (frame,))


def _reads_values(functions: Mapping[FunctionId, ast.FunctionDef]) -> bool:
    nodes = (node for each in functions.values() for node in ast.walk(each))
    return any(isinstance(node, ast.Attribute) and node.attr in ("item", "tolist") for node in nodes)


def _number_in(value: Value) -> Any:
    return value.plain if value.type in _SYMBOLS else None


def _as_symbol(_: ast.AST, value: Any) -> Any:
    """Return an object that has a traced number's class, and is good for nothing else."""
    return object.__new__(_SYMBOLS[type(value)]) if type(value) in _SYMBOLS else value


class FakeTensor(torch.Tensor):
    """Stands for the class that tensors have under export."""


def typed_tensors(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each `type(x)` of a tensor that leads to other arithmetic if it gives a subclass, as under export."""
    nodes = {key: found for key, each in executed_functions(suite, patches).items() if (found := [*_classes_in(each)])}

    def exported(_: ast.AST, kind: Any) -> Any:
        return FakeTensor if kind is torch.Tensor or kind is torch.nn.Parameter else kind

    for frame in deciding(suite, patches, nodes, exported):
        yield Obstacle(Kind.MISMATCH, "under export a tensor has another class", (frame,))


def _classes_in(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what asks for the exact class of a value other than `self`, apart from messages."""
    match node:
        case ast.Raise():
            return
        case ast.Call(ast.Name("type"), [subject]) | ast.Attribute(subject, "__class__", ast.Load()):
            yield from [node] * (ast.unparse(subject) != "self")
    for child in ast.iter_child_nodes(node):
        yield from _classes_in(child)


def _may_be_measured(function: ast.FunctionDef, flag: ast.expr) -> bool:
    """Tell whether the function may compute the flag from a tensor. Observing every `is True` would cost runs."""
    assignments = [each for each in ast.walk(function) if isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    sources: list[ast.AST] = [flag]
    for source in sources:
        sources += [each for each in assignments if each not in sources and set(bound(each)) & set(read(source))]
    return any(re.search(r"\b(shape|size|numel|len|item|tolist|bool)\b", ast.unparse(each)) for each in sources)


def _tests_for_numbers(function: ast.FunctionDef, scope: dict[str, Any]) -> Iterator[_TypeTest]:
    """Yield each test that only a plain number may pass. `scope` holds the globals."""
    resolve = resolver(scope | dict.fromkeys([*parameters(function), *bound(function.body)]))
    for call in (each for each in _classes_in(function) if isinstance(each, ast.Call)):
        yield _TypeTest(call, call.args[0], is_sure=False)
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Name("isinstance"), [subject, ast.Name() | ast.Attribute() as x]) if resolve(x) is None:
                yield _TypeTest(node, subject, is_sure=False)
            case ast.Call(ast.Name("hasattr"), [subject, ast.Constant(str(name))]):
                if any(hasattr(plain, name) != hasattr(symbol, name) for plain, symbol in _SYMBOLS.items()):
                    yield _TypeTest(node, subject, is_sure=False)
            case ast.Call(ast.Name("isinstance"), [subject, kinds]) | ast.Compare(
                ast.Call(ast.Name("type"), [subject]) | ast.Attribute(subject, "__class__"), _, [kinds]
            ):
                yield from _test_for(_class_names([kinds], resolve), _TypeTest(node, subject))
            case ast.Compare(subject, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
                yield _TypeTest(node, subject, is_of_flag=True)
            case ast.Match(subject, cases):
                patterns = [part for each in cases for part in ast.walk(each.pattern)]
                if any(isinstance(each, ast.MatchSingleton) and each.value is not None for each in patterns):
                    yield _TypeTest(subject, subject, is_of_flag=True)
                names = _class_names([each.cls for each in patterns if isinstance(each, ast.MatchClass)], resolve)
                for part in getattr(subject, "elts", [subject]):
                    yield from _test_for(names, _TypeTest(subject, part, passes_it_on=True))
            case ast.Call(callee, [subject]) if resolve(callee) is numpy.isscalar:
                yield _TypeTest(node, subject)
            case ast.Call(callee, [subject, *_]) if not isinstance(subject, ast.Starred):
                names = {kind.__name__ for kind in _dispatched_on(callee, scope)}
                yield from _test_for(names, _TypeTest(node, subject, passes_it_on=True))


def _test_for(names: set[str], test: _TypeTest) -> Iterator[_TypeTest]:
    """Yield the test if these classes take a plain number or flag, and not a traced one."""
    if names & {"int", "float", "Number", "Integral", "Rational", "Real"} and not names & {"SymInt", "SymFloat"}:
        yield test
    elif "bool" in names and "SymBool" not in names:
        yield test._replace(is_of_flag=True)


def _class_names(code: list[ast.expr], resolve: Resolve) -> set[str]:
    """Return the words of the code, and the names of the classes in a global tuple or union that it reads."""
    found = [resolve(node) for each in code for node in ast.walk(each) if isinstance(node, ast.expr)]
    kinds = (kind for each in found for kind in (each if isinstance(each, tuple) else get_args(each) or [each]))
    words = {word for each in code for word in re.findall(r"\w+", ast.unparse(each))}
    return words | {kind.__name__ for kind in kinds if isinstance(kind, type)}


def _dispatched_on(callee: ast.expr, scope: dict[str, Any]) -> Iterator[type]:
    """Yield the classes among which a `singledispatch` function, or such a method of a class in the file, chooses."""
    found = [resolver(scope)(callee)]
    if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) == "self":
        classes = (each for each in scope.values() if issubclass(type(each), type))
        members = (vars(base).get(callee.attr) for each in classes for base in each.__mro__)
        found = [each.dispatcher for each in members if type(each) is functools.singledispatchmethod]
    for function in (each for each in found if inspect.isfunction(each) and hasattr(each, "dispatch")):
        yield from getattr(function, "registry", ())
