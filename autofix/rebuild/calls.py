"""Records which function calls which, and through what expression."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import nn

from autofix.frames import frame_position, is_model_code
from autofix.source.files import FunctionId, read_source
from autofix.source.locate import extent, function_of

_MODULE_CALL_FILE = nn.Module.forward.__code__.co_filename
RETURNS_SEEN = 4


@dataclass
class CallGraph:
    callers: dict[FunctionId, set[tuple[FunctionId, str]]] = field(default_factory=lambda: defaultdict(set))
    """For each function, its callers and the text of the expression that each one called."""
    executed: dict[FunctionId, None] = field(default_factory=dict)
    """The model's own functions that ran, in order."""
    _edges: set[Any] = field(default_factory=set)
    """The calls seen in any run. Finding the expression of one takes a walk over its function."""

    def add(self, caller: FunctionId, callee: FunctionId, call: ast.Call | None) -> None:
        self.callers[callee].add((caller, ast.unparse(call.func) if call else ""))

    def routes_to(self, functions: set[FunctionId]) -> dict[FunctionId, set[str]]:
        """Every function between a module's call and one of `functions`, with the calls in it that lead there."""
        routes: dict[FunctionId, set[str]] = {key: set() for key in functions}
        pending = list(functions)
        while pending:
            for caller, callee_text in self.callers.get(pending.pop(), ()):
                if caller not in routes:
                    pending.append(caller)
                routes.setdefault(caller, set()).add(callee_text)
        return routes

    @contextlib.contextmanager
    def recording(
        self, on_return: Callable[[FunctionId, FrameType], None], held: Container[int] = ()
    ) -> Iterator[None]:
        """`held` are the ids of the modules that the model holds, which get their clones without a caller's help."""
        returns: dict[CodeType, int] = defaultdict(int)

        def profile(frame: FrameType, event: str, argument: Any) -> None:
            if event not in ("call", "return") or not is_model_code(frame.f_code.co_filename):
                return
            if event == "call":
                self._record(frame, held)
            elif returns[frame.f_code] < RETURNS_SEEN and (key := function_of(frame.f_code)):
                returns[frame.f_code] += 1
                on_return(key, frame)

        with profiling(profile):
            yield

    def _record(self, frame: FrameType, held: Container[int]) -> None:
        if key := function_of(frame.f_code):
            self.executed[key] = None
        # Keep climbing through wrappers that are not the model's own, such as `torch.no_grad()`.
        while caller := _caller_of(frame, held):
            caller_key, key = function_of(caller.f_code), function_of(frame.f_code)
            edge = (key, caller_key, caller.f_code, caller.f_lasti)
            if edge not in self._edges and caller_key and key and caller_key != key:
                self.add(caller_key, key, _call_at(caller, caller_key))
            self._edges.add(edge)
            if is_model_code(caller.f_code.co_filename):
                break
            frame = caller


@contextlib.contextmanager
def profiling(callback: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(callback)
    try:
        yield
    finally:
        sys.setprofile(previous)


def _caller_of(frame: FrameType, held: Container[int]) -> FrameType | None:
    """None for the call of a module that the model holds. A global module's call is followed like a function's."""
    caller = frame.f_back
    if caller and caller.f_code.co_filename == _MODULE_CALL_FILE and id(caller.f_locals.get("self")) in held:
        return None
    while caller and caller.f_code.co_filename == _MODULE_CALL_FILE:
        caller = caller.f_back
    return caller


def _call_at(frame: FrameType, key: FunctionId) -> ast.Call | None:
    source = read_source(frame.f_code.co_filename)
    assert source is not None
    _, end_line, _, end_column = frame_position(frame.f_code, frame.f_lasti)
    calls = (node for node in ast.walk(source.functions[key]) if isinstance(node, ast.Call))
    return next((call for call in calls if extent(call)[1] == (end_line, end_column)), None)
