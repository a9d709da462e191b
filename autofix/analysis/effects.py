"""What a block changes besides its variables: tensors in place, lists, and attributes."""

from __future__ import annotations

import ast
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autofix.analysis.liveness import surely_bound
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.analysis.purity import written_in_place

if TYPE_CHECKING:
    from autofix.observe.facts import Facts

CONTAINERS = MutableSequence | MutableMapping | MutableSet
_LIST_GROWTH = {"append", "extend"}
CONTAINER_CHANGES = {
    *_LIST_GROWTH, "insert", "pop", "remove", "clear", "sort", "reverse", "update", "setdefault", "popitem",
    "move_to_end", "add", "discard", "difference_update", "intersection_update", "symmetric_difference_update",
    "appendleft", "extendleft", "popleft", "rotate", "subtract",
}  # fmt: skip
CHANGING_FUNCTIONS = {
    "shuffle", "insort", "insort_left", "insort_right", "heapify", "heappush", "heappop", "heappushpop", "heapreplace",
}  # fmt: skip
_WITHOUT_RESULT = {"add", "sort", "subtract", "rotate", "shuffle"}
"""Where their result is used, they are a tensor's or a layer's, and change nothing."""
_MODULE_CHANGES = {"register_buffer", "register_parameter", "add_module", "train", "eval"}


@dataclass
class Effects:
    written: list[str] = field(default_factory=list)
    """Tensors from before the block that it writes in place."""
    grown: list[str] = field(default_factory=list)
    """Lists from before the block that it appends to."""
    other: list[ast.AST] = field(default_factory=list)
    """Changes to attributes and to other containers."""
    rebound: list[str] = field(default_factory=list)
    """The names that it binds, apart from `+=` and its kin on a tensor or list."""


