"""Doubts about code that the program runs although it is not taken."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from autofix.analysis.names import bound, own_nodes, read
from autofix.analysis.purity import is_followed
from autofix.patterns.borrowed import changed_by_callees, handed_container
from autofix.patterns.failures import python_failure, skipped_failure
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Raising, has_own_call, probed_module


def doubts_about(
    site: Site,
    choice: ast.expr,
    options: Iterable[Any],
    lines: range,
    copies: bool = False,
    code: ast.expr | None = None,
) -> list[str]:
    """Give the choice each of its options, and return a doubt if something on these lines may raise or writes.

    An operator that fails on the inputs' shapes needs none, since export then adds a guard. With `copies`, writes go
    to copies. `code` names the Python that runs untaken, if that is not all of the lines.
    """
    on_lines = [x for x in ast.walk(site.function) if isinstance(x, ast.expr | ast.stmt) and x.lineno in lines]
    before = {*site.ancestors(choice), *ast.walk(choice)}
    untaken = [*ast.walk(code)] if code else [x for x in on_lines if x not in before]
    if failure := skipped_failure(site, untaken):
        return [f"`{failure}` runs whatever `{ast.unparse(choice)}` is, and may raise where it was skipped"]
    if place := changed_by_callees(site, untaken, on_lines) or handed_container(site, choice, untaken):
        return [f"`{place}` is changed whatever `{ast.unparse(choice)}` is, and other code reads it"]
    for option in options:
        for watch in _watched(site, lines, choice, option):
            if watch.found:
                return [f"`{watch.found}` runs whatever `{ast.unparse(choice)}` is, and may raise where it was skipped"]
            if watch.write and not copies:
                return [f"`{watch.write}` runs whatever `{ast.unparse(choice)}` is, and changes a tensor in place"]
    return []


def watched(site: Site, code: ast.stmt | ast.expr) -> list[Raising]:
    """Return what the operators on the code's lines did in a few runs."""
    first = code.body[0] if isinstance(code, ast.For) else code
    return list(_watched(site, range(first.lineno, (code.end_lineno or 0) + 1)))


def hidden_write(site: Site, choice: ast.expr, option: bool, code: list[ast.stmt], known: int = 0) -> str:
    """Return an operator by which a layer that the code calls changes a tensor from before that code, or nothing.

    The source shows writes to `known` such tensors.
    """
    calls = (node for node in own_nodes(code) if isinstance(node, ast.Call))
    if not any(site.facts.is_a(x.func, torch.nn.Module) or is_followed(site.facts.resolve(x.func)) for x in calls):
        return ""
    watches = _watched(site, range(code[0].lineno, (code[-1].end_lineno or 0) + 1), choice, option)
    return next((each.hidden_write for each in watches if each.hidden_write and len(each.written) > known), "")


def may_not_run_on(site: Site, items: ast.expr) -> bool:
    """Tell whether this is a generator in which an item that Python skips could raise, or have an effect."""
    if not isinstance(items, ast.GeneratorExp):
        return False
    facts, tests = site.facts, [test for each in items.generators for test in each.ifs]
    settled = bound(each.target for each in items.generators if facts.is_static(each.iter))
    for node in (node for part in (items.elt, *tests) for node in ast.walk(part)):
        match node:
            case ast.NamedExpr():
                return True
            # Operators are watched below. A number from the data gets a check of its own in the program.
            case ast.Subscript(_, operand) | ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), operand):
                numbers = (x for x in ast.walk(operand) if facts.is_number(x) or facts.rank(x) == 0)
                if any({*read(x)} - {*settled} and (facts.is_tensor(x) or facts.follows_data(x)) for x in numbers):
                    return True
            case ast.Call(function) if not facts.is_tensor(getattr(function, "value", function)):
                if not _only_runs_operators(site, node):
                    return True
    numbers = (x for part in (items.elt, *tests) for x in ast.walk(part) if isinstance(x, ast.BinOp))
    if python_failure(site, [each for each in numbers if {*read(each)} - {*settled}]):
        return True
    return any(each.found or each.write for each in watched(site, items))


def _only_runs_operators(site: Site, call: ast.Call) -> bool:
    """Tell whether it calls a function of torch's, a plain layer that is the same for each item, or a safe builtin."""
    callee, around = site.resolve(call.func), site.statement_of(call)
    if isinstance(callee, torch.nn.Module):
        targets = bound(each.target for each in ast.walk(around) if isinstance(each, ast.comprehension))
        is_stock = all(type(x).__module__.startswith("torch.nn.") and not has_own_call(x) for x in callee.modules())
        return is_stock and not {*targets} & {*read(call.func)}
    name = getattr(callee, "__name__", "")
    is_torchs = any(getattr(home, name, call) is callee for home in (torch, torch.nn.functional, torch.linalg))
    return is_torchs or site.calls(call, len, abs, bool, float, isinstance, min, max, any, all)


def _watched(site: Site, lines: range, choice: ast.expr | None = None, option: Any = None) -> Iterator[Raising]:
    """Yield what the lines did in each of a few runs, in which the choice has that option."""
    before: list[tuple[str, str]] = []

    def change(node: ast.AST, _: Any) -> Any:
        # The original evaluates the choice too, so what its statement does up to there is no finding.
        if node is not choice:
            before[:] = [(watch.found, watch.write)]
        elif before:
            watch.found, watch.write = before.pop()
        return option

    nodes = [site.statement_of(choice), choice] if choice else []
    runner = site.suite.reference.runner(probed_module(site.suite, site.patches, {site.outer_key: nodes}, change))
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        watch = Raising(runner.held, site.source.path, lines)
        runner(case.sample, watch)
        yield watch
