"""Finds control flow that export drops without a guard: tests such as `n > 1` or of a type, and lookups by text."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from autofix.analysis.names import bound, read
from autofix.diagnose.divergence import Branches
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.facts import Facts, facts_of, record
from autofix.observe.operations import Arithmetic
from autofix.observe.probes import executed_functions, forced, probed_module
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet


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


def typed_values(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each test of the type of a tensor's number or a traced flag, as `is True` is. Export has a symbol."""
    functions = executed_functions(suite, patches)
    nodes = (node for each in functions.values() for node in ast.walk(each))
    reads_values = any(isinstance(node, ast.Attribute) and node.attr in ("item", "tolist") for node in nodes)
    tests = {key: found for key, each in functions.items() if (found := dict(_tests_for_numbers(each)))}
    subjects = {key: [subject for subject, _ in found.values()] for key, found in tests.items()}
    seen = record(suite, patches, subjects) if tests and reads_values else {}
    for key, found in tests.items():
        for test, (subject, is_of_flag) in found.items():
            is_measured = is_of_flag and _may_be_measured(functions[key], subject)
            facts = facts_of(suite, patches, key) if is_measured else Facts(suite, patches, key, seen)
            is_tested = any(value.type is bool if is_of_flag else value.is_number for value in facts.values(subject))
            if is_tested and (not facts.is_static(subject) if is_measured else facts.follows_data(subject)):
                yield Obstacle(Kind.MISMATCH, "under export this value is no Python number", (frame_of(key, test),))


class FakeTensor(torch.Tensor):
    """Stands for the class that tensors have under export."""


def typed_tensors(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield each `type(x)` of a tensor that leads to other arithmetic if it gives a subclass, as under export."""
    nodes = {key: found for key, each in executed_functions(suite, patches).items() if (found := [*_classes_in(each)])}
    if not nodes:
        return
    asked, faked = dict[ast.AST, None](), list[ast.AST]()

    def change(node: ast.AST, kind: Any) -> Any:
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            return kind
        asked[node] = None
        return FakeTensor if node in faked else kind

    runner = suite.reference.runner(probed_module(suite, patches, nodes, change))
    for sample in [suite.reference.example, *(case.sample for case in suite.witnesses[-2:])]:
        asked.clear()
        faked.clear()
        own = _arithmetic(runner, sample)
        for key, node in [(key, node) for key, found in nodes.items() for node in found if node in asked]:
            faked[:] = [node]
            if _arithmetic(runner, sample) != own:
                yield Obstacle(Kind.MISMATCH, "under export a tensor has another class", (frame_of(key, node),))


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


def _tests_for_numbers(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, tuple[ast.expr, bool]]]:
    """Yield each test that only a plain number may pass, with what it tests and whether that must be a bool."""
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Name("isinstance"), [subject, kinds]) | ast.Compare(
                ast.Call(ast.Name("type"), [subject]), _, [kinds]
            ):
                words = set(re.findall(r"\w+", ast.unparse(kinds)))
                if words & {"int", "float", "Number", "Integral", "Real"} and not words & {"SymInt", "SymFloat"}:
                    yield node, (subject, False)
                elif "bool" in words and "SymBool" not in words:
                    yield node, (subject, True)
            case ast.Compare(subject, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
                yield node, (subject, True)
            case ast.Match(subject, cases):
                patterns = (part for each in cases for part in ast.walk(each.pattern))
                if any(isinstance(each, ast.MatchSingleton) and each.value is not None for each in patterns):
                    yield subject, (subject, True)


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
