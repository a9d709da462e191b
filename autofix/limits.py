"""What autofix refuses at once, rather than after minutes."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from torch import nn

from autofix.errors import InputError
from autofix.frames import is_model_code
from autofix.source.files import FunctionId, read_source
from autofix.source.render import display_path

MAX_FILE_LINES = 100_000
MAX_NESTING = 150
"""Levels of statements and expressions in one function."""
MAX_OPERATIONS = 200_000
"""In one run on the example, all of which export would unroll."""


def check_unrolling(operations: float) -> None:
    if operations > MAX_OPERATIONS:
        raise InputError(
            f"the example runs {operations:,.0f} operations, and the limit is {MAX_OPERATIONS:,}; "
            "give an example on which the model's loops are shorter"
        )


def check_sources(functions: Iterable[FunctionId]) -> None:
    for key in functions:
        source, path = read_source(key.path), display_path(key.path)
        if source and len(source.lines) > MAX_FILE_LINES:
            raise InputError(f"{path} has {len(source.lines):,} lines, and the limit is {MAX_FILE_LINES:,}")
        if source and (depth := _depth(source.functions[key])) > MAX_NESTING:
            raise InputError(f"{key.qualname} in {path} nests {depth} levels deep, and the limit is {MAX_NESTING}")


def _depth(function: ast.AST) -> int:
    level, depth = [function], 0
    while level:
        level, depth = [child for node in level for child in ast.iter_child_nodes(node)], depth + 1
    return depth


def require_source(model: nn.Module) -> None:
    """For a model that is blocked in code of which nothing could be read."""
    for module in model.modules():
        filename = getattr(getattr(module.forward, "__code__", None), "co_filename", "<compiled>")
        if (filename.startswith("<") or is_model_code(filename)) and read_source(filename) is None:
            raise InputError(
                f"{type(module).__name__}.forward blocks export, but it has no Python source to repair: "
                "it is compiled, or was made with exec"
            )
