"""The patched text of every file that a repair has edited so far."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from autofix.source.files import Function, FunctionId, SourceFile, read_source
from autofix.source.helpers import used_helpers
from autofix.source.origins import Splice, apply_splices


@dataclass(frozen=True)
class FilePatch:
    original: SourceFile
    patched: SourceFile
    """The edited functions. Helpers and imports are kept apart until the file is written."""
    helpers: Mapping[str, str] = field(default_factory=dict)
    needs_torch: bool = False
    templates: Mapping[str, str] = field(default_factory=dict)
    """The helpers in full. `helpers` holds what the file `needs` of them."""
    needs: frozenset[str] = frozenset()
    origins: tuple[int, ...] = ()
    """The source map: for each line of `patched`, its line in `original`. Empty until an edit."""

    def edited_functions(self) -> set[FunctionId]:
        return {
            key
            for key in self.original.functions.keys() & self.patched.functions.keys()
            if self.original.function_text(key) != self.patched.function_text(key)
        }

    def original_line(self, line: int) -> int:
        """Return the line of the user's own that a patched line stands for."""
        return self.origins[line - 1] if self.origins else line


@dataclass(frozen=True, eq=False)
class PatchSet:
    files: Mapping[str, FilePatch] = field(default_factory=dict)

    def patch(self, path: str) -> FilePatch:
        if path in self.files:
            return self.files[path]
        source = read_source(path)
        if source is None:
            raise FileNotFoundError(f"no Python source for {path}")
        return FilePatch(source, source)

    def source(self, path: str) -> SourceFile:
        return self.patch(path).patched

    def function(self, key: FunctionId) -> Function:
        return self.source(key.path).functions[key]

    def with_splices(
        self,
        path: str,
        splices: Sequence[Splice],
        templates: Mapping[str, str],
        needs: Iterable[str],
        needs_torch: bool,
    ) -> PatchSet:
        """Raises SyntaxError if the result is not Python."""
        old = self.patch(path)
        patched, lines = apply_splices(old.patched, splices)
        templates, needs = {**old.templates, **templates}, old.needs | {*needs}
        helpers, origins = used_helpers(templates, patched.tree, needs), tuple(map(old.original_line, lines))
        new = FilePatch(old.original, patched, helpers, old.needs_torch or needs_torch, templates, needs, origins)
        return PatchSet({**self.files, path: new})

    def edited_functions(self) -> set[FunctionId]:
        return {key for patch in self.files.values() for key in patch.edited_functions()}
