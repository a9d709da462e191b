"""The final text of patched files, and their diff."""

from __future__ import annotations

import ast
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from autofix.frames import is_installed
from autofix.reporting.sharing import import_path
from autofix.source.files import FunctionId, SourceFile
from autofix.source.layout import indent_step, restyle
from autofix.source.patchset import FilePatch


def render(patch: FilePatch) -> SourceFile:
    """The patched file with its new helpers above their first user."""
    source, helpers = patch.patched, []
    step, newline = indent_step(source), source.newline
    for name, code in patch.helpers.items():
        if (existing := source.functions.get(FunctionId(source.path, name))) is None:
            helpers.append(name)
        elif ast.dump(existing) != ast.dump(ast.parse(code).body[0]):
            start, end = source.span(existing)
            source = replace(source, text=source.text[:start] + restyle(code, "", step, newline) + source.text[end:])
    if helpers:
        mention = re.compile(rf"\b({'|'.join(helpers)})\b")
        user = next(node for node in source.tree.body if mention.search(source.text, *source.span(node)))
        line = min([user.lineno, *(decorator.lineno for decorator in getattr(user, "decorator_list", []))])
        while line > 1 and source.lines[line - 2].startswith("#"):
            line -= 1
        text = "".join(restyle(patch.helpers[name], "", step, newline) + newline * 3 for name in helpers)
        source = _inserted(source, line, text)
    return with_import(source, "import torch") if patch.needs_torch else source


def with_import(source: SourceFile, statement: str) -> SourceFile:
    """Add an import ahead of all others, below the docstring and any `__future__` import."""
    for index, node in enumerate(source.tree.body):
        is_docstring = index == 0 and ast.get_docstring(source.tree) is not None
        if not is_docstring and not (isinstance(node, ast.ImportFrom) and node.module == "__future__"):
            line = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", []))])
            return _inserted(source, line, statement + source.newline)
    return source


def _inserted(source: SourceFile, line: int, text: str) -> SourceFile:
    return replace(source, text="".join([*source.lines[: line - 1], text, *source.lines[line - 1 :]]))


def display_path(path: str, root: Path | None = None) -> str:
    """The package path of an installed file; otherwise the path from `root` or the working directory."""
    parts = Path(path).parts
    if is_installed(path):
        last = max(index for index, part in enumerate(parts) if part in ("site-packages", "dist-packages"))
        return "/".join(parts[last + 1 :])
    absolute, base = Path(os.path.abspath(path)), root or Path.cwd()
    return (
        absolute.relative_to(base).as_posix()
        if absolute.is_relative_to(base)
        else str(absolute)
        if os.path.exists(path)
        else path
    )


def new_file_diff(name: str, text: str) -> str:
    return "".join(difflib.unified_diff([], text.splitlines(keepends=True), "/dev/null", f"b/{name}"))


def _header(sign: str, name: str) -> str:
    """Both git and patch need a tab after a name with a space, and C's quoting for stranger ones."""
    quoted = re.sub(r'["\\\x00-\x1f]', lambda found: f"\\{ord(found[0]):03o}", name)
    return f'{sign} "{quoted}"\n' if quoted != name else f"{sign} {name}{chr(9) * (' ' in name)}\n"


def _file_diffs(pairs: Iterable[tuple[SourceFile, SourceFile]], root: Path | None) -> Iterator[tuple[str, str, str]]:
    """Yield the header, the hunks and the encoding for each file that differs."""
    for before, after in pairs:
        shown = Path(display_path(before.path, root))
        name = (import_path(shown) if shown.is_absolute() else shown).as_posix()
        # To those tools a BOM is part of the first line, and only a line feed ends a line.
        mark = "\ufeff" * (before.encoding == "utf-8-sig")
        old, new = (re.findall(r"[^\n]*\n|[^\n]+", mark + each.text) for each in (before, after))
        lines = list(difflib.unified_diff(old, new))[2:]
        hunks = "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)
        if hunks:
            yield _header("---", f"a/{name}") + _header("+++", f"b/{name}"), hunks, before.encoding.removesuffix("-sig")


def unified_diff(pairs: Iterable[tuple[SourceFile, SourceFile]], root: Path | None = None) -> str:
    return "".join(header + hunks for header, hunks, _ in _file_diffs(pairs, root))


def diff_file(pairs: Iterable[tuple[SourceFile, SourceFile]], root: Path | None = None) -> bytes:
    """Return the diff with each file's lines in that file's own encoding, so that it applies."""
    return b"".join(os.fsencode(header) + hunks.encode(code) for header, hunks, code in _file_diffs(pairs, root))
