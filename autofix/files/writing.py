"""Writes several files, all or none."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from autofix.errors import InputError
from autofix.files.ownership import Content, is_stream, remember, require_replaceable


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C and `kill` take effect once every file is in place."""
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, frame: held.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for caught in held:
        signal.raise_signal(caught)


class _Replacement:
    """One file's new content, made ready beside it so that putting it in place can hardly fail."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # a link stays, and what it points to changes
        self._draft, self._backup = (
            self._path.with_name(f".{self._path.name}.{os.getpid()}.{end}") for end in ("autofix", "old")
        )
        self._existed, self._keeps_inode = self._path.is_file(), False

    def prepare(self, content: Content) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._draft.open("wb") as file:
            if self._existed:
                shutil.copymode(self._path, self._draft)
            _pour(content, file)
        if self._existed:
            # A new file could not take over the other hard links, or an owner whom this user cannot name.
            self._keeps_inode = self._path.stat().st_nlink > 1 or not self._takes_owner()
            shutil.copy2(self._path, self._backup)

    def _takes_owner(self) -> bool:
        old, new = self._path.stat(), self._draft.stat()
        try:
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.chown(self._draft, old.st_uid, old.st_gid)
        except PermissionError:
            return False
        return True

    def commit(self) -> None:
        if self._keeps_inode:
            shutil.copyfile(self._draft, self._path)
        else:
            os.replace(self._draft, self._path)

    def undo(self) -> None:
        if self._existed:
            shutil.copyfile(self._backup, self._path)
        elif self._path.is_file():
            self._path.unlink()

    def discard(self) -> None:
        for path in (self._draft, self._backup):
            if path.parent.is_dir():
                path.unlink(missing_ok=True)


def _pour(content: Content, file: BinaryIO) -> None:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
        shutil.copyfileobj(source, file)


def write_all(files: Mapping[Path, Content], originals: Mapping[Path, bytes]) -> list[Path]:
    """Write the files. `originals` is what the sources held when read; if one has changed since, nothing is written."""
    replacements = {path: _Replacement(path) for path in files if not is_stream(path)}
    begun: list[_Replacement] = []
    try:
        for path, replacement in replacements.items():
            replacement.prepare(files[path])
        for path, data in originals.items() if files else ():
            if path.read_bytes() != data:
                raise InputError(f"{path} changed while it was being repaired, so nothing was written")
        for path in (each for each in files if each not in replacements):
            with path.open("ab") as stream:
                _pour(files[path], stream)
        with _signals_held():
            for path, replacement in replacements.items():  # noqa: B007  (the error names it)
                begun.append(replacement)
                replacement.commit()
    except BaseException as error:
        with _signals_held():
            for replacement in begun:
                replacement.undo()
        if isinstance(error, OSError):
            raise InputError(f"cannot write {path}: {error.strerror}; nothing was written") from None
        raise
    finally:
        for replacement in replacements.values():
            replacement.discard()
    return list(files)


def write_outputs(
    outputs: Mapping[Path, Content],
    force: bool,
    sources: Collection[Path] = (),
    edits: Mapping[Path, bytes] | None = None,
    originals: Mapping[Path, bytes] | None = None,
) -> list[Path]:
    """Write autofix's own files where that loses nothing, together with the `edits` of files that the user named."""
    require_replaceable(outputs, force, sources)
    written = write_all({**(edits or {}), **outputs}, originals or {})
    for path in outputs:
        remember(path)
    return written
