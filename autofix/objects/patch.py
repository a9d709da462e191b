"""Puts each registration into the source, below its class."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator

import torch

from autofix.frames import is_model_code
from autofix.objects import runtime
from autofix.objects.registry import Registration
from autofix.source.files import SourceFile, read_source


def place_of(registration: Registration, fallback: type) -> tuple[str, str, str] | None:
    """Return the file, the class that the call is to follow there, and how that file names the registered class.

    A class without source of its own, such as `types.SimpleNamespace`, is registered below `fallback`.
    """
    for cls in (registration.cls, *fallback.__mro__):
        path = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        source = read_source(path) if is_model_code(path) else None
        if source and (found := definition_of(source, cls.__qualname__)):
            return path, cls.__qualname__, found[1] if cls is registration.cls else registration.type_name
    return None


def definition_of(source: SourceFile, qualname: str) -> tuple[ast.stmt, str] | None:
    """Return the statement after which the class exists, and its name there."""
    name = qualname.rpartition("<locals>.")[2]
    wanted = qualname.removesuffix(name) + name.partition(".")[0]
    found = [node for each, node in _classes(source.tree, "") if each == wanted]
    return (found[0], name) if len(found) == 1 else None


def _classes(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.ClassDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
            yield from _classes(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            is_function = isinstance(child, ast.FunctionDef)
            yield from _classes(child, f"{prefix}{child.name}.<locals>." if is_function else prefix)  # type: ignore[attr-defined]


def code_of(registration: Registration, name: str) -> tuple[str, dict[str, str]]:
    """Return the statements that register the class, and the helper that they call."""
    register, module = registration.register, registration.cls.__module__
    imports = f"import {module}\n\n" if name == registration.type_name else ""
    if register is torch.export.register_dataclass:
        type_name = f'f"{{{name}.__module__}}.{registration.cls.__qualname__}"'
        return f"{imports}torch.export.register_dataclass({name}, serialized_type_name={type_name})", {}
    traced = f", {registration.traced!r}".replace("'", '"') if register is runtime._register_attributes else ""
    return f"{imports}{register.__name__}({name}{traced})", {register.__name__: inspect.getsource(register)}
