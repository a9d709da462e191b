"""Runs the body of a map over pieces on whole tensors instead."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import sympy
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from autofix.analysis.names import bound, loads, parameters, read
from autofix.analysis.rows import Rows, RowTracker
from autofix.patterns.dropouts import has_training_mode
from autofix.patterns.failures import selections_behind
from autofix.patterns.integers.corners import corners
from autofix.patterns.ragged.representation import Chunks, Items, Mapped
from autofix.rewrite.pattern import Decline
from autofix.rewrite.readers import left_behind
from autofix.rewrite.site import Scope, Site, atom
from autofix.rewrite.toolkit import (
    CallGraph,
    ExportWatch,
    is_fake,
    is_installed,
    is_python_test,
    raise_shortage,
    symbolic,
    tests_in,
    validating_tests,
    with_symbolic_size,
)

TRACED_ROWS = 13


def inlined(site: Site, items: Mapped, variables: Mapping[str, str]) -> str:
    """The element as one expression, with code in place of the loop's variables."""
    known, first_reads = dict(variables), dict[str, ast.Name]()

    def code(node: ast.expr) -> str:
        for name in (each for each in loads(node) if each.id in known):
            first = first_reads.setdefault(name.id, name)
            if first is not name and site.facts.is_tensor(first) and site.is_written_later(first):
                raise Decline(f"`{name.id}` is written in place, and each of its uses would get a tensor of its own")
        return site.code(
            node, {**items.renamed, **{name: atom(known[name.id]) for name in loads(node) if name.id in known}}
        )

    for statement in items.body:
        names = bound(statement)
        if len(names) != 1 or statement.value is None:
            raise Decline(f"`{ast.unparse(statement)}` binds several variables")
        known[names[0]] = code(statement.value)
        first_reads.pop(names[0], None)
    return code(items.element)


def require_equal_lengths(site: Site, zipped: Iterable[Items]) -> None:
    """Decline if batches are cut from different selections. Export adds no guard there for the fuzzer to aim at."""
    calls = (each.call for each in zipped if isinstance(each, Chunks) and each.call)
    if len({frozenset(selections_behind(each, site)) for each in calls}) > 1:
        raise Decline("the data may give the tensors different lengths, and `zip` stops at the shortest")


def require_independent_rows(
    site: Site,
    scopes: list[Scope],
    code: str,
    pieces: Mapping[str, tuple[str, int]],
    result_axis: int,
    tracker: type[RowTracker] = RowTracker,
    is_squeezed: bool = False,
) -> bool:
    """`code` binds `result` from the variables in `pieces`, each given as a whole tensor and its axis of rows.

    With `is_squeezed`, a vector among them may be a scalar for a single row. Return whether later ones may be.
    """
    # A function that several layers share is traced for each.
    by_modules = {
        tuple(id(x) for x in scope.values() if isinstance(x, torch.nn.Module)): scope for scope in scopes[::-1]
    }
    why: str | None = "no input reaches the loop"
    for scope in by_modules.values():
        wholes = {name: (site.run(f"whole = {whole}", scope)["whole"], axis) for name, (whole, axis) in pieces.items()}
        kinds = {name: Rows(is_squeezed=is_squeezed and x.dim() == 1) for name, (x, _) in wholes.items()}
        if why := why_mixed(site, scope, code, wholes, result_axis, following := tracker(), kinds):
            break
        is_squeezed |= following.has_squeezed
    if why:
        raise Decline(f"the rows are not independent: {why}")
    return is_squeezed


def why_mixed(
    site: Site,
    scope: Scope,
    code: str,
    pieces: Mapping[str, tuple[torch.Tensor, int]],
    result_axis: int,
    tracker: RowTracker,
    kinds: Mapping[str, Any] | None = None,
) -> str | None:
    """Trace the code with a symbolic count of rows. Return None if each row of `result` comes from that row alone."""
    called, watch, is_fused = CallGraph(), ExportWatch(), torch.backends.mha.get_fastpath_enabled()
    layers: list[torch.nn.Module] = []
    torch.backends.mha.set_fastpath_enabled(False)  # export does not take it either
    try:
        with with_symbolic_size(TRACED_ROWS) as count, watch.watching(), mock.patch("builtins.len", _length):
            given = {
                name: torch.empty([*x.shape[:axis], count, *x.shape[axis + 1 :]], dtype=x.dtype, device=x.device)
                for name, (x, axis) in pieces.items()
            }
            for name, tensor in given.items():
                tracker.mark(tensor, (kinds or {}).get(name, Rows()))
            noting = register_module_forward_pre_hook(lambda layer, _: layers.append(layer))
            with noting, tracker, called.recording(lambda key, frame: None):
                result = site.run(code, scope, given)["result"]
    except Exception as error:
        raise_shortage(error)
        return f"it cannot be traced for any count of rows ({type(error).__name__})"
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fused)
    tests = [guard.expression for guard in watch.guards if is_python_test(guard.stack)]
    tried = ((test, rows) for test in tests for rows in (2, 3, 2**20, *corners(test, 2)))
    if not all(test.subs(symbolic(count), rows) == sympy.true for test, rows in tried):
        return "it tests the count of rows"
    functions = [site.patches.function(key) for key in called.executed if not is_installed(key.path)]
    if test := next((test for each in (ast.parse(code), *functions) for test in _open_tests(each)), None):
        return f"it branches on `{ast.unparse(test)}`, and only one branch was traced"
    is_given_containers = any(isinstance(scope.get(name), list | dict | set) for name in read(ast.parse(code)))
    if place := left_behind(site, functions, is_given_containers):
        return f"it changes `{place}`, which other code reads"
    # The trace shows eval mode only. In training mode, rows may share a dropout mask or a batch's statistics.
    if has_training_mode(layers, [ast.parse(code), *map(site.patches.function, called.executed)]):
        owners = {name: scope.get(name) for name in (*parameters(site.function), "self")}
        held = {name: {*each.modules()} for name, each in owners.items() if isinstance(each, torch.nn.Module)}
        site.in_eval_mode = next((name for name, own in held.items() if own.issuperset(layers)), "")
        if not site.in_eval_mode:
            return "training mode may tie them together, and the function has no module that holds all their layers"
    return tracker.why_mixed(result, result_axis, count)


def _length(value: Any, real: Callable[[Any], int] = len) -> Any:
    """`len` would pin the count of rows. If export needs that mended, it is a blocker of its own."""
    return value.shape[0] if isinstance(value, torch.Tensor) and is_fake(value) and value.dim() else real(value)


def _open_tests(code: ast.AST) -> Iterator[ast.expr]:
    """Yield the tests that another setting or size could turn. Those on the model's structure and mode cannot."""
    for test in (each for each in tests_in(code) if each not in validating_tests(code)):
        parts = test.values if isinstance(test, ast.BoolOp) else [test]
        if not all(
            re.search(r" is (not )?None$|\.training$|isinstance\(|torch\.compiler\.", ast.unparse(x)) for x in parts
        ):
            yield test
