"""Finds comparisons of a tensor's float that export settles by algebra, such as `v != v`. NaN fails them."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch

from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import is_unbacked, symbolic
from autofix.torch_private.stacks import RawFrame, live_stack

_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


@contextlib.contextmanager
def noting_settled(note: Callable[[list[RawFrame]], None]) -> Iterator[None]:
    """Hand `note` the stack of each such comparison. It leaves no node and no guard."""

    def watched(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def call(left: Any, right: Any) -> Any:
            result = compare(left, right)
            symbols = (x for side in (left, right) for x in getattr(symbolic(side), "free_symbols", ()))
            is_settled = isinstance(result, bool) or symbolic(result) in (sympy.true, sympy.false)
            if is_settled and any(is_unbacked(each) and not each.is_integer for each in symbols):
                note(live_stack(sys._getframe(1), depth))
            return result

        return call

    depth = len(live_stack(sys._getframe(), 0)) - 2  # the frames so far are the caller's, and never to be patched
    methods: dict[str, Any] = {name: watched(getattr(torch.SymFloat, name)) for name in _COMPARISONS}
    with mock.patch.multiple(torch.SymFloat, **methods):
        yield


def settled_comparisons(stacks: Iterable[list[RawFrame]], patches: PatchSet) -> Iterator[Obstacle]:
    """Yield those that stand in the model's code. torch's operators compare their arguments too."""
    for frames in filter(None, dict.fromkeys(model_frames(stack, patches) for stack in stacks)):
        key = frames[-1].function
        tests = (node for node in ast.walk(patches.function(key)) if isinstance(node, ast.Compare))
        for test in filter(frames[-1].covers, tests):
            if frames[-1].column is None or frames[-1].within(test):
                message = "export settles this comparison by algebra, which does not hold for NaN or infinity"
                yield Obstacle(Kind.MISMATCH, message, (*frames[:-1], frame_of(key, test)))
