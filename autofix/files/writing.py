"""Writes several files, all or none."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from autofix.errors import InputError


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
        for path, draft in drafts.items():
            previous = path.read_bytes() if path.exists() else None
            os.replace(draft, path)
            replaced[path] = previous
    except BaseException as error:
        for path, previous in replaced.items():
            path.unlink() if previous is None else path.write_bytes(previous)
        if isinstance(error, OSError):
            raise InputError(f"cannot write {error.filename}: {error.strerror}; nothing was written") from None
        raise
    finally:
        for draft in drafts.values():
            if draft.parent.is_dir():
                draft.unlink(missing_ok=True)
    return list(files)
