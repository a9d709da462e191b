"""Finds control flow that export drops without a guard: tests such as `n > 1` or of a type, and lookups by text."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, get_args

import numpy
import torch

from autofix.analysis.names import bound, parameters, read
from autofix.analysis.purity import Resolve, resolver
from autofix.diagnose.divergence import Branches, tests_in
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.facts import Facts, Value, facts_of, record
from autofix.observe.operations import Arithmetic
from autofix.observe.probes import executed_functions, forced, probed, probed_module
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, frame_of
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


def frozen_tests(suite: Suite, patches: PatchSet, refused: Container[Sample]) -> Iterator[Obstacle]:
    """Yield each test that a size of 1 settles the other way, unless both branches do the same arithmetic.

    That the results agreed on the inputs drawn is not enough, since the branches may differ on other values.
    """
    by_ones: dict[frozenset[str], list[Sample]] = defaultdict(list)
    for case in sorted(suite.cases, key=lambda case: (bool(case.sample.traits), case.sample.elements())):
        if case.sample not in refused:
            by_ones[suite.shapes.ones_of(case.sample)].append(case.sample)
    usual = [suite.reference.example, *by_ones.pop(frozenset(), [])[: suite.reference.budget.scaled(16, 0)]]
    branches = Branches(suite, patches, executed_functions(suite, patches) if by_ones else {})
    others = [by_ones[ones][0] for ones in sorted(by_ones, key=len)[: suite.reference.budget.scaled(8, 2)]]
    for test, _ in dropped_branches(suite, patches, branches, usual, others):
        message = "export takes a dynamic size to exceed 1, and silently keeps only one branch of this test"
        yield Obstacle(Kind.MISMATCH, message, (branches.frame(test),))


def dropped_branches(
    suite: Suite, patches: PatchSet, branches: Branches, usual: list[Sample], others: list[Sample]
) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each test that has one outcome on the usual inputs, and leads to other arithmetic on one of the others.

    With it comes whether the branch that export keeps raises there.
    """
    if not branches:
        return
    kept = {test: True in seen for test, seen in branches.outcomes(usual, as_if_exporting).items() if len(seen) == 1}
    for sample in others:
        for test, seen in branches.outcomes([sample], as_if_exporting).items():
            if test in kept and seen != {kept[test]}:
                frozen = forced(suite, patches, branches.outer(test), test, kept.pop(test))
                (own, _), (forced_seen, raises) = (_arithmetic(each, sample) for each in (branches.runner, frozen))
                if own != forced_seen:
                    yield test, raises


def _arithmetic(runner: Runner, sample: Sample) -> tuple[Any, bool]:
    with as_if_exporting():
        outcome = runner(sample, counted := Arithmetic(runner.held))
    return counted.seen, outcome.error is not None


def _deciding(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, list[ast.expr]], exported: Callable[[Any, Any], Any]
) -> Iterator[Frame]:
    """Yield each expression that leads to other arithmetic if it gives `exported(node, value)` instead."""
    if not any(nodes.values()):
        return
    asked, faked = dict[ast.AST, None](), list[ast.AST]()

    def change(node: ast.AST, value: Any) -> Any:
        if (other := exported(node, value)) is not value:
            asked[node] = None
        return other if node in faked else value

    def arithmetic(sample: Sample) -> Any:
        """A fix may run both branches under export, so only eager mode shows which one is kept."""
        eager = Arithmetic(runner.held)
        if patches.files:
            runner(sample, eager)
        asked.clear()  # what only eager mode asks does not count
        return eager.seen, _arithmetic(runner, sample)

    runner = suite.reference.runner(probed_module(suite, patches, nodes, change))
    for sample in [suite.reference.example, *(case.sample for case in suite.witnesses[-2:])]:
        faked.clear()
        own = arithmetic(sample)
        for key, node in [(key, node) for key, found in nodes.items() for node in found if node in asked]:
            faked[:] = [node]
            if arithmetic(sample) != own:
                yield frame_of(key, node)


def typed_values(suite: Suite, patches: PatchSet, is_strict: bool) -> Iterator[Obstacle]:
    """Yield each test of the type of a traced number or flag, as `is True` is. Export has a symbol.

    A test of a size counts only if it leads to other arithmetic, and not under Dynamo, where a size is an `int`.
    """
    functions, message = executed_functions(suite, patches), "under export this value is no Python number"
    scopes = {key: vars(builtins) | suite.globals.get(key.path, {}) for key in functions}
    tests = {key: found for key, each in functions.items() if (found := [*_tests_for_numbers(each, scopes[key])])}
    seen = record(suite, patches, {key: [x.subject for x in found] for key, found in tests.items()}) if tests else {}
    tried: dict[FunctionId, list[ast.expr]] = defaultdict(list)
    for key, found in tests.items():
        for test, subject, is_of_flag, passes_it_on, is_sure in found:
            is_measured = is_of_flag and _may_be_measured(functions[key], subject)
            facts = facts_of(suite, patches, key) if is_measured else Facts(suite, patches, key, seen)
            if not any(value.type is bool if is_of_flag else value.is_number for value in facts.values(subject)):
                continue
            is_size = not is_of_flag and not is_strict and facts.varies(subject, _number_in)
            is_traced = not facts.is_static(subject) if is_measured else facts.follows_data(subject)
            is_traced = is_traced and (is_measured or _reads_values(functions))
            if (is_traced and is_sure) or (is_size and passes_it_on):
                yield Obstacle(Kind.MISMATCH, message, (frame_of(key, test),))
            elif is_size or (is_traced and not is_strict):
                tried[key].append(subject)
    for frame in _deciding(suite, patches, tried, _as_symbol):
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

    for frame in _deciding(suite, patches, nodes, exported):
        yield Obstacle(Kind.MISMATCH, "under export a tensor has another class", (frame,))


