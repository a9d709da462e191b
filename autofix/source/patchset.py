"""The patched text of every file that a repair has edited so far."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from autofix.source.files import Function, FunctionId, SourceFile, read_source
from autofix.source.helpers import used_helpers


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

    def edited_functions(self) -> set[FunctionId]:
        return {
            key
            for key in self.original.functions.keys() & self.patched.functions.keys()
            if self.original.function_text(key) != self.patched.function_text(key)
        }

    def original_line(self, line: int) -> int:
        """Where a patched line came from: an equal line nearby, or else the start of the block that it replaced."""
        before, after = ([text.strip() for text in source.lines] for source in (self.original, self.patched))
        for tag, low, high, start, stop in difflib.SequenceMatcher(None, before, after).get_opcodes():
            if start < line <= stop:
                if tag == "equal":
                    return low + line - start
                close = difflib.get_close_matches(after[line - 1], before[low:high], n=1)
                return before.index(close[0], low) + 1 if close else min(low + 1, len(before))
        return len(before)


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

    def with_text(
        self, path: str, text: str, templates: Mapping[str, str], needs: Iterable[str], needs_torch: bool
    ) -> PatchSet:
        """Raises SyntaxError if the text is not Python."""
        old = self.patch(path)
        patched, templates, needs = (
            replace(old.original, text=text),
            {**old.templates, **templates},
            old.needs | {*needs},
        )
        helpers = used_helpers(templates, patched.tree, needs)
        new = FilePatch(old.original, patched, helpers, old.needs_torch or needs_torch, templates, needs)
        return PatchSet({**self.files, path: new})

    def edited_functions(self) -> set[FunctionId]:
        return {key for patch in self.files.values() for key in patch.edited_functions()}
