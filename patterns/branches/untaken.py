"""Finds operators that may raise on values, which matters for code that the program runs although it is not taken."""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch

from autofix.observe.operations import Arithmetic
from autofix.observe.probes import probed_module
from autofix.rewrite.site import Site
from autofix.source.locate import function_of
from autofix.torch_private import tree_leaves

_LOOKUPS = ("index", "gather", "scatter", "embedding", "take", "one_hot", "nll_loss", "put")
_DIVISIONS = ("floor_divide", "remainder", "fmod")
_FAILING = ("bincount", "repeat_interleave", "multinomial", "bernoulli", "_assert", "_linalg_check", "_linalg_svd")


class _Raising(Arithmetic):
    def __init__(self, held: set[int], site: Site, lines: range) -> None:
        super().__init__(held)
        self._path, self._lines, self.found = site.source.path, lines, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func).split(".")[1]
        operands = [x for x in tree_leaves(args[name.startswith(_LOOKUPS + _DIVISIONS) :]) if torch.is_tensor(x)]
        data = [x for x in operands if not self._is_table(x)]
        integers = [x for x in data if not x.is_floating_point() and x.dtype != torch.bool]
        if (integers and name.startswith(_LOOKUPS + _DIVISIONS)) or (data and name.startswith(_FAILING)):
            stack = ((function_of(frame.f_code), line) for frame, line in traceback.walk_stack(sys._getframe()))
            if any(key and key.path == self._path and line in self._lines for key, line in stack):
                self.found = name
        return super().__torch_dispatch__(func, types, args, kwargs)


def doubts_about(site: Site, choice: ast.expr, options: Iterable[Any], lines: range) -> list[str]:
    """Give the choice each of its options, and return a doubt if an operator on these lines may raise on values.

    An operator that fails on shapes needs none, since export then adds a guard.
    """
    for option in options:
        module = probed_module(site.suite, site.patches, {site.outer_key: [choice]}, lambda _, __, x=option: x)  # type: ignore[misc]
        runner = site.suite.reference.runner(module)
        for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
            runner(case.sample, watch := _Raising(runner.held, site, lines))
            if watch.found:
                return [f"`{watch.found}` runs whatever `{ast.unparse(choice)}` is, and may raise where it was skipped"]
    return []