def tests_of_gradients(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each question about gradients that leads to other arithmetic in a trace with them than in inference."""
    functions = executed_functions(suite, patches)
    nodes = {key: found for key, each in functions.items() if (found := [*_gradient_questions(each)])}
    without, with_gradients = answers = [dict[ast.AST, Any](), dict[ast.AST, Any]()]
    for seen, around in zip(answers, (None, torch.enable_grad())) if nodes else ():
        probed(suite, patches, nodes, seen.setdefault)(suite.reference.example, around)

    def exported(node: ast.AST, value: Any) -> Any:
        return with_gradients.get(node, value) if value is without.get(node) else value

    for frame in _deciding(suite, patches, nodes, exported):
        message = "export traces with gradients on, and so takes another branch here than inference does"
        yield Obstacle(Kind.MISMATCH, message, (frame,))


def _gradient_questions(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yield those that a test asks, itself or through a variable."""
    tests = tests_in(function)
    tested = {*read(tests)}
    assigned = [each.value for each in ast.walk(function) if isinstance(each, ast.Assign) and tested & {*bound(each)}]
    for node in dict.fromkeys(node for each in (*tests, *assigned) for node in ast.walk(each)):
        match node:
            case ast.Attribute(_, "requires_grad" | "grad_fn" | "is_leaf") | ast.Call(
                ast.Attribute(_, "is_grad_enabled") | ast.Name("is_grad_enabled")
            ):
                yield node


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


def formatted_sizes(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each text that follows the input and is looked up or compared. Export writes a symbol's name into it."""
    functions = executed_functions(suite, patches)
    made = _varying_texts(suite, patches, {key: [*_formatted(each)] for key, each in functions.items()})
    used = _varying_texts(suite, patches, {key: [*_keys(each)] for key, each in functions.items()} if made else {})
    for (key, node), texts in made.items():
        if any(text in whole for text in texts for wholes in used.values() for whole in wholes):
            yield Obstacle(Kind.MISMATCH, "under export this text holds no number to look up", (frame_of(key, node),))


def _varying_texts(
    suite: Suite, patches: PatchSet, nodes: Mapping[FunctionId, list[ast.expr]]
) -> dict[tuple[FunctionId, ast.expr], set[str]]:
    """Return the texts of each expression for which they differ between inputs."""
    nodes = {key: found for key, found in nodes.items() if found}
    seen, varying = record(suite, patches, nodes) if nodes else {}, {}
    for key, node in ((key, node) for key, found in nodes.items() for node in found):
        runs = {frozenset(value.plain for value in run if value.type is str) for run in seen.get(node, []) if run}
        if len(runs) > 1:
            varying[key, node] = set[str]().union(*runs)
    return varying


def _formatted(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what makes text of values, apart from messages."""
    match node:
        case ast.Raise() | ast.Assert() | ast.Expr() | ast.withitem():
            return
        case (
            ast.JoinedStr()
            | ast.BinOp(ast.Constant(str()), ast.Mod())
            | ast.BinOp(_, ast.Mod(), ast.Tuple())
            | ast.Call(ast.Attribute(_, "format" | "join") | ast.Name("str" | "repr" | "format"))
        ):
            yield node
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _formatted(child)


def _keys(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yield what is looked up or compared, where a miss raises nothing. In a cache it only costs time."""
    nodes, lookups = list(ast.walk(function)), list[tuple[ast.expr | None, ast.expr]]()
    stores = (each for each in nodes if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store))
    filled = {ast.unparse(each.value) for each in stores}
    for node in nodes:
        match node:
            case ast.Call(ast.Name("setattr"), [table, *_]) | ast.Call(
                ast.Attribute(table, "register_buffer" | "setdefault")
            ):
                filled.add(ast.unparse(table))
            case (
                ast.Call(ast.Attribute(table, "get" | "pop" | "count"), [key, *_])
                | ast.Call(ast.Name("hasattr"), [table, key])
                | ast.Call(ast.Name("getattr"), [table, key, _])
                | ast.Compare(key, [ast.In() | ast.NotIn()], [table])
            ):
                lookups += [(table, key), (table, table)]
            case ast.Compare(left, _, rights):
                lookups += [(None, side) for side in (left, *rights)]
            case ast.Match(text) | ast.Call(ast.Attribute(text, "startswith" | "endswith" | "find")):
                lookups.append((None, text))
    yield from (key for owner, key in lookups if owner is None or ast.unparse(owner) not in filled)
