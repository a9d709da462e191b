"""Which files a repair comes to, and where each one goes."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from autofix.errors import InputError
from autofix.frames import is_installed
from autofix.loading import Loaded
from autofix.scripts.calls import ExportCall, Place
from autofix.scripts.changes import CallChange, CallEditor, CannotEdit
from autofix.scripts.repairs import Export, Repairs
from autofix.source.files import SourceFile, read_source
from autofix.source.patchset import PatchSet
from autofix.source.render import diff_file, display_path, new_file_diff, render, unified_diff, with_import
from autofix.streaming.code import STATEFUL_MODULE

HOOK = "patched_packages"
PACKAGES = "site-packages"
DIFF = "changes.diff"


def _encoded(source: SourceFile) -> bytes:
    return source.text.encode(source.encoding)


class Plan:
    def __init__(self, source: Loaded, repairs: Repairs) -> None:
        self.source, self._exports = source, [each for each in repairs.exports if not repairs.is_handed_on(each)]
        padded = [each for each in self._exports if each.padded_files]
        if len(padded) > 1:
            raise InputError(f"padding takes one model, and {padded[1].call.place} exports a second")
        self._padded_files = padded[0].padded_files if padded else {}
        # The generated module stands in for every patch, and the script's own export stays as it is.
        self._is_generated = any(each.is_generated for each in padded)
        self._state_files = _state_files(self._exports)
        self.problem = ""
        """Why an export call cannot be made to export what was verified."""
        patches = self._with_calls_edited(repairs.fixes.patches)
        self.changes = {Path(path): (patch.original, render(patch)) for path, patch in patches.files.items()}

    def _with_calls_edited(self, patches: PatchSet) -> PatchSet:
        runs: dict[Place, list[tuple[ExportCall, CallChange]]] = defaultdict(list)
        for export in self._exports:
            if (call := (export.origin or export).call).place and _has_call(export):
                runs[call.place].append((call, export.change))
        for place, changes in runs.items():
            try:
                if any(change for _, change in changes):
                    patches = CallEditor(patches, place, changes).run().applied_to(patches)
            except CannotEdit as reason:
                self.problem = f"the export call at {place} must change too, but {reason}"
        return patches

    def _is_own(self, path: Path) -> bool:
        return path.is_relative_to(self.source.root) and not is_installed(str(path))

    @property
    def has_files(self) -> bool:
        return bool(self.changes or self._padded_files or self._state_files)

    def _diff_root(self) -> Path:
        own = [path for path in self.changes if self._is_own(path)]
        return Path.cwd() if all(path.is_relative_to(Path.cwd()) for path in own) else self.source.root

    def diff(self) -> str:
        if self._is_generated:
            return "".join(new_file_diff(name, code) for name, code in self._padded_files.items())
        return unified_diff(self.changes.values(), self._diff_root()) + self._state_diff()

    def _state_diff(self) -> str:
        return "".join(new_file_diff(name, code) for name, code in self._state_files.items())

    def diff_file(self) -> bytes:
        if self._is_generated:
            return self.diff().encode()
        return diff_file(self.changes.values(), self._diff_root()) + self._state_diff().encode()

    def originals(self) -> dict[Path, bytes]:
        """What the files held when they were repaired."""
        return {path: _encoded(before) for path, (before, _) in self.changes.items()}

    def in_place(self) -> dict[Path, bytes]:
        if self._is_generated:
            raise InputError("padding writes a new module, so it needs -o DIR rather than --in-place")
        if installed := [path for path in self.changes if is_installed(str(path))]:
            raise InputError(
                f"--in-place will not change the installed file {display_path(str(installed[0]))}; use -o DIR"
            )
        return {path.resolve(): _encoded(after) for path, (_, after) in self.changes.items()}

    def beside(self) -> dict[Path, bytes]:
        """Return the new modules that files patched in place import."""
        return {self.source.root / name: code.encode() for name, code in self._state_files.items()}

    def in_folder(self, folder: Path) -> dict[Path, bytes]:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder")
        files = {folder / name: data for name, data in self.layout().items()}
        sources = {path.resolve() for path in (*self.changes, *self.source.sources)}
        if clashes := [path for path in files if path.resolve() in sources]:
            raise InputError(f"-o {folder} would overwrite {display_path(str(clashes[0]))}; use --in-place for that")
        return files

    def layout(self) -> dict[Path, bytes]:
        """A folder that runs by itself: the user's modules, patched or not, and patched copies of library files."""
        source = self.source
        own = {path: read_source(str(path)) for path in source.sources}
        own |= {path: after for path, (_, after) in self.changes.items() if self._is_own(path)}
        files, table = {Path(DIFF): self.diff_file()}, {}
        for path, (before, after) in self.changes.items():
            if not self._is_own(path):
                name = _module_name(path)
                copy = Path(PACKAGES, *name.split("."))
                copy = copy / path.name if path.name == "__init__.py" else copy.with_name(path.name)
                files[copy], table[name] = (
                    _encoded(after),
                    (copy.as_posix(), hashlib.sha256(_encoded(before)).hexdigest()),
                )
        files |= {Path(name): code.encode() for name, code in (self._padded_files | self._state_files).items()}
        if table:
            files[Path(f"{HOOK}.py")] = _hook(table).encode()
            if source.entry and (entry := own[source.entry]):
                own[source.entry] = with_import(entry, f"import {HOOK}  # noqa: F401  (must come first)")
        return files | {path.relative_to(source.root): _encoded(text) for path, text in own.items() if text}

    def notes(self, folder: Path | None) -> list[str]:
        shown = folder and Path(relative(folder))
        if shown and self._is_generated:
            return [f"export `padded(model)` from {shown / name} in place of the model" for name in self._padded_files]
        notes = [note for export in self._exports for note in _left_to_the_user(export)]
        if shown and not all(map(self._is_own, self.changes)):
            notes.append(f"installed files are untouched; to use the patched copies, import {HOOK} from {shown} first")
        return notes


