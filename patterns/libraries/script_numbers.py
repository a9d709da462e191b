"""Finds where TorchScript differs from Python: in arithmetic that raises or wraps, and in copying arguments."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_PARTIAL = {
    "floordiv", "remainder", "fmod", "pow", "sqrt", "log", "log10", "log1p", "exp", "expm1", "asin", "acos", "acosh",
    "atanh", "sinh", "cosh", "gamma", "lgamma", "round",
}  # fmt: skip
_DIVISIONS = ("div", "floordiv", "remainder", "fmod")
_MAKERS = ("prim::ListConstruct", "prim::DictConstruct", "aten::list", "aten::size", "aten::copy", "aten::slice")
_SIZES = ("aten::size", "aten::len", "aten::numel", "aten::dim", "prim::Constant", "prim::GetAttr")
_HASH_FACTOR = 2**19
"""A multiplier of this size takes an id, or a product with another such, past int64."""


class Operation(NamedTuple):
    name: str
    path: str
    line: int


def partial_operations(scripted: Any) -> Iterator[Operation]:
    """Yield those whose operands may come from tensor values. The graph has the types, also of code that never ran."""
    for node in _nodes(scripted.inlined_graph):
        name = node.kind().removeprefix("aten::")
        if name not in ("div", *_PARTIAL) or str(next(node.outputs()).type()) not in ("float", "Scalar", "number"):
            continue
        operands = list(node.inputs())
        is_square = name == "pow" and operands[1].toIValue() == 2
        if not is_square and any(map(_may_follow_values, operands[name in _DIVISIONS :])):
            place = re.search(r'File "(.*)", line (\d+)', node.sourceRange())
            yield Operation(name, place[1], int(place[2])) if place else Operation(name, "", 0)


def wrapping_factor(scripted: Any) -> int | None:
    """Return a factor that may take an integer past int64, at once or in a loop. TorchScript then wraps around."""
    for node in _nodes(scripted.inlined_graph):
        if node.kind() == "aten::mul" and str(node.output().type()) == "int":
            for factor, other in itertools.permutations(node.inputs()):
                size = abs(factor.toIValue() or 0)
                is_repeated = size > 1 and _is_carried(other)
                if size >= 2**32 or is_repeated or (size >= _HASH_FACTOR and _may_follow_values(other)):
                    return int(factor.toIValue())
    return None


def changes_given_container(scripted: Any) -> bool:
    """Tell whether it may change a list or dict other than one that it has just made."""
    changes = (node for node in _nodes(scripted.inlined_graph) if re.search(r"(\]|\))\(\w!", node.schema()))
    return any(next(node.inputs()).node().kind() not in _MAKERS for node in changes)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_carried(value: Any) -> bool:
    """Tell whether a loop hands the integer from one iteration to the next, and no remainder bounds it."""
    node = value.node()
    if node.kind() in ("aten::add", "aten::sub", "aten::mul", "aten::__xor__"):
        return any(map(_is_carried, node.inputs()))
    loop = node.owningBlock().owningNode() if node.kind() == "prim::Param" else None
    if not loop or loop.kind() != "prim::Loop" or not value.offset():  # the first is the counter
        return False
    return bool([*node.owningBlock().outputs()][value.offset()].node().kind() != "aten::remainder")


def _may_follow_values(value: Any) -> bool:
    node = value.node()
    if node.kind() in _SIZES:
        return False
    is_opaque = node.kind() in ("prim::Param", "prim::If", "prim::Loop")
    return is_opaque or any(str(each.type()) == "Tensor" or _may_follow_values(each) for each in node.inputs())
