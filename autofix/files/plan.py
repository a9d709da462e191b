"""Which files a repair comes to, and where each one goes."""

from __future__ import annotations

import ast
import hashlib
import inspect
import os
import re
import sys
from pathlib import Path

from autofix.cli.loading import Loaded
from autofix.errors import InputError
from autofix.inputs.shapes import spec_code
from autofix.job import Job
from autofix.outputs import _keeping
from autofix.padding.stage import PADDED_FILE
from autofix.rewrite.edit import Edit
from autofix.session import Result
from autofix.source.files import SourceFile, is_installed, read_source
from autofix.source.locate import extent
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path, render, unified_diff, with_import

HOOK = "patched_packages"
PACKAGES = "site-packages"
DIFF = "changes.diff"


def _encoded(source: SourceFile) -> bytes:
    return source.text.encode(source.encoding)


class Plan:
    def __init__(self, source: Loaded, job: Job, result: Result) -> None:
        self.source, self.job, self.result = source, job, result
        # The generated module stands in for every patch, and the script's own export stays as it is.
        patches = PatchSet() if result.is_generated else result.ending.attempt.patches
        self.spec_is_new = isinstance(job.dynamic_shapes, str) or any(
            s.edit.refinement for s in result.ending.attempt.steps
        )
        self.spec_is_written = False
        if self.spec_is_new and source.export_call and not result.is_generated and result.report.dynamic_shapes:
            patches = self._with_new_spec(patches, *source.export_call)
        self.keeps_outputs = job.outputs is not None and not result.is_generated
        """Whether it is left to the user to drop the other outputs."""
        if (
            self.keeps_outputs
            and source.export_call
            and (selecting := self._with_selection(patches, *source.export_call))
        ):
            patches, self.keeps_outputs = selecting, False
        self.changes = {Path(path): (patch.original, render(patch)) for path, patch in patches.files.items()}

    def _with_selection(self, patches: PatchSet, path: str, line: int, column: int) -> PatchSet | None:
        """Make the script export only the outputs that were verified."""
        found = _export_call(patches, path, line, column)
        if found is None or not found[1].args or re.search(r"\b_keeping\b", patches.source(path).text):
            return None
        helper = re.sub(r"  # type: ignore.*", "", inspect.getsource(_keeping))
        edit, model = Edit(patches.source(path), "", {"_keeping": helper}), found[1].args[0]
        return edit.insert_at(model, "_keeping(").insert_behind(model, f", {self.job.outputs!r})").applied_to(patches)

    def _with_new_spec(self, patches: PatchSet, path: str, line: int, column: int) -> PatchSet:
        """Put the refined `dynamic_shapes` into the script's export call."""
        found = _export_call(patches, path, line, column)
        if found is None or any(keyword.arg is None for keyword in found[1].keywords):
            return patches
        source, (statement, call) = patches.source(path), found
        definitions, expression = spec_code(self.result.report.dynamic_shapes, suffix="_dim")
        edit = Edit(source, "").insert_before(statement, "\n".join(definitions))
        given = next((keyword.value for keyword in call.keywords if keyword.arg == "dynamic_shapes"), None)
        if given is not None:
            edit.replace(given, expression)
        else:
            last = max([*call.args, *(keyword.value for keyword in call.keywords)], key=extent)
            edit.replace(last, f"{source.text[slice(*source.span(last))]}, dynamic_shapes={expression}")
        self.spec_is_written = True
        return edit.applied_to(patches)

    def _is_own(self, path: Path) -> bool:
        return path.is_relative_to(self.source.root) and not is_installed(str(path))

    @property
    def has_files(self) -> bool:
        return bool(self.changes or self.result.padded_code)

    def diff(self) -> str:
        if self.result.is_generated:
            return self.result.report.diff
        own = [path for path in self.changes if self._is_own(path)]
        root = Path.cwd() if all(path.is_relative_to(Path.cwd()) for path in own) else self.source.root
        return unified_diff(self.changes.values(), root)

    def originals(self) -> dict[Path, bytes]:
        """What the files held when they were repaired."""
        return {path: _encoded(before) for path, (before, _) in self.changes.items()}

    def in_place(self) -> dict[Path, bytes]:
        if self.result.is_generated:
            raise InputError("--sizes padded writes a new module, so it needs -o DIR rather than --in-place")
        if installed := [path for path in self.changes if is_installed(str(path))]:
            raise InputError(
                f"--in-place will not change the installed file {display_path(str(installed[0]))}; use -o DIR"
            )
        return {path.resolve(): _encoded(after) for path, (_, after) in self.changes.items()}

    def in_folder(self, folder: Path) -> dict[Path, bytes]:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder")
        files = {Path(os.path.abspath(folder / name)): data for name, data in self.layout().items()}
        sources = {path.resolve() for path in (*self.changes, *self.source.user_files, self.source.entry) if path}
        if clashes := [path for path in files if path.resolve() in sources]:
            raise InputError(f"-o {folder} would overwrite {display_path(str(clashes[0]))}; use --in-place for that")
        return files

    def layout(self) -> dict[Path, bytes]:
        """A folder that runs by itself: the user's modules, patched or not, and patched copies of library files."""
        source = self.source
        own = {path: read_source(str(path)) for path in (*source.user_files, source.entry) if path}
        own |= {path: after for path, (_, after) in self.changes.items() if self._is_own(path)}
        files, table = {Path(DIFF): self.diff().encode()}, {}
        for path, (before, after) in self.changes.items():
            if not self._is_own(path):
                name = _module_name(path)
                copy = Path(PACKAGES, *name.split("."))
                copy = copy / path.name if path.name == "__init__.py" else copy.with_name(path.name)
                files[copy], table[name] = (
                    _encoded(after),
                    (copy.as_posix(), hashlib.sha256(_encoded(before)).hexdigest()),
                )
        if self.result.padded_code:
            files[Path(PADDED_FILE)] = self.result.padded_code.encode()
        if table:
            files[Path(f"{HOOK}.py")] = _hook(table).encode()
            if source.entry and (entry := own[source.entry]):
                own[source.entry] = with_import(entry, f"import {HOOK}  # noqa: F401  (must come first)")
        return files | {path.relative_to(source.root): _encoded(text) for path, text in own.items() if text}

    def notes(self, folder: Path | None) -> list[str]:
        if folder and self.result.is_generated:
            return [f"export `padded(model)` from {folder / PADDED_FILE} in place of the model"]
        notes = [f"only {self.job.outputs!r} of the result is verified; export a wrapper that returns just that"]
        hook = (
            f"installed files are untouched; with {folder} on sys.path, import {HOOK} first to use the patched copies"
        )
        return notes * self.keeps_outputs + [hook] * (folder is not None and not all(map(self._is_own, self.changes)))


def _export_call(patches: PatchSet, path: str, line: int, column: int) -> tuple[ast.stmt, ast.Call] | None:
    """In the patched script, the call that ended at this place in the original, and its statement."""
    original = read_source(path)
    calls = [node for node in ast.walk(original.tree) if isinstance(node, ast.Call)] if original else []
    made = next((call for call in calls if extent(call)[1] == (line, column)), None)
    if made is None or is_installed(path):
        return None

    def outline(call: ast.Call) -> list[str]:
        return [ast.dump(part) for part in (call.func, *call.args)]

    statements = [node for node in ast.walk(patches.source(path).tree) if isinstance(node, ast.stmt)]
    found = [(s, n) for s in statements for n in ast.walk(s) if isinstance(n, ast.Call) and outline(n) == outline(made)]
    place = [call for call in calls if outline(call) == outline(made)].index(made)
    return list({call: (statement, call) for statement, call in found}.values())[place] if found else None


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