def _state_files(exports: list[Export]) -> dict[str, str]:
    """Return a module for each different state, and tell each export which one is its own."""
    names: dict[str, str] = {}
    for change in (export.change for export in exports):
        if change.state:
            name = STATEFUL_MODULE + f"_{len(names) + 1}" * bool(names)
            change.state_module = names.setdefault(change.state.module(), name)
    return {f"{name}.py": code for code, name in names.items()}


def _has_call(export: Export) -> bool:
    call = (export.origin or export).call
    return bool(call.place and call.parameters)


def _left_to_the_user(export: Export) -> list[str]:
    """Return what changes for a job that has no call to edit."""
    call, change, notes = (export.origin or export).call, export.change, []
    if _has_call(export):
        return []
    if change.state:
        notes.append(f"export the twin that `{change.state_module}.stateful(model, args, kwargs)` returns")
    if change.outputs is not None:
        notes.append(f"only {change.outputs!r} of the result is verified; export a wrapper that returns just that")
    if change.grown and call.parameters:
        notes.append("export with an example in which each dynamic size is at least 2; the one given was grown to that")
    return notes


def relative(path: Path) -> str:
    """Return the path from the working directory, or as it is if it lies on another drive."""
    return os.path.relpath(path) if Path(path).absolute().drive == Path.cwd().drive else str(path)


def _module_name(path: Path) -> str:
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path) and vars(module).get("__name__") == name:
            return name
    raise InputError(f"{path} needs a patch, but was not imported as a module, so no patched copy can stand in for it")


def _hook(table: dict[str, tuple[str, str]]) -> str:
    template = Path(__file__).with_name("hook_template.py").read_text()
    rows = "".join(
        f"    {name!r}: (\n        {copy!r},\n        {digest!r},\n    ),\n" for name, (copy, digest) in table.items()
    )
    return re.sub(r"  # type: ignore.*", "", template).replace("= {}", f"= {{\n{rows}}}")
