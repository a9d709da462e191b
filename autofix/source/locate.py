"""Maps code objects and stack frames to functions in source files."""

from __future__ import annotations

import ast
import weakref
from dataclasses import dataclass, replace
from types import CodeType

from autofix.source.files import FunctionId, first_line, read_source
from autofix.source.patchset import PatchSet

Position = tuple[int, int]
_known: dict[tuple[str, str, int], tuple[weakref.ref[CodeType], FunctionId | None]] = {}


@dataclass(frozen=True)
class Frame:
    """A place in a function. Columns count UTF-8 bytes and are None where torch recorded only the line."""

    function: FunctionId
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None

    def covers(self, node: ast.AST) -> bool:
        """Whether the node lies within this frame's span."""
        start, end = extent(node)
        if self.column is None or self.end_column is None:
            return start[0] <= self.end_line and self.line <= end[0]
        return (self.line, self.column) <= start and end <= (self.end_line, self.end_column)

    def within(self, node: ast.AST) -> bool:
        start, end = extent(node)
        if self.column is None or self.end_column is None:
            return start[0] <= self.line and self.end_line <= end[0]
        return start <= (self.line, self.column) and (self.end_line, self.end_column) <= end


def extent(node: ast.AST) -> tuple[Position, Position]:
    assert isinstance(node, ast.stmt | ast.expr)
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def frame_of(function: FunctionId, node: ast.AST) -> Frame:
    (line, column), (end_line, end_column) = extent(node)
    return Frame(function, line, end_line, column, end_column)


def function_of(code: CodeType) -> FunctionId | None:
    """The `def` that a code object came from; a lambda or comprehension belongs to the `def` around it."""
    place = (code.co_filename, code.co_qualname, code.co_firstlineno)
    known = _known.get(place)
    if known is None or known[0]() is not code:
        source = read_source(code.co_filename)
        key = source.function_at(code.co_firstlineno) if source and code.co_name != "<module>" else None
        # Another name means that the file changed after it was imported.
        if key and not code.co_name.startswith("<") and key.qualname.rpartition(".")[2] != code.co_name:
            key = None
        known = _known[place] = weakref.ref(code), key
    return known[1]


def locate(
    filename: str, line: int, end_line: int | None = None, column: int | None = None, end_column: int | None = None
) -> Frame | None:
    source = read_source(filename)
    key = source.function_at(line) if source else None
    if source and key and end_line is None and column is not None:  # Dynamo keeps both columns, and no last line
        spans = (extent(node) for node in ast.walk(source.functions[key]) if isinstance(node, ast.stmt | ast.expr))
        end_line = min((end[0] for start, end in spans if (*start, end[1]) == (line, column, end_column)), default=line)
    return Frame(key, line, end_line or line, column, end_column) if key else None


def in_current_text(frame: Frame, filename: str, patches: PatchSet) -> Frame | None:
    """The frame in the patched file's line numbers. None if it ran code that the patch replaces."""
    ran, current = read_source(filename), patches.source(frame.function.path)
    assert ran is not None
    key = frame.function
    if key not in current.functions or ran.function_text(key) != current.function_text(key):
        return None
    shift = first_line(current.functions[key]) - first_line(ran.functions[key])
    return replace(frame, line=frame.line + shift, end_line=frame.end_line + shift)
