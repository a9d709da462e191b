"""Temporary folders, kept under one root when a supervising process has made one to clear."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

root: Path | None = None


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="autofix-", dir=root, ignore_cleanup_errors=True) as name:
        yield Path(name)