def list_growth(node: ast.AST, facts: Facts) -> tuple[ast.Name, ast.expr, bool] | None:
    """For `append`, `extend` and `+=` on a list: the list, the operand, and whether it is a single item."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, method), [operand])) if method in _LIST_GROWTH:
            return name, operand, method == "append"
        case ast.AugAssign(ast.Name() as name, ast.Add(), operand) if _is_sequence(operand, facts):
            return name, operand, False
    return None


def single_growth(node: ast.AST, facts: Facts) -> tuple[ast.Name, ast.expr, bool] | None:
    """`list_growth`, with the item of `+= [item]` or `extend([item])` in place of its list."""
    match growth := list_growth(node, facts):
        case name, ast.List([item]), False if not isinstance(item, ast.Starred):
            return name, item, True
    return growth


def _is_sequence(node: ast.expr, facts: Facts) -> bool:
    return facts.is_a(node, list | tuple) or isinstance(node, ast.List | ast.ListComp)


def effects_of(body: Sequence[ast.stmt], facts: Facts, is_tensor_variable: set[str]) -> Effects:
    found, views = Effects(), _views(body, facts)
    in_place: set[ast.AST] = set()
    growing: set[ast.AST] = set()
    for index, statement in enumerate(body):
        own = surely_bound([each for each in body[:index] if not isinstance(each, ast.AugAssign)])
        for node in own_nodes(statement):
            if growth := list_growth(node, facts):
                in_place.add(growth[0])
                growing.update(ast.iter_child_nodes(node))
                found.grown += [growth[0].id] * (growth[0].id not in own and not _made_inside(growth[0], statement))
                continue
            for target in changed_by(node, facts, is_tensor_variable) if node not in growing else ():
                in_place.add(target)
                root = root_name(target)
                name = views.get(root.id, root.id) if root else ""
                if root and (name in own or _made_inside(ast.Name(name, lineno=root.lineno), statement)):
                    continue
                if name in is_tensor_variable:
                    found.written.append(name)
                elif root:
                    found.other.append(node)
    plain = [node for node in own_nodes(body) if isinstance(node, ast.Name | ast.FunctionDef) and node not in in_place]
    found.rebound = [name for name in bound(body) if name in bound(plain)]
    found.written, found.grown = list(dict.fromkeys(found.written)), list(dict.fromkeys(found.grown))
    return found


def _made_inside(name: ast.Name, statement: ast.stmt) -> bool:
    assignments = (node for node in own_nodes(statement) if isinstance(node, ast.Assign) and node.lineno < name.lineno)
    return any(name.id in bound(node) for node in assignments)


def changed_by(node: ast.AST, facts: Facts, tensors: set[str]) -> list[ast.expr]:
    match node:
        case ast.Subscript(ast.Call(ast.Name(), operands), ctx=ast.Store()):  # a helper may hand back its argument
            return [each for each in operands if isinstance(each, ast.Name) and each.id in tensors]
        case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
            return [node]
        case ast.AugAssign(ast.Name(name) as target) if name in tensors:
            return [target]
        case ast.Call() if written := written_in_place(node, facts.resolve):
            return [each for each in written if not isinstance(each, ast.Call | ast.BinOp) or _may_be_view(each, facts)]
        case ast.Call(ast.Attribute(owner, method)):
            is_in_place = method.endswith("_") and not method.endswith("__") and not facts.is_a(owner, type(ast))
            is_container = method in CONTAINER_CHANGES and facts.is_a(owner, list | dict | set)
            if (is_in_place or is_container or method in _MODULE_CHANGES) and not isinstance(owner, ast.BinOp):
                return [owner] if not isinstance(owner, ast.Call) or _may_be_view(owner, facts) else []
        case ast.Call(ast.Name("setattr"), [owner, *_]):
            return [owner]
    return []


def set_by_name(node: ast.AST) -> ast.Attribute | None:
    """Return the attribute that a call may set: `register_buffer`, or a function that is called as `setattr` is."""
    match node:
        case ast.Call(ast.Name(function), [owner, ast.Constant(str(name)), _], []) if function != "getattr":
            return ast.Attribute(owner, name) if name.isidentifier() else None
        case ast.Call(ast.Attribute(owner, method), [ast.Constant(str(name)), *_]) if method in _MODULE_CHANGES:
            return ast.Attribute(owner, name)
    return None


def stored_into(function: ast.FunctionDef) -> Iterator[ast.Name | ast.Attribute]:
    """Yield each attribute that the function sets, and each holder of a container that it may change."""
    alone = {node.value for node in ast.walk(function) if isinstance(node, ast.Expr)}
    for node in ast.walk(function):
        place = node if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) else None
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _WITHOUT_RESULT and node not in alone:
                pass
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *_]) if name in CHANGING_FUNCTIONS:
                place = first
            case ast.Call(ast.Name("next"), [first, *_]):
                place = first
            case ast.Call(ast.Attribute(owner, name)) if name in CONTAINER_CHANGES:
                place = owner
            case ast.AugAssign(ast.Name() as owner, _, ast.List() | ast.ListComp() | ast.Set() | ast.Dict()):
                place = owner
        place = set_by_name(node) or place
        while isinstance(place, ast.Subscript):
            place = place.value
        if isinstance(place, ast.Attribute) or (isinstance(place, ast.Name) and place is not node):
            yield place


def _may_be_view(node: ast.expr, facts: Facts) -> bool:
    return any(value.is_view for value in facts.values(node))


def sharing_memory(names: set[str], body: Sequence[ast.stmt], facts: Facts) -> set[str]:
    """Return these variables, with those that the block makes views of them, or of which it makes them views."""
    views = _views(body, facts)
    roots = {views.get(name, name) for name in names}
    return names | roots | {name for name, root in views.items() if root in roots}


def _views(body: Sequence[ast.stmt], facts: Facts) -> dict[str, str]:
    """Variables that the block binds to a view of another, so that writing to one writes to the other."""
    found: dict[str, str] = {}
    for node in own_nodes(body):
        match node:
            case ast.Assign([ast.Name(name)], value) if (root := root_name(value)) and facts.is_tensor(root):
                if isinstance(value, ast.Name) or _may_be_view(value, facts):
                    found[name] = found.get(root.id, root.id)
    return found
