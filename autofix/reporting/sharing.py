"""Takes absolute paths out of what users pass on: JSON, pages, SARIF and JUnit XML."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autofix.reporting.model import Report

_KEPT_AS_IS = ("diff", "source", "args", "kwargs", "dynamic_shapes", "exported_program", "initial_state")


def import_path(path: Path) -> Path:
    """Return the path from the folder that holds the file's top package, or the file's name if it is in none."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return path.relative_to(root)


def without_paths(text: str, files: Iterable[str] = ()) -> str:
    """Shorten these files to their import paths, and any other path under a folder that the process knows."""
    for file in sorted(filter(os.path.isabs, files), key=len, reverse=True):
        text = text.replace(file, import_path(Path(file)).as_posix())
    folders = {
        os.getcwd(),
        *filter(os.path.isabs, sys.path),
        sys.prefix,
        os.path.expanduser("~"),
        tempfile.gettempdir(),
    }
    prefixes = sorted((folder + os.sep for folder in folders if not folder.endswith(os.sep)), key=len, reverse=True)
    return re.sub(rf"(?<![\w.])(?:{'|'.join(map(re.escape, prefixes))})", "", text) if prefixes else text


def shareable(report: Report) -> Report:
    places: list[Any] = [*report.blockers, *report.fixes, *report.branches]
    files = {each.file for each in places if each.file}
    files |= {frame.rpartition(":")[0] for blocker in report.blockers for frame in blocker.stack}

    def cleaned(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (each.name for each in dataclasses.fields(value) if each.name not in _KEPT_AS_IS)
            return dataclasses.replace(value, **{name: cleaned(getattr(value, name)) for name in names})
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(cleaned, value))
        return without_paths(value, files) if isinstance(value, str) else value

    return cleaned(report)
