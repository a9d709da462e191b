"""A returned list with one item for each row, which no exported program can hold.

Until it is padded, the program makes the item of one row. Two operators mark the row's number and the item's tensors.
They never reach a result: the padding pass replaces them with a loop over the rows.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autofix.padding.graphs import operator_name
from autofix.torch_private import tree_flatten, tree_leaves, tree_unflatten


@dataclass
class _Run:
    row: int = 0
    count: int = 1
    marked: list[torch.Tensor] = field(default_factory=list)


_RUN: contextvars.ContextVar[_Run] = contextvars.ContextVar("row")


def _each_row(count: int) -> torch.Tensor:
    run = _RUN.get(_Run())
    run.count = count
    return torch.tensor(run.row)


def _row_item(value: torch.Tensor) -> torch.Tensor:
    _RUN.get(_Run()).marked.append(result := value.clone(memory_format=torch.contiguous_format))
    return result


_LIBRARY = torch.library.Library("autofix", "FRAGMENT")
_LIBRARY.define("each_row(SymInt count) -> Tensor")
_LIBRARY.define("row_item(Tensor value) -> Tensor")
_LIBRARY.impl("each_row", _each_row, "CompositeExplicitAutograd")
_LIBRARY.impl("row_item", _row_item, "CompositeExplicitAutograd")
torch.library.register_fake("autofix::each_row", lambda count: torch.empty((), dtype=torch.long), lib=_LIBRARY)
torch.library.register_fake("autofix::row_item", lambda value: value.new_empty(value.shape), lib=_LIBRARY)


def rows_test(is_part: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Return a test for a list of one item whose tensors all are such parts."""

    def is_rows(tree: Any) -> bool:
        parts = (
            [each for each in tree_leaves(tree) if each is not None] if type(tree) is list and len(tree) == 1 else []
        )
        return bool(parts) and all(map(is_part, parts))

    return is_rows


class _RowByRow(nn.Module):
    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program

    def _on_row(self, row: int, args: Any, kwargs: Any) -> tuple[int, list[Any], Any]:
        token = _RUN.set(run := _Run(row))
        try:
            result = self.program(*args, **kwargs)
        finally:
            _RUN.reset(token)
        return run.count, *tree_flatten(result, rows_test(lambda part: any(part is each for each in run.marked)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        count, first, structure = self._on_row(0, args, kwargs)
        runs = [first, *(self._on_row(row, args, kwargs)[1] for row in range(1, count))][:count]
        joined = [[run[at][0] for run in runs] if type(part) is list else part for at, part in enumerate(first)]
        return tree_unflatten(joined, structure)


def row_by_row(program: Any) -> Any:
    """Return a program that makes one row's item as a module that returns the whole list; any other as it is."""
    nodes = program.graph.nodes if isinstance(program, torch.fx.GraphModule) else ()
    return _RowByRow(program) if any(operator_name(node) == "each_row" for node in nodes) else program
