"""Tells the model's own stack frames from those of torch, autofix and the standard library."""

from __future__ import annotations

import functools
import itertools
import os
from pathlib import Path
from types import CodeType

import torch

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDERS = tuple(
    {
        str(folder) + os.sep
        for package in [Path(__file__).parent]
        for folder in (package, (package / "patterns").resolve())
    }
)
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


def is_installed(path: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(path).parts))


@functools.lru_cache(maxsize=4096)
def is_model_code(filename: str) -> bool:
    """False for torch, autofix, the standard library and generated graphs, none of which a patch may touch."""
    if filename.startswith((_TORCH_FOLDER, *_OWN_FOLDERS, "<frozen", "<eval_with_key", "<string>", "<autofix")):
        return False
    if is_installed(filename):
        return not {"sympy", "numpy", "hypothesis", "_pytest", "pluggy", "click"} & set(Path(filename).parts)
    return not filename.startswith(_STANDARD_FOLDER)


def frame_position(code: CodeType, instruction: int) -> tuple[int | None, int | None, int | None, int | None]:
    return next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None))
