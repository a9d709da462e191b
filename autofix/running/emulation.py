"""Runs the form that patched code takes under export on real tensors, with no tracing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from autofix.torch_private import tree_flatten, tree_leaves, tree_unflatten, with_scan


def _cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any = ()) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Callable[..., Any], body: Callable[..., Any], carried: Any) -> Any:
    while goes_on(*carried):
        carried = body(*carried)
    return carried


def _scan(step: Callable[..., Any], state: Any, rows: Any, reverse: bool = False) -> Any:
    leaves, structure = tree_flatten(rows)
    order, outputs = -1 if reverse else 1, []
    for row in list(zip(*leaves))[::order]:
        state, output = step(state, tree_unflatten(row, structure))
        outputs.append(output)
    stacked = [torch.stack(column) for column in zip(*map(tree_leaves, outputs[::order]))]
    return state, tree_unflatten(stacked, tree_flatten(outputs[0])[1])


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    with (
        mock.patch.multiple(torch.compiler, is_exporting=lambda: True, is_compiling=lambda: True),
        mock.patch.multiple(torch, cond=_cond, while_loop=_while_loop),
        with_scan(_scan),
    ):
        yield


def as_in_eager_mode() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(torch.compiler, is_exporting=lambda: False, is_compiling=lambda: False)
