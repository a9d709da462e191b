"""The form in which a pickled repair carries its patches."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any

from autofix.rebuild.clones import Clones
from autofix.source.files import FunctionId, SourceFile
from autofix.source.patchset import FilePatch, PatchSet

FORMAT_VERSION = 1


class StorableClones(Clones):
    def __reduce__(self) -> tuple[Any, ...]:
        return load_clones, (_stored(self),)


def _stored(clones: Clones) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "files": {
            path: (patch.original.text, patch.patched.text, dict(patch.helpers), patch.needs_torch)
            for path, patch in clones.patches.files.items()
        },
        "routes": {astuple(key): sorted(callees) for key, callees in clones.routes.items()},
    }


def load_clones(stored: dict[str, Any]) -> Clones:
    """Pickles name this function."""
    if stored["version"] > FORMAT_VERSION:
        raise ValueError("this repaired module was pickled by a newer autofix")
    files = {}
    for path, (original, patched, helpers, needs_torch) in stored["files"].items():
        try:
            unchanged = PatchSet().source(path).text == original
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise ValueError(f"{path} has changed or moved since this module was repaired; repair it again")
        files[path] = FilePatch(SourceFile(path, original), SourceFile(path, patched), helpers, needs_torch)
    routes = {FunctionId(*key): set(callees) for key, callees in stored["routes"].items()}
    return StorableClones(PatchSet(files), routes)
