"""Doubts about code that the program runs although it is not taken."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Raising, probed_module


def doubts_about(site: Site, choice: ast.expr, options: Iterable[Any], lines: range) -> list[str]:
    """Give the choice each of its options, and return a doubt if an operator on these lines may raise on values.

    An operator that fails on shapes needs none, since export then adds a guard.
    """
    for option in options:
        module = probed_module(site.suite, site.patches, {site.outer_key: [choice]}, lambda _, __, x=option: x)  # type: ignore[misc]
        if found := raising_operator(site, lines, module):
            return [f"`{found}` runs whatever `{ast.unparse(choice)}` is, and may raise where it was skipped"]
    return []


def raising_operator(site: Site, lines: range, module: Any = None) -> str:
    """Return an operator that these lines run and that may raise on values, or else nothing."""
    if module is None:
        module = probed_module(site.suite, site.patches, {site.outer_key: []}, lambda _, value: value)
    runner = site.suite.reference.runner(module)
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        runner(case.sample, watch := Raising(runner.held, site.source.path, lines))
        if watch.found:
            return watch.found
    return ""
