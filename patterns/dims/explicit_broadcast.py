from __future__ import annotations

import ast
from collections.abc import Iterator

import sympy

from autofix.analysis.names import assigned_values
from autofix.analysis.purity import is_pointwise
from autofix.patterns.order import has_side_effect, is_repeatable, require_movable
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


class ExplicitBroadcast(Pattern):
    """Two operands whose dynamic sizes may be equal or 1 are broadcast by an index under export.

    Export takes such sizes to be equal, and would refuse one vector for a whole batch. It covers operators
    such as `+`, `<` and `torch.maximum`, a value that is stored or added in place, and the mask of `masked_fill`.

    Why it is right: an operand of size 1 is read at place 0 for each place of the other, and one of equal size is read
    as it is. Any other pair raises, as it did.
    """

    name = "explicit-broadcast"
    rank = 70
    kinds = (Kind.GUARD, Kind.MISMATCH)
    examples = (
        Example(
            """
            def forward(self, x, shift):
                return x + shift
            """,
            "torch.randn(3, 4), torch.randn(3, 4)",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x, count):
                return x.masked_fill(torch.arange(count.item() // 2) == 0, 0)
            """,
            "torch.randn(3, 2), torch.tensor(4)",
        ),
        Example(
            """
            def forward(self, x, other):
                return torch.cat([x, other], 1) * 2
            """,
            "torch.randn(3, 4), torch.randn(3, 4)",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, shift):
            left, right = _broadcast(x, shift, -2)
            return left + right
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        node, condition = site.node, site.obstacle.condition
        is_asserted = condition is None and site.obstacle.cause is Cause.OPERATOR_GUARD
        if not is_asserted and not (isinstance(condition, sympy.Eq) and len(condition.free_symbols) > 1):
            return
        both = _broadcast_all(site, node, is_asserted) if isinstance(node, ast.expr) else None
        yield from [both] if both else []
        if (call := site.operation(node, "masked_fill", "masked_fill_")) and site.runs_once(node):  # type: ignore[arg-type]
            yield from _spread_mask(site, call, may_grow=both is not None)
        match site.statement:
            case ast.AugAssign(target, op, value) if site.statement is node and not isinstance(op, ast.MatMult):
                yield from _spread_update(site, target, value)
            case ast.Assign([ast.Subscript() as target], value) if target is node:
                yield from _spread_update(site, target, value)


def _broadcast_all(site: Site, node: ast.expr, is_asserted: bool) -> Edit | None:
    if len(tensors := [each for each in _operands(site, node) if not site.facts.is_number(each)]) not in (2, 3):
        return None
    if len(tensors) == 3 and all(_is_broadcast(site, each) for each in tensors):
        return None  # without a fixed size among them, three never end with one symbol
    shared = range(-min(site.facts.rank(side) or 0 for side in tensors), 0) if len(tensors) == 2 else ()
    axes = [str(axis) for axis in shared if all(_is_dynamic(site, side, axis) for side in tensors)]
    # A selection may have one length on every input, and then only the trace shows its axis.
    if not axes and not (is_asserted and site.obstacle.kind is Kind.MISMATCH):
        return None
    hints = ("left", "right") if len(tensors) == 2 else ("first", "second", "third")
    names: dict[ast.AST, str] = dict(zip(tensors, map(site.fresh, hints)))
    listed, operands = ", ".join(names.values()), ", ".join([*map(site.code, tensors), *axes])
    edit = site.edit(f"the operands of `{ast.unparse(node)}` may broadcast")
    helper = site.helper(runtime._broadcast if axes else runtime._broadcast_unbacked)
    if not site.runs_once(node):
        return edit.replace(node, f"(lambda {listed}: {site.code(node, names)})(*{helper}({operands}))")
    require_movable(site, node)
    edit.insert_before(site.statement, f"{listed} = {helper}({operands})")
    for tensor in tensors:
        edit.replace(tensor, names[tensor])
    return edit


def _is_broadcast(site: Site, tensor: ast.expr) -> bool:
    """Tell whether this pattern has made the variable, in a statement or as a lambda's parameter."""
    calls = [site.parents[each] for each in site.ancestors(tensor) if isinstance(each, ast.Lambda)]
    given = [getattr(x, "value", x) for call in calls if isinstance(call, ast.Call) for x in call.args[:1]]
    given += assigned_values(site.function.body, ast.unparse(tensor))
    return any(site.calls_helper(each, runtime._broadcast_unbacked.__name__) for each in given)


def _operands(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return the tensors that a pointwise operation broadcasts against each other, if it writes to none."""
    if fill := site.operation(node, "masked_fill"):
        return fill.args[:2]
    match node:
        case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
            return [left, right]
        case ast.Compare(left, [op], [right]) if not isinstance(op, ast.In | ast.NotIn | ast.Is | ast.IsNot):
            return [left, right]
        case ast.Call(ast.Attribute(_, name), _, []) if is_pointwise(name) and not name.endswith("_"):
            given = call.args if (call := site.operation(node, name)) else []
            return [each for each in given if not isinstance(each, ast.Constant)]
    return []


def _is_dynamic(site: Site, tensor: ast.expr, axis: int) -> bool:
    """Tell whether inputs change the size, or it is that of a selection which they all leave empty."""
    return site.facts.length_varies(tensor, axis) or site.facts.always(tensor, lambda x: x.shape and not x.shape[axis])


def _spread_update(site: Site, target: ast.expr, value: ast.expr) -> Iterator[Edit]:
    """Bring the value to the sizes of the target, which is evaluated once more for that."""
    parts = [each for each in ast.iter_child_nodes(target) if isinstance(each, ast.expr)]
    is_plain = not parts or (all(is_repeatable(site, each) for each in parts) and not has_side_effect(site, value))
    if is_plain and site.facts.rank(value) and not site.calls_helper(value, runtime._spread.__name__):
        code = f"{site.helper(runtime._spread)}({site.code(value)}, {site.code(target)})"
        yield site.edit(f"`{ast.unparse(value)}` may broadcast").replace(value, code)


def _spread_mask(site: Site, call: ast.Call, may_grow: bool) -> Iterator[Edit]:
    """Keep the tensor's sizes. Unless the fill is in place, an axis of size 1 `may_grow` to the mask's."""
    if len(call.args) > 1 and not site.calls_helper(call.args[1], runtime._spread.__name__):
        tensor, mask = call.args[:2]
        edit, code = site.edit(f"the mask `{ast.unparse(mask)}` may broadcast"), site.code(tensor)
        if may_grow:
            edit.assumptions.append(f"the mask does not enlarge `{ast.unparse(tensor)}`; the program raises otherwise")
        if not isinstance(tensor, ast.Name):
            require_movable(site, tensor)
            code = site.fresh("filled")
            edit.insert_before(site.statement, f"{code} = {site.code(tensor)}").replace(tensor, code)
        yield edit.replace(mask, f"{site.helper(runtime._spread)}({site.code(mask)}, {code})")
