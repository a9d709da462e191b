"""The final text of patched files, and their diff."""

from __future__ import annotations

import ast
import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from autofix.source.files import SourceFile, is_installed
from autofix.source.layout import indent_step, restyle
from autofix.source.patchset import FilePatch


def render(patch: FilePatch) -> SourceFile:
    """The patched file with the helpers that it still uses, placed above their first user."""
    source = patch.patched
    helpers = _used_helpers(patch)
    if helpers:
        mention = re.compile(rf"\b({'|'.join(helpers)})\b")
        user = next(node for node in source.tree.body if mention.search(source.text, *source.span(node)))
        line = min([user.lineno, *(decorator.lineno for decorator in getattr(user, "decorator_list", []))])
        while line > 1 and source.lines[line - 2].startswith("#"):
            line -= 1
        step, newline = indent_step(source), source.newline
        text = "".join(restyle(patch.helpers[name], "", step, newline) + newline * 3 for name in helpers)
        source = _inserted(source, line, text)
    return with_import(source, "import torch") if patch.needs_torch else source


def _used_helpers(patch: FilePatch) -> list[str]:
    used: set[str] = set()
    texts = [patch.patched.text]
    for text in texts:
        for name, code in patch.helpers.items():
            if name not in used and re.search(rf"\b{name}\b", text):
                used.add(name)
                texts.append(code)
    return [name for name in patch.helpers if name in used]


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


def unified_diff(pairs: Iterable[tuple[SourceFile, SourceFile]], root: Path | None = None) -> str:
    pieces = []
    for before, after in pairs:
        name = display_path(before.path, root).lstrip("/")
        for line in difflib.unified_diff(before.lines, after.lines, f"a/{name}", f"b/{name}"):
            pieces.append(line if line.endswith(("\n", "\r")) else line + "\n\\ No newline at end of file\n")
    return "".join(pieces)
