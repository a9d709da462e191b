"""One version of a source file, and the functions defined in it."""

from __future__ import annotations

import ast
import bisect
import functools
import hashlib
import io
import linecache
import os
import re
import tokenize
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Function = ast.FunctionDef
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_registered: dict[str, SourceFile] = {}


@dataclass(frozen=True, order=True)
class FunctionId:
    """Names a `def` in a way that survives edits to its file."""

    path: str
    qualname: str
    occurrence: int = 0


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: str
    encoding: str = "utf-8"

    @functools.cached_property
    def lines(self) -> list[str]:
        return _LINE.findall(self.text)

    @functools.cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text, self.path)

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def functions(self) -> dict[FunctionId, Function]:
        seen: Counter[str] = Counter()
        found = {}
        for qualname, node in _definitions(self.tree, ""):
            found[FunctionId(self.path, qualname, seen[qualname])] = node
            seen[qualname] += 1
        return found

    @functools.cached_property
    def newline(self) -> str:
        match = re.search(r"\r\n|\r|\n", self.text)
        return match.group() if match else "\n"

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        starts = [0]
        for line in self.lines:
            starts.append(starts[-1] + len(line))
        return starts

    @functools.cached_property
    def _comments(self) -> list[tuple[int, str]]:
        tokens = tokenize.generate_tokens(iter(line.rstrip("\r\n") + "\n" for line in self.lines).__next__)
        found = (token for token in tokens if token.type == tokenize.COMMENT)
        return [(self._line_starts[token.start[0] - 1] + token.start[1], token.string) for token in found]

    def comments(self, start: int, end: int) -> list[tuple[int, str]]:
        """Return each comment that starts between these indices into `text`, with its own index."""
        return [each for each in self._comments if start <= each[0] < end] if "#" in self.text[start:end] else []

    def offset(self, line: int, byte_column: int) -> int:
        """Index into `text`; `ast` counts columns in UTF-8 bytes."""
        return self._line_starts[line - 1] + len(self.lines[line - 1].encode()[:byte_column].decode(errors="ignore"))

    def line_at(self, index: int) -> int:
        """Return the number of the line that holds this index into `text`."""
        return min(bisect.bisect(self._line_starts, index), len(self.lines))

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = self.offset(node.lineno, node.col_offset)
        if decorators := getattr(node, "decorator_list", None):
            start = self.text.rindex("@", 0, self.offset(decorators[0].lineno, decorators[0].col_offset))
        return start, self.offset(node.end_lineno, node.end_col_offset)

    def indent_of(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip(" \t"))]

    def function_at(self, line: int) -> FunctionId | None:
        """The innermost function that holds the line, its decorators included."""
        holding = [key for key, node in self.functions.items() if first_line(node) <= line <= (node.end_lineno or 0)]
        return holding[-1] if holding else None

    def function_text(self, key: FunctionId) -> str:
        start, end = self.span(self.functions[key])
        return self.text[start:end]

    def register(self) -> str:
        """Give this version a file name of its own, so that tracebacks and `inspect` show the patched lines."""
        name = f"{self.path} [patched {hashlib.sha256(self.text.encode()).hexdigest()[:8]}]"
        _registered[name] = self
        linecache.cache[name] = (len(self.text), None, self.lines, name)
        return name


def first_line(function: Function) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Function]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.<locals>.")
        elif isinstance(child, ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def read_source(filename: str) -> SourceFile | None:
    """The source behind a code object's file name: a patched version, a file, or a notebook cell."""
    if filename in _registered:
        return _registered[filename]
    try:
        status = os.stat(filename)
    except (OSError, ValueError):
        cached = linecache.cache.get(filename, ())
        return _parsed(SourceFile(filename, "".join(cached[2]))) if len(cached) == 4 else None
    return _read_file(filename, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=512)
def _read_file(filename: str, modified: int, size: int) -> SourceFile | None:
    try:
        data = Path(filename).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return _parsed(SourceFile(filename, data.decode(encoding), encoding))
    except (OSError, SyntaxError, UnicodeDecodeError):
        return None


@functools.lru_cache(maxsize=512)
def _parsed(source: SourceFile) -> SourceFile | None:
    try:
        return source if source.tree else None
    except (SyntaxError, ValueError):
        return None
