"""Tells which attributes code may read by a name that it computes, and which run code when they are set."""

from __future__ import annotations

import ast
import inspect
import re


def may_read_by_name(code: ast.AST, attribute: str, is_own: bool) -> bool:
    """Tell whether `getattr`, `vars` or `__dict__` may reach the attribute without its name being spelled out.

    A name of which nothing is known counts only on `self`, and if the code `is_own`: from the file of the attribute.
    """
    for node in ast.walk(code):
        match node:
            case ast.Call(ast.Name("getattr"), [owner, name, *_]) if not isinstance(name, ast.Constant):
                pattern = _as_pattern(name)
            case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                pattern = ".*"
            case _:
                continue
        is_aimed = bool(pattern.replace(".*", "")) or (is_own and ast.unparse(owner) == "self")
        if is_aimed and re.fullmatch(pattern, attribute):
            return True
    return False


def has_setter(kind: type, attribute: str) -> bool:
    """Tell whether assigning to the attribute runs a property, a descriptor or a `__setattr__` other than torch's."""
    member = inspect.getattr_static(kind, attribute, None)
    is_described = inspect.isdatadescriptor(member) and not inspect.ismemberdescriptor(member)
    store = inspect.getattr_static(kind, "__setattr__")
    return is_described or (inspect.isfunction(store) and not store.__module__.startswith("torch."))


def is_read_by_torch(kind: type, attribute: str) -> bool:
    """Tell whether a method that the class inherits from torch names the attribute, as `Dropout.forward` does `p`."""
    methods = (each for base in kind.__mro__ if base.__module__.startswith("torch.") for each in vars(base).values())
    return any(attribute in each.__code__.co_names for each in methods if inspect.isfunction(each))


def _as_pattern(text: ast.expr) -> str:
    """Return a regular expression for every string that the expression may give."""
    match text:
        case ast.Constant(str(value)):
            return re.escape(value)
        case ast.JoinedStr(parts):
            return "".join(map(_as_pattern, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _as_pattern(left) + _as_pattern(right)
        case ast.BinOp(ast.Constant(str(template)), ast.Mod()):
            return re.escape(template.partition("%")[0]) + ".*"
    return ".*"
