"""Writes several files, all or none."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from autofix.errors import InputError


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


def write_all(files: Mapping[Path, bytes], originals: Mapping[Path, bytes]) -> list[Path]:
    """`originals` is what the sources held when they were read; if one has changed since, nothing is written."""
    drafts: dict[Path, Path] = {}
    replaced: dict[Path, bytes | None] = {}
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{path.name}.{os.getpid()}.autofix")
            drafts[path].write_bytes(data)
            if path.exists():
                shutil.copymode(path, drafts[path])
        for path, data in originals.items() if files else ():
            if path.read_bytes() != data:
                raise InputError(f"{path} changed while it was being repaired, so nothing was written")
        with _signals_held():
            for path, draft in drafts.items():
                previous = path.read_bytes() if path.exists() else None
                os.replace(draft, path)
                replaced[path] = previous
    except BaseException as error:
        with _signals_held():
            for path, previous in replaced.items():
                if previous is None:
                    path.unlink()
                else:
                    drafts[path].write_bytes(previous)
                    shutil.copymode(path, drafts[path])
                    os.replace(drafts[path], path)
        if isinstance(error, OSError):
            raise InputError(f"cannot write {error.filename}: {error.strerror}; nothing was written") from None
        raise
    finally:
        for draft in drafts.values():
            if draft.parent.is_dir():
                draft.unlink(missing_ok=True)
    return list(files)
