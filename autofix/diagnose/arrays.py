"""Finds a write to a numpy array that outlives the call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.rebuild.builder import Builder
from autofix.rebuild.state import memory_of, reachable
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.torch_private import TorchDispatchMode, written_arguments


def written_arrays(suite: Suite, patches: PatchSet) -> Iterator[Obstacle]:
    """Yield a write through a tensor to an array in the module or a global. Export keeps a copy of its first values."""
    outer = [value for names in suite.globals.values() for value in names.values()]
    if not any(isinstance(each, numpy.ndarray) for each in (*outer, *reachable(suite.reference.pristine))):
        return
    module = Builder(suite.reference.copy, suite.calls, patches).build()
    buffers = set(map(memory_of, module.buffers()))
    arrays = [each for each in (*outer, *reachable(module)) if isinstance(each, numpy.ndarray)]
    runner = suite.reference.runner(module)
    for case in [*suite.observed[:2], *suite.witnesses]:
        runner(case.sample, watch := _ArrayWrites(arrays, buffers))
        if watch.has_written:
            message = "the model writes in place to a numpy array that it holds, and a program does not; use a buffer"
            yield Obstacle(Kind.MISMATCH, message, ())
            return


class _ArrayWrites(TorchDispatchMode):
    def __init__(self, arrays: list[numpy.ndarray], buffers: set[int]) -> None:
        super().__init__()
        self._bounds, self._buffers = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in arrays], buffers
        self.has_written = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for memory in {*map(memory_of, written_arguments(func, args))} - self._buffers:
            self.has_written |= any(start <= memory < end for start, end in self._bounds)
        return func(*args, **(kwargs or {}))
