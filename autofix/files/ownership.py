"""Knows which files autofix wrote, so that it replaces no other and none that was edited since."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import click

from autofix.errors import InputError

FORMAT_VERSION = 1
Content = bytes | Path
"""The data, or a file that holds it."""


def is_stream(path: Path) -> bool:
    """Tell whether writing there replaces nothing, as with a pipe, /dev/null or /dev/stdout."""
    names_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return names_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def _digest(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(path: Path) -> Path:
    """The records lie in the user's own folder, so that no output gets a second file beside it."""
    return Path(click.get_app_dir("autofix"), "written", _digest(os.fsencode(path.resolve())))


def remember(path: Path) -> None:
    if not is_stream(path):
        with contextlib.suppress(OSError):  # the next run then asks for --force
            _record(path).parent.mkdir(parents=True, exist_ok=True)
            _record(path).write_text(json.dumps({"version": FORMAT_VERSION, "sha256": _digest(path)}))


def require_replaceable(files: Mapping[Path, Content | None], force: bool, sources: Collection[Path] = ()) -> None:
    """Raise InputError unless each path is free, empty, already right, or autofix's own and unchanged."""
    for path, content in files.items():
        if is_stream(path) or not path.is_file():
            continue
        if any(source.exists() and path.samefile(source) for source in sources):
            raise InputError(f"{path} is a source file of the job, and will not be overwritten")
        if force or not path.stat().st_size:
            continue
        try:
            present = _digest(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; pass --force to replace it unseen") from None
        try:
            written = json.loads(_record(path).read_text())["sha256"]
        except (OSError, ValueError, KeyError):
            written = None
        if present != written and (content is None or present != _digest(content)):
            why = "has changed since autofix wrote it" if written else "exists, and autofix did not write it"
            raise InputError(f"{path} {why}; choose another path, or pass --force to replace it")
