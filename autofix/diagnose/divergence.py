"""Finds the line behind a program that exports and is wrong: a Python test that export settled silently."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from autofix.diagnose.extremes import extremes_of_floats
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.inputs.sample import Sample
from autofix.observe.coverage import truth
from autofix.observe.facts import record
from autofix.observe.probes import calls_named, executed_functions, forced, probed, probed_module
from autofix.running.compare import Comparison, no_noise
from autofix.running.emulation import as_if_exporting
from autofix.running.runner import Runner
from autofix.running.suite import Suite
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private.causes import Cause
from autofix.torch_private.contexts import saying_exporting

Outcomes = dict[ast.expr, set[bool | None]]


def tests_in(function: ast.AST) -> list[ast.expr]:
    return [node.test for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp | ast.While)]


def suspects(suite: Suite, patches: PatchSet, failing: Sample) -> Iterator[Obstacle]:
    functions = executed_functions(suite, patches)
    yield from _export_tests(suite, patches, functions, failing)
    yield from onnx_branches(suite, patches, [failing])
    yield from seedings(suite, patches, failing)
    yield from _type_tests(suite, patches, functions)
    yield from _diverging_tests(suite, patches, functions, failing)
    yield from extremes_of_floats(suite, patches, surely=False)


class Branches:
    """Runs the model, and records how the tests on Python values in these functions come out."""

    def __init__(self, suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef]) -> None:
        self._suite, self._patches = suite, patches
        self._tests = {key: found for key, function in functions.items() if (found := tests_in(function))}
        self._seen: Outcomes = {}

    def __bool__(self) -> bool:
        return bool(self._tests)

    @functools.cached_property
    def runner(self) -> Runner:
        return probed(self._suite, self._patches, self._tests, self._see)

    def _see(self, test: ast.expr, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            self._seen.setdefault(test, set()).add(truth(value))

    def outcomes(self, samples: Iterable[Sample], around: Callable[[], Any] = lambda: None) -> Outcomes:
        self._seen = {}
        for sample in samples:
            self.runner(sample, around())
        found, self._seen = self._seen, {}
        return found

    def outer(self, test: ast.expr) -> FunctionId:
        return next(key for key, tests in self._tests.items() if test in tests)

    def frame(self, test: ast.expr) -> Frame:
        return _innermost_frame(self._patches, self.outer(test), test)


def _innermost_frame(patches: PatchSet, outer: FunctionId, node: ast.expr) -> Frame:
    """Return the node's place, in the nested function that holds it if there is one."""
    return frame_of(patches.source(outer.path).function_at(node.lineno) or outer, node)


def _diverging_tests(
    suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef], failing: Sample
) -> Iterator[Obstacle]:
    """Export follows the example, so a test that the failing input settles the other way is suspect."""
    branches = Branches(suite, patches, functions)
    on_example, on_failing = branches.outcomes([suite.reference.example]), branches.outcomes([failing])
    # Export also traces the branches and loop bodies that the example skips.
    if on_failing.keys() - on_example.keys():
        on_example = branches.outcomes(case.sample for case in suite.observed) | on_example
    for test, seen in on_failing.items():
        if test in on_example and seen != on_example[test]:
            frame, kept = branches.frame(test), on_example[test]
            if len(kept) > 1 or not _is_harmless(suite, patches, frame.function, test, kept, failing):
                yield Obstacle(Kind.MISMATCH, "export silently keeps only one side of this test", (frame,))


def _is_harmless(
    suite: Suite, patches: PatchSet, key: FunctionId, test: ast.expr, kept: set[bool | None], failing: Sample
) -> bool:
    """Whether the side that export keeps gives the same result, as it does where the other is only a shortcut."""
    got, want = forced(suite, patches, key, test, True in kept)(failing), suite.reference.outcome(failing)
    return got.error is None and not Comparison().difference(got.result, want.result, no_noise)


