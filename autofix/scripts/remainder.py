"""Tells whether a running script may still export something, so that it can be stopped once it cannot.

What follows a script's last export often uploads the file or deletes checkpoints, and is none of autofix's business.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from autofix.frames import frame_position, is_model_code
from autofix.source.files import read_source
from autofix.source.locate import Position, extent

_EXPORTING = {"export", "trace", "compile", "to_onnx", "exec", "run_path", "run_module", "import_module"}
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def script_frames(frame: FrameType | None, outermost: FrameType) -> Iterator[FrameType]:
    """Yield the frames of the script and its libraries, innermost first, down to the one that started the script."""
    while frame is not None and frame is not outermost:
        if is_model_code(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def running_call(frame: FrameType) -> ast.Call | None:
    source = read_source(frame.f_code.co_filename)
    calls = (node for node in ast.walk(source.tree) if isinstance(node, ast.Call)) if source else ()
    return next((call for call in calls if extent(call)[1] == _end(frame)), None)


def _end(frame: FrameType) -> Position:
    _, line, _, column = frame_position(frame.f_code, frame.f_lasti)
    return line or frame.f_lineno, column or 0


class Remainder:
    def __init__(self, root: Path, own_files: Iterable[Path], exporting: list[FrameType]) -> None:
        """`exporting` are the frames of an export call: whatever they are calling is known to export."""
        self._root = root
        calls = filter(None, map(running_call, exporting))
        self._names = _EXPORTING | {_last_name(call.func) for call in calls} - {""}
        paths = {*map(str, own_files), *(frame.f_code.co_filename for frame in exporting)}
        nodes = [node for source in filter(None, map(read_source, paths)) for node in ast.walk(source.tree)]
        while more := {name for node in nodes for name in self._bound_to_exports(node)} - self._names:
            self._names |= more

    def _bound_to_exports(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, _DEFINITIONS) and node.name not in self._names and any(self._exports(node)):
            yield node.name
        elif isinstance(node, ast.alias) and node.name in self._names:
            yield node.asname or node.name
        elif isinstance(node, ast.Assign):
            # An exporting function that is stored, as opposed to the result of calling one.
            called = {each.func for each in ast.walk(node.value) if isinstance(each, ast.Call)}
            is_lambda = any(isinstance(each, ast.Lambda) for each in ast.walk(node.value))
            if any(is_lambda or each not in called for each in self._exports(node.value)):
                yield from filter(None, map(_last_name, node.targets))

    def _exports(self, tree: ast.AST) -> Iterator[ast.AST]:
        """Yield each name that may lead to an export, and each import of a module of the user's that has not run."""
        owners = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name | ast.Attribute) and node not in owners and isinstance(node.ctx, ast.Load):
                yield from [node] if _last_name(node) in self._names else []
            elif isinstance(node, ast.Call) and "export" in _last_name(node.func).lower():
                yield node.func
            elif isinstance(node, ast.Import | ast.ImportFrom) and self._runs_own_code(node):
                yield node

    def _runs_own_code(self, node: ast.Import | ast.ImportFrom) -> bool:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif node.level or not node.module:
            return True
        else:
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        paths = (self._root.joinpath(*name.split(".")) for name in names if name not in sys.modules)
        return any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)

    def may_export(self, frames: list[FrameType], starts_line: bool = False) -> bool:
        """Look at what each frame has left to run. With `starts_line`, the innermost is about to run its line."""
        for frame in frames:
            source = read_source(frame.f_code.co_filename)
            if source is None:
                return True
            here = (frame.f_lineno, 0) if starts_line and frame is frames[0] else _end(frame)
            key = source.function_at(frame.f_lineno) if frame.f_code.co_name != "<module>" else None
            scope = source.functions[key] if key else source.tree
            if any(self._lies_ahead(statement, here, starts_line and frame is frames[0]) for statement in scope.body):
                return True
        return False

    def _lies_ahead(self, node: ast.AST, here: Position, keeps_cleanup: bool) -> bool:
        if isinstance(node, _DEFINITIONS):
            return False
        if isinstance(node, ast.stmt | ast.expr):
            start, end = extent(node)
            if end < here or (end == here and not isinstance(node, (*_LOOPS, ast.If, ast.With, ast.Try))):
                return False
            if start > here or isinstance(node, _LOOPS):
                return any(self._exports(node))
            if isinstance(node, ast.Call) and node.func in self._exports(node):
                return True
            # Stopping inside a `finally` would skip the rest of it.
            if keeps_cleanup and isinstance(node, ast.Try) and node.finalbody and here[0] >= node.finalbody[0].lineno:
                return True
            if here[1] == 0 and start[0] == here[0]:
                return any(self._exports(node))
        return any(self._lies_ahead(child, here, keeps_cleanup) for child in ast.iter_child_nodes(node))


def _last_name(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Subscript(inner) | ast.Call(inner):
            return _last_name(inner)
    return ""
