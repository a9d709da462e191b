"""Puts the code of the files, as they will be written, in place of the live functions for the length of an export.

A fresh process would have to run the user's script a second time. This runs no top-level code of the user's at all.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from autofix.rebuild.builder import Builder
from autofix.rebuild.closures import held_functions
from autofix.rebuild.state import reachable
from autofix.source.files import FunctionId
from autofix.source.locate import function_of
from autofix.source.patchset import FilePatch
from autofix.source.render import render


class Written:
    def __init__(self, builder: Builder) -> None:
        patches, edited = builder.clones.patches, builder.edited()
        self._files = {path: _compiled(patches.files[path]) for path in {key.path for key, _ in edited}}
        self._swaps = [(function, key.path, self._files[key.path][0][key]) for key, function in edited]

    @property
    def fits(self) -> bool:
        """Tell whether each live function has the closure that its new code needs."""
        return all(function.__code__.co_freevars == code.co_freevars for function, _, code in self._swaps)

    @contextlib.contextmanager
    def installed(self, module: torch.nn.Module) -> Iterator[None]:
        """`module` is the copy to be exported, which has closures of its own."""
        codes = {function.__code__: code for function, _, code in self._swaps}
        functions = [*(each[0] for each in self._swaps), *held_functions(reachable(module))]
        with contextlib.ExitStack() as stack:
            scopes = {id(function.__globals__): (function.__globals__, path) for function, path, _ in self._swaps}
            for scope, path in scopes.values():
                _, helpers, imports = self._files[path]
                added: dict[str, Any] = dict(imports)
                exec(helpers, scope, added)
                stack.enter_context(_adding(scope, added))
            for function in (each for each in functions if each.__code__ in codes):
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = codes[function.__code__]
            yield


@contextlib.contextmanager
def _adding(scope: dict[str, Any], added: dict[str, Any]) -> Iterator[None]:
    hidden = {name: scope[name] for name in added.keys() & scope.keys()}
    scope.update(added)
    try:
        yield
    finally:
        for name in added:
            del scope[name]
        scope.update(hidden)


def _compiled(patch: FilePatch) -> tuple[dict[FunctionId, CodeType], CodeType, dict[str, Any]]:
    """Return the code of each function, the code that defines the helpers, and the added import."""
    source = render(patch)
    data, filename = source.text.encode(source.encoding), source.register()
    pending, functions = [compile(data, filename, "exec", dont_inherit=True)], {}
    for code in pending:
        pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        if not code.co_name.startswith("<") and (key := function_of(code)):
            functions[key] = code
    helpers = [
        node for node in ast.parse(data).body if isinstance(node, ast.FunctionDef) and node.name in patch.helpers
    ]
    # Under a name of their own, so that no blocker is placed in a helper.
    name = f"<autofix helpers of {filename}>"
    linecache.cache[name] = (len(source.text), None, source.lines, name)
    definitions = compile(ast.Module([*helpers], []), name, "exec", dont_inherit=True)
    return functions, definitions, {"torch": torch} if patch.needs_torch else {}
