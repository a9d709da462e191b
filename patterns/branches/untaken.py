"""Doubts about code that the program runs although it is not taken."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Raising, probed_module


def doubts_about(site: Site, choice: ast.expr, options: Iterable[Any], lines: range, copies: bool = False) -> list[str]:
    """Give the choice each of its options, and return a doubt if an operator on these lines may raise or writes.

    An operator that fails on shapes needs none, since export then adds a guard. With `copies`, writes go to copies.
    """
    for option in options:
        module = probed_module(site.suite, site.patches, {site.outer_key: [choice]}, lambda _, __, x=option: x)  # type: ignore[misc]
        for watch in _watched(site, lines, module):
            if watch.found:
                return [f"`{watch.found}` runs whatever `{ast.unparse(choice)}` is, and may raise where it was skipped"]
            if watch.write and not copies:
                return [f"`{watch.write}` runs whatever `{ast.unparse(choice)}` is, and changes a tensor in place"]
    return []


def watched(site: Site, code: ast.stmt | ast.expr) -> list[Raising]:
    """Return what the operators on the code's lines did in a few runs."""
    module = probed_module(site.suite, site.patches, {site.outer_key: []}, lambda _, value: value)
    first = code.body[0] if isinstance(code, ast.For) else code
    return list(_watched(site, range(first.lineno, (code.end_lineno or 0) + 1), module))


def _watched(site: Site, lines: range, module: Any) -> Iterator[Raising]:
    runner = site.suite.reference.runner(module)
    for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
        runner(case.sample, watch := Raising(runner.held, site.source.path, lines))
        yield watch
