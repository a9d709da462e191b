"""Import this module first, and Python loads the patched copies beside it in place of the installed files.

The installed packages stay as they are. If one of their files is not the one that was patched, its import fails.
"""

import hashlib
import importlib.machinery
import sys
from pathlib import Path

FORMAT_VERSION = 1
# Module name: the patched copy, and the SHA-256 of the file that it replaces.
PATCHED: dict[str, tuple[str, str]] = {}


class PatchedFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in PATCHED:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)  # type: ignore[arg-type]
        if spec is None or spec.origin is None:
            return None
        copy, digest = PATCHED[name]
        if hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest() != digest:
            raise ImportError(f"{spec.origin} is not the version that was patched; repair the model again")
        spec.origin = str(Path(__file__).resolve().parent / copy)
        spec.loader = importlib.machinery.SourceFileLoader(name, spec.origin)
        spec.cached = None
        return spec


if too_late := sorted(PATCHED.keys() & sys.modules.keys()):
    raise ImportError(f"import {__name__} before {too_late[0]}, which is already loaded unpatched")
sys.meta_path.insert(0, PatchedFinder())  # type: ignore[arg-type]
