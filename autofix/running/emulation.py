"""Runs branch and loop operators, and the form that patched code takes under export, on real tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from autofix.torch_private import tree_flatten, tree_leaves, tree_unflatten
from autofix.torch_private.contexts import with_scan, without_compiling

_COND, _WHILE_LOOP = torch.cond, torch.while_loop


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _COND(pred, true_fn, false_fn, operands)
    return (true_fn if pred else false_fn)(*operands)


def _while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _WHILE_LOOP(cond_fn, body_fn, carried_inputs)
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


def _scan(step: Callable[..., Any], state: Any, rows: Any, reverse: bool = False) -> Any:
    leaves, structure = tree_flatten(rows)
    order, outputs = -1 if reverse else 1, []
    for row in list(zip(*leaves))[::order]:
        state, output = step(state, tree_unflatten(row, structure))
        outputs.append(output)
    stacked = [torch.stack(column) for column in zip(*map(tree_leaves, outputs[::order]))]
    return state, tree_unflatten(stacked, tree_flatten(outputs[0])[1])


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Run `torch.cond` and `torch.while_loop` as Python. Their own eager form compiles, and no mode can watch it."""
    before = torch.cond, torch.while_loop
    torch.cond, torch.while_loop = _cond, _while_loop  # `mock` is slow for what wraps every run
    try:
        with without_compiling(_cond, _while_loop):
            yield
    finally:
        torch.cond, torch.while_loop = before


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    with (
        mock.patch.multiple(torch.compiler, is_exporting=lambda: True, is_compiling=lambda: True),
        plain_operators(),
        with_scan(_scan),
    ):
        yield


def as_in_eager_mode() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(torch.compiler, is_exporting=lambda: False, is_compiling=lambda: False)