def _export_tests(
    suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef], failing: Sample
) -> Iterator[Obstacle]:
    """Yield each question of the author's, such as `is_exporting()`, whose answer under export changes the result."""
    own = {key: found for key, each in executed_functions(suite, PatchSet()).items() if (found := _questions(each))}
    eager, exported = answers = [dict[ast.Call, Any](), dict[ast.Call, Any]()]
    for seen, around in zip(answers, (None, saying_exporting())) if own else ():
        probed(suite, PatchSet(), own, seen.setdefault)(failing, around)
    for key, call in ((key, call) for key, calls in own.items() for call in calls):
        if {id(eager.get(call)), id(exported.get(call))} == {id(True), id(False)}:
            line_of = patches.patch(key.path).original_line
            for now in _questions(functions[key]) if key in functions else ():
                is_same = line_of(now.lineno) == call.lineno and ast.unparse(now) == ast.unparse(call)
                if is_same and not _is_harmless(suite, PatchSet(), key, call, {exported[call]}, failing):
                    message = "the model takes another branch under export, which gives another result"
                    yield Obstacle(
                        Kind.MISMATCH, message, (_innermost_frame(patches, key, now),), cause=Cause.EXPORT_BRANCH
                    )


def onnx_branches(suite: Suite, patches: PatchSet, samples: Iterable[Sample]) -> Iterator[Obstacle]:
    """Yield an `is_in_onnx_export()` that changes the result. It is true only where that exporter gets the module."""
    calls = calls_named(suite, ["is_in_onnx_export"], patches) if suite.target.name == "onnx" else {}
    if not calls:
        return
    asked = list[ast.Call]()

    def answering(answer: bool) -> Runner:
        def change(call: ast.Call, _: Any) -> bool:
            asked.append(call)
            return answer

        return suite.reference.runner(probed_module(suite, patches, calls, change))

    runners = answering(False), answering(True)
    for sample in samples:
        asked.clear()
        want, got = (runner(sample, as_if_exporting()) for runner in runners)
        if not (want.error or got.error) and Comparison().difference(got.result, want.result, no_noise):
            outer = next(key for key in calls if asked[0] in calls[key])
            frame = _innermost_frame(patches, outer, asked[0])
            message = "the model takes another branch in `torch.onnx.export`, which gives another result"
            yield Obstacle(Kind.MISMATCH, message, (frame,), cause=Cause.EXPORT_BRANCH)
            return


def seedings(suite: Suite, patches: PatchSet, sample: Sample) -> Iterator[Obstacle]:
    """Yield a call that sets or restores one of torch's generators on this input. A program holds no such call."""
    calls, made = calls_named(suite, ("manual_seed", "set_rng_state", "fork_rng"), patches), list[ast.Call]()
    if calls:
        probed(suite, patches, calls, lambda call, _: made.append(call))(sample)
    for outer, call in ((key, call) for call in made[:1] for key in calls if call in calls[key]):
        frame = _innermost_frame(patches, outer, call)
        message = "export drops this call, so the program draws other numbers; draw them once, into a buffer"
        yield Obstacle(Kind.MISMATCH, message, (frame,))


def _questions(function: ast.AST) -> list[ast.Call]:
    calls = (node for test in tests_in(function) for node in ast.walk(test) if isinstance(node, ast.Call))
    return [call for call in calls if not call.args and not call.keywords]


def _type_tests(suite: Suite, patches: PatchSet, functions: dict[FunctionId, ast.FunctionDef]) -> Iterator[Obstacle]:
    """A traced size is no `int`."""
    calls = {
        key: [
            node for node in ast.walk(function)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "type") and node.args
            and "SymInt" not in ast.unparse(node)
        ]
        for key, function in functions.items()
    }  # fmt: skip
    seen = record(suite, patches, {key: [call.args[0] for call in found] for key, found in calls.items() if found})
    for key, found in calls.items():
        for call in found:
            runs = [{value.plain for value in run if value.is_number} for run in seen.get(call.args[0], [])]
            if len({frozenset(run) for run in runs if run}) > 1:
                yield Obstacle(Kind.MISMATCH, "under export this size is no Python number", (frame_of(key, call),))
