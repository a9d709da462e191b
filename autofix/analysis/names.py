"""Which variables a piece of code reads and binds."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

Code = ast.AST | Iterable[ast.AST]
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def nodes_of(code: Code) -> list[ast.AST]:
    return [code] if isinstance(code, ast.AST) else list(code)


def own_nodes(code: Code) -> Iterator[ast.AST]:
    """In source order, without the insides of nested functions."""
    for node in nodes_of(code):
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from own_nodes(ast.iter_child_nodes(node))


def bound(code: Code) -> list[str]:
    """The names that the code binds in its own scope, in order."""
    found: list[str] = []
    for node in nodes_of(code):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append(node.name)
        elif isinstance(node, ast.alias):
            found.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, COMPREHENSIONS):
            found += [inner.target.id for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr)]
        elif not isinstance(node, ast.Lambda):
            found += bound(ast.iter_child_nodes(node))
    return list(dict.fromkeys(found))


def declared(code: Code, *kinds: type[ast.Global | ast.Nonlocal]) -> set[str]:
    """Return the names that the code's own `global` or `nonlocal` statements give to another scope."""
    return {name for node in own_nodes(code) if isinstance(node, kinds) for name in node.names}


def assigned_values(code: Code, name: str) -> list[ast.expr]:
    """Return what the code's plain assignments give the variable. For `a, b = f()`, that is the whole call."""
    found = []
    for node in own_nodes(code):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and name in bound(node):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = paired(target, node.value)
            found += [value for each, value in pairs if each is target or name in bound(each)]
    return found


def paired(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Return each part of `a, b = x, y` with its value, or else the whole target with the whole value."""
    parts = getattr(target, "elts", []), getattr(value, "elts", [])
    return list(zip(*parts)) if parts[0] and len(parts[0]) == len(parts[1]) else [(target, value)]


def parameters(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def plain_lambda(node: ast.AST | None, count: int) -> tuple[list[str], ast.expr] | None:
    """Return the parameters and body of a lambda that takes just so many arguments, and binds nothing else."""
    match node:
        case ast.Lambda(ast.arguments([], taken, None, [], _, None, []), body) if len(taken) == count:
            return None if bound(body) else ([each.arg for each in taken], body)
    return None


def loads(code: Code) -> list[ast.Name]:
    """Every read of a variable of the code's own scope or an outer one, `x += 1` included."""
    found: list[ast.Name] = []
    for node in nodes_of(code):
        if isinstance(node, ast.Name):
            found += [node] * isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found += [node.target, *loads(node.value)]
        elif isinstance(node, _FUNCTIONS):
            local = {*parameters(node), *bound(node.body)} - declared(node.body, ast.Nonlocal)
            found += loads(node.args) + [name for name in loads(node.body) if name.id not in local]
        elif isinstance(node, COMPREHENSIONS):
            local = set(bound(generator.target for generator in node.generators))
            first = loads(node.generators[0].iter)
            found += first + [n for n in loads(ast.iter_child_nodes(node)) if n.id not in local and n not in first]
        else:
            found += loads(ast.iter_child_nodes(node))
    return found


def occurrences(code: Code) -> list[ast.Name]:
    """Return the names to replace when a variable is renamed. A lambda's parameters are not that variable."""
    found: list[ast.Name] = []
    for node in nodes_of(code):
        if isinstance(node, ast.Lambda):
            found += occurrences(node.args) + [x for x in occurrences(node.body) if x.id not in parameters(node)]
        else:
            found += [node] if isinstance(node, ast.Name) else occurrences(ast.iter_child_nodes(node))
    return found


def read(code: Code) -> list[str]:
    return list(dict.fromkeys(name.id for name in loads(code)))


def root_name(node: ast.AST) -> ast.Name | None:
    """`x` for `x[0].data[1:]` and for `x.view(-1)`."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        if isinstance(node, ast.Call) and not isinstance(node.func, ast.Attribute):
            return None
        node = node.func if isinstance(node, ast.Call) else node.value
    return node if isinstance(node, ast.Name) else None


def argument(call: ast.Call, position: int, *names: str) -> ast.expr | None:
    if position < len(call.args) and not any(isinstance(each, ast.Starred) for each in call.args[: position + 1]):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)


def same(first: ast.AST | None, second: ast.AST | None) -> bool:
    return first is not None and second is not None and ast.unparse(first) == ast.unparse(second)
